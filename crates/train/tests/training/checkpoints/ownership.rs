//! Who may save to a directory, and when the others are told.

use std::fs;
use std::path::Path;

use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;
use burnring_train::Trainer;
use burnring_train::checkpoint::Checkpoints;
use tempfile::tempdir;

use super::run::*;
use crate::fixture::assert_says;

/// Resumes `from` and trains up to step `steps`, with no save.
fn fork(group: &ProcessGroup, from: &Path, steps: u64) -> Trainer<Model> {
    let (mut trainer, mut batches) = (start(group, 1), batches(steps));
    assert!(Checkpoints::new(from).resume(&mut trainer, &mut batches).unwrap().is_some());
    while trainer.step(&mut batches, Model::loss).unwrap().is_some() {}
    trainer
}

fn save(directory: &Path, trainer: &mut Trainer<Model>) -> CommResult<()> {
    Checkpoints::new(directory).keep(1).save(trainer)
}

#[test]
fn runs_from_one_checkpoint_do_not_replace_each_other() {
    let (base, out) = (saved(), tempdir().unwrap());
    on_threads(3, |group| save(out.path(), &mut fork(&group, base.path(), 4)).unwrap());
    let files = names_in(&step_folder(out.path(), 4));
    on_threads(3, |group| {
        for (steps, words) in [(3, "is ahead"), (4, "its own way"), (5, "its own way")] {
            let saved = save(out.path(), &mut fork(&group, base.path(), steps));
            assert_says(saved, &["step-00000004", words, "save to another directory"]);
        }
    });
    assert_eq!(names_in(out.path()), ["step-00000004"]);
    assert_eq!(names_in(&step_folder(out.path(), 4)), files);
}

#[test]
fn a_run_from_an_older_checkpoint_does_not_overtake_the_newest() {
    let directory = tempdir().unwrap();
    on_threads(3, |group| {
        train(&group, Checkpoints::new(directory.path()).every(1), 0, 2).unwrap();
        let mut trainer = fork(&group, &step_folder(directory.path(), 1), 3);
        assert_says(save(directory.path(), &mut trainer), &["step-00000002 is of another run"]);
    });
    assert_eq!(names_in(directory.path()), ["step-00000001", "step-00000002"]);
}

#[test]
fn a_resumed_run_goes_on_in_each_directory_of_the_runs_before_it() {
    let [latest, best] = [(); 2].map(|()| tempdir().unwrap());
    let resumed =
        |group: &_, steps| train(group, Checkpoints::new(latest.path()).keep(2), 0, steps);
    on_threads(3, |group| save(best.path(), &mut resumed(&group, 1).unwrap()).unwrap());
    on_threads(2, |group| drop(resumed(&group, 2).unwrap()));
    on_threads(3, |group| save(best.path(), &mut resumed(&group, 3).unwrap()).unwrap());
    assert_eq!(names_in(latest.path()), ["step-00000002", "step-00000003"]);
    assert_eq!(names_in(best.path()), ["step-00000003"]);
}

#[test]
fn a_checkpoint_that_appears_between_two_saves_is_not_displaced() {
    let (directory, other) = (tempdir().unwrap(), saved());
    on_threads(1, |group| {
        let (mut trainer, mut checkpoints) = (start(&group, 0), Checkpoints::new(directory.path()));
        checkpoints.save(&mut trainer).unwrap();
        fs::rename(step_folder(other.path(), 2), step_folder(directory.path(), 2)).unwrap();
        // The file system's clock may not have moved on since the save.
        #[cfg(unix)]
        fs::File::open(directory.path()).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        assert_says(checkpoints.save(&mut trainer), &["step-00000002 is of another run"]);
    });
}

#[test]
fn a_second_job_is_refused_at_its_start_and_may_still_read() {
    let directory = saved();
    let checkpoints = || Checkpoints::new(directory.path()).every(1);
    let second_job = |group| {
        let resumed = checkpoints().resume(&mut start(&group, 1), &mut batches(9));
        let holder = format!("another job (process {} on", std::process::id());
        assert_says(resumed, &[&holder, "save to another directory"]);
        assert_says(save(directory.path(), &mut fork(&group, directory.path(), 5)), &[&holder]);
    };
    on_threads(3, |group| {
        let (mut trainer, mut batches, mut first) = (start(&group, 1), batches(4), checkpoints());
        first.resume(&mut trainer, &mut batches).unwrap();
        loop {
            group.on_main(|| on_threads(2, second_job)).unwrap();
            let Some(_) = trainer.step(&mut batches, Model::loss).unwrap() else { break };
            first.save_if_due(&mut trainer).unwrap();
        }
        // The program itself is not locked out.
        save(directory.path(), &mut trainer).unwrap();
    });
    assert_eq!(names_in(directory.path()), ["step-00000004"]);
    assert_resumes_at(directory.path(), 4);
}

#[test]
fn a_directory_that_cannot_take_a_save_is_refused_before_training() {
    let (directory, taken) = (tempdir().unwrap(), saved());
    // Permissions would not stop the superuser.
    fs::write(directory.path().join(".saving"), "").unwrap();
    on_threads(3, |group| {
        let (mut trainer, mut batches) = (start(&group, 0), batches(3));
        let resumed = Checkpoints::new(directory.path()).resume(&mut trainer, &mut batches);
        assert_says(resumed, &["cannot take a checkpoint"]);
        let mut named = Checkpoints::new(step_folder(taken.path(), 2)).every(5);
        assert_says(named.resume(&mut trainer, &mut batches), &["is itself a checkpoint"]);

        let mut checkpoints = Checkpoints::new(taken.path()).every(500);
        assert_says(checkpoints.reserve(&mut trainer), &["is of another run"]);
        trainer.step(&mut batches, Model::loss).unwrap();
        assert_says(checkpoints.save_if_due(&mut trainer), &["is of another run"]);
    });
}

#[test]
fn shards_are_removed_only_if_their_save_is_known_to_be_unfinished() {
    let directory = tempdir().unwrap();
    let checkpoints = || Checkpoints::new(directory.path());
    on_threads(3, |group| drop(train(&group, checkpoints().every(1), 0, 3).unwrap()));
    let folders = [1, 2, 3].map(|updates| step_folder(directory.path(), updates));
    // The first is being copied, the second was cut short, and the third has a stale marker.
    fs::create_dir(directory.path().join(".saving")).unwrap();
    for updates in [2, 3] {
        let shard = names_in(&folders[updates - 1]).remove(1);
        let id = &shard["shard-00000-".len()..][..16];
        let marker = format!(".saving/manifest-0123456789abcdef-{id}-{updates}.draft");
        fs::write(directory.path().join(marker), "").unwrap();
    }
    folders[..2].iter().for_each(|it| fs::remove_file(it.join("manifest.json")).unwrap());

    on_threads(3, |group| drop(train(&group, checkpoints().keep(2), 1, 4).unwrap()));
    assert_eq!(names_in(directory.path()), ["step-00000001", "step-00000003", "step-00000004"]);
    assert_eq!(names_in(&folders[0]).len(), 3);
    assert_resumes_at(&folders[2], 3);
}
