//! What saves leave in the directory, and what they leave alone.

use std::fs;

use burnring_testkit::on_threads;
use burnring_train::checkpoint::{Checkpoints, export};
use tempfile::tempdir;

use super::run::*;
use crate::fixture::assert_says;

#[test]
fn the_newest_are_kept_and_each_rank_writes_a_share() {
    for in_background in [false, true] {
        let directory = tempdir().unwrap();
        on_threads(3, |group| {
            let checkpoints = Checkpoints::new(directory.path()).every(2).keep(2);
            train(&group, checkpoints.in_background(in_background), 0, 6).unwrap();
        });

        assert_eq!(names_in(directory.path()), ["step-00000004", "step-00000006"]);
        assert_resumes_at(&step_folder(directory.path(), 4), 4);
        // Step 6 was saved twice, and the second save has replaced the first.
        let folder = step_folder(directory.path(), 6);
        let names = names_in(&folder);
        assert_eq!(names.len(), 4, "{names:?}");
        let counts: Vec<_> =
            names[1..].iter().map(|it| contents_of(&folder.join(it)).len()).collect();
        // Ten of the model, two of Adam for each of four weights, the losses, and each rank's forecast.
        assert!(counts.iter().sum::<usize>() == 22 && counts.iter().all(|&n| n > 3), "{counts:?}");
    }
}

#[test]
fn a_save_in_the_background_is_committed_with_no_further_call() {
    let directory = tempdir().unwrap();
    on_threads(2, |group| {
        let (mut trainer, mut batches) = (start(&group, 0), batches(3));
        let mut checkpoints = Checkpoints::new(directory.path()).every(2).in_background(true);
        while trainer.step(&mut batches, Model::loss).unwrap().is_some() {
            checkpoints.save_if_due(&mut trainer).unwrap();
        }
    });
    assert_resumes_at(directory.path(), 2);
}

#[test]
fn pruning_leaves_what_is_not_a_checkpoints_own() {
    let (directory, elsewhere) = (saved(), saved());
    let path = directory.path();
    let strangers = [
        "notes.txt",
        "step-00000000/manifest.json",
        "step-00000000/shard-00000-0123456789abcdef.safetensors",
        "step-00000002/model.safetensors",
        "step-00000002/shard-00000-mine.safetensors",
        "step-00000009/plot.svg",
        "step-1/shard-00000-0123456789abcdef.safetensors",
    ];
    for name in strangers {
        fs::create_dir_all(path.join(name).parent().unwrap()).unwrap();
        fs::write(path.join(name), "{}").unwrap();
    }
    #[cfg(unix)]
    std::os::unix::fs::symlink(step_folder(elsewhere.path(), 2), step_folder(path, 1)).unwrap();

    on_threads(2, |group| drop(train(&group, Checkpoints::new(path).keep(1), 0, 3).unwrap()));
    assert!(strangers.iter().all(|name| path.join(name).exists()));
    assert_eq!(
        names_in(&step_folder(path, 2)),
        ["model.safetensors", "shard-00000-mine.safetensors"]
    );
    assert_eq!(names_in(&step_folder(elsewhere.path(), 2)).len(), 3);
}

#[test]
fn a_run_that_forgot_to_resume_does_not_displace_the_earlier_one() {
    let directory = saved();
    on_threads(2, |group| {
        for steps in 1..=3 {
            let saved =
                Checkpoints::new(directory.path()).keep(1).save(&mut uninterrupted(&group, steps));
            assert_says(saved, &["step-00000002 is of another run", "Resume from it"]);
        }
        let mut trainer = start(&group, 0);
        let inside = Checkpoints::new(step_folder(directory.path(), 2)).save(&mut trainer);
        assert_says(inside, &["is itself a checkpoint"]);
    });
    assert_eq!(names_in(directory.path()), ["step-00000002"]);
}

#[test]
fn damage_to_its_newest_checkpoint_does_not_cost_an_earlier_run_the_others() {
    let directory = tempdir().unwrap();
    let checkpoints = || Checkpoints::new(directory.path());
    on_threads(1, |group| {
        train(&group, checkpoints().every(1), 0, 2).unwrap();
        fs::write(step_folder(directory.path(), 2).join("manifest.json"), "{").unwrap();

        let saved = checkpoints().keep(1).save(&mut uninterrupted(&group, 3));
        assert_says(saved, &["step-00000001 is of another run"]);
    });
    assert_resumes_at(&step_folder(directory.path(), 1), 1);
}

#[test]
fn pruning_leaves_the_older_checkpoints_of_another_run() {
    let [shared, other] = [(); 2].map(|()| tempdir().unwrap());
    on_threads(1, |group| {
        train(&group, Checkpoints::new(shared.path()), 0, 1).unwrap();
        train(&group, Checkpoints::new(other.path()), 0, 2).unwrap();
        fs::rename(step_folder(other.path(), 2), step_folder(shared.path(), 2)).unwrap();

        train(&group, Checkpoints::new(shared.path()).keep(1), 0, 3).unwrap();
    });
    assert_eq!(names_in(shared.path()), ["step-00000001", "step-00000003"]);
}

#[test]
fn ranks_that_share_no_disk_are_told_to_gather() {
    let disks = [(); 2].map(|()| tempdir().unwrap());
    for in_background in [false, true] {
        on_threads(2, |group| {
            let checkpoints = Checkpoints::new(disks[group.rank()].path()).every(1);
            let trained = train(&group, checkpoints.in_background(in_background), 0, 2);
            assert_says(trained, &["cannot resume", "same directory on rank 1", "gathered(true)"]);
        });
        assert!(disks.iter().all(|disk| names_in(disk.path()).is_empty()));
    }
}

#[test]
fn options_that_cannot_work_are_refused() {
    let directory = tempdir().unwrap();
    on_threads(2, |group| {
        let (mut trainer, new) = (start(&group, 0), || Checkpoints::new(directory.path()));
        assert_says(new().keep(0).save(&mut trainer), &["keep is 0"]);
        let mixed = new().gathered(group.rank() == 1).save(&mut trainer);
        assert_says(mixed, &["gathered is false on rank 0 but true on rank 1"]);
        // Found when the job starts, and not at the first save that only some ranks make.
        let mixed = new().every(2 + group.rank() as u64).resume_without_batches(&mut trainer);
        assert_says(mixed, &["every is Some(2) on rank 0 but Some(3) on rank 1"]);
    });
}

#[test]
fn an_export_has_what_burn_itself_stores() {
    let (directory, output) = (saved(), tempdir().unwrap());
    let file = output.path().join("model.safetensors");
    assert_says(export(output.path(), &file), &["holds no checkpoint"]);
    export(directory.path(), &file).unwrap();

    let model = on_threads(2, |group| uninterrupted(&group, 2).into_model()).remove(0);
    assert_eq!(contents_of(&file), record_of(model));
    assert_eq!(names_in(output.path()), ["model.safetensors"]);
}

#[test]
fn an_older_checkpoint_resumes_by_name_but_is_not_saved_behind_the_newest() {
    let directory = tempdir().unwrap();
    on_threads(2, |group| {
        train(&group, Checkpoints::new(directory.path()).every(1), 0, 2).unwrap();
        let mut trainer = start(&group, 1);
        let mut resume = |updates| {
            Checkpoints::new(step_folder(directory.path(), updates))
                .resume(&mut trainer, &mut batches(3))
        };
        assert_says(resume(7), &["step-00000007", "manifest.json is missing"]);
        assert_eq!(resume(1).unwrap(), Some(1));

        let saved = Checkpoints::new(directory.path()).save(&mut trainer);
        assert_says(saved, &["step-00000002 is ahead of this run's 1 updates"]);
    });
}
