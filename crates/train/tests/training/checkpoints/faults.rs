//! Real processes that are killed, run out of disk, or come and go while they save.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::sync::Arc;

use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;
use burnring_train::Trainer;
use burnring_train::checkpoint::Checkpoints;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::SIGXFSZ;

use super::run::*;
use crate::elastic::job::{Job, publish, shared, within_deadline};
use crate::fixture::assert_says;

/// Less than a shard.
const IN_A_SHARD: u64 = 400;

/// More than a shard, and less than a manifest.
const IN_THE_MANIFEST: u64 = 2000;

/// From now on, a write beyond `bytes` in any file kills this process.
fn limit_files(bytes: Option<u64>) {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }).unwrap();
    setrlimit(Resource::Fsize, Rlimit { current: bytes, ..getrlimit(Resource::Fsize) }).unwrap();
}

/// All but the locks, which each rank gives up in its own time.
fn files_in(directory: &Path) -> Vec<String> {
    let names = |folder| fs::read_dir(directory.join(folder)).into_iter().flatten().flatten();
    let files = names_in(directory).into_iter().flat_map(names);
    let mut files: Vec<_> = files.map(|file| file.file_name().into_string().unwrap()).collect();
    files.retain(|name| !name.ends_with(".lock"));
    files.sort();
    files
}

/// Kills `victim` at byte `limit` of a file, in a save after step 1 and `more_steps`.
fn assert_survives_kill(victim: usize, limit: u64, more_steps: u64) {
    let mut job = Job::start(2, None, |name, settings| {
        let group = ProcessGroup::with_settings(&settings).unwrap();
        let checkpoints = || Checkpoints::new(shared("run")).keep(1);
        train(&group, checkpoints(), 0, 1).unwrap();
        limit_files((name == victim).then_some(limit));
        assert_says(train(&group, checkpoints(), 0, 1 + more_steps), &[&format!("rank {victim}")]);
    });
    assert_eq!(job.wait(victim).signal(), Some(SIGXFSZ));
    assert!(job.wait(1 - victim).success());

    let directory = job.path("run");
    let torn = if limit == IN_A_SHARD { "shard" } else { "manifest" };
    let is_torn = |name: &String| name.starts_with(torn) && name.ends_with(".draft");
    // A rank 0 that survives removes the save at once.
    assert_eq!(files_in(&directory).iter().any(is_torn), victim == 0);
    assert_resumes_at(&directory, 1);

    on_threads(1, |group| drop(train(&group, Checkpoints::new(&directory), 0, 3).unwrap()));
    assert_eq!(names_in(&directory), ["step-00000001", "step-00000003"]);
    assert_eq!(files_in(&directory).len(), 3 + 2);
}

#[test]
fn a_kill_in_the_middle_of_a_shard_leaves_the_last_checkpoint() {
    assert_survives_kill(1, IN_A_SHARD, 1);
}

#[test]
fn what_a_killed_rank_0_leaves_of_its_shard_goes_with_the_next_save() {
    assert_survives_kill(0, IN_A_SHARD, 1);
}

#[test]
fn a_kill_in_the_middle_of_the_manifest_leaves_the_checkpoint_that_it_replaces() {
    assert_survives_kill(0, IN_THE_MANIFEST, 0);
}

#[test]
fn a_full_disk_fails_the_save_on_all_ranks_and_training_can_go_on() {
    let mut job = Job::start(2, None, |name, settings| {
        // The write then fails, and the process lives.
        signal_hook::flag::register(SIGXFSZ, Arc::default()).unwrap();
        let group = ProcessGroup::with_settings(&settings).unwrap();
        let new = || Checkpoints::new(shared("run")).every(1).keep(1);
        train(&group, new(), 0, 1).unwrap();
        let whole = files_in(&shared("run"));

        for (full, limit, checkpoints, file) in [
            (1, IN_A_SHARD, new(), "shard-00001"),
            (0, IN_THE_MANIFEST, new(), "manifest.json"),
            (0, IN_A_SHARD, new().gathered(true), "shard-00000"),
            (1, IN_A_SHARD, new().in_background(true), "shard-00001"),
        ] {
            // This process's output is a file too.
            fs::write(shared(&format!("{name}.output")), "").unwrap();
            limit_files((name == full).then_some(limit));
            let trained = train(&group, checkpoints, 0, 3);
            limit_files(None);
            assert_says(trained, &[&format!("on rank {full}"), file, "File too large"]);
            assert_eq!(files_in(&shared("run")), whole);
            group.barrier().unwrap();
        }
        train(&group, new(), 1, 2).unwrap();
    });
    assert!(job.wait(0).success() && job.wait(1).success());
    assert_resumes_at(&job.path("run"), 2);
}

/// Rank 0 would otherwise wait for the shard until the group's timeout, long after the test's.
fn assert_ends_without_shard(is_killed: bool) {
    let mut job = Job::start(3, None, |name, settings| {
        if !is_killed {
            signal_hook::flag::register(SIGXFSZ, Arc::default()).unwrap();
        }
        let group = ProcessGroup::with_settings(&settings).unwrap();
        let mut trainer = train(&group, Checkpoints::new(shared("run")), 0, 1).unwrap();
        let mut checkpoints = Checkpoints::new(shared("run")).every(1).in_background(true);
        let mut batches = batches(2);
        checkpoints.resume(&mut trainer, &mut batches).unwrap();
        trainer.step(&mut batches, Model::loss).unwrap();
        fs::write(shared(&format!("{name}.output")), "").unwrap();
        limit_files((name == 2).then_some(IN_A_SHARD));
        let _ = checkpoints.save_if_due(&mut trainer);
        drop(checkpoints);
        if !is_killed {
            group.barrier().unwrap();
        }
    });
    assert!(job.wait(0).success() && job.wait(1).success());
    assert_eq!(job.wait(2).signal(), is_killed.then_some(SIGXFSZ));
    assert_eq!(files_in(&job.path("run")).len(), 1 + 3);
    assert_resumes_at(&job.path("run"), 1);
}

#[test]
fn a_save_in_the_background_does_not_wait_for_a_lost_rank() {
    assert_ends_without_shard(true);
}

#[test]
fn a_save_in_the_background_does_not_wait_for_a_rank_that_cannot_write() {
    assert_ends_without_shard(false);
}

/// Three ranks lose `victim` in the middle of its shard of step 2, and gain a newcomer in step 4.
fn assert_elastic(victim: usize, in_background: bool) {
    let mut job = Job::start(3, Some(1), |name, settings| {
        let group = ProcessGroup::with_settings(&settings).unwrap();
        let (mut trainer, mut batches) = (start(&group, 0), batches(6));
        let mut checkpoints = Checkpoints::new(shared("run")).every(1).in_background(in_background);
        assert_eq!(checkpoints.resume(&mut trainer, &mut batches).unwrap(), None);
        while let Some(step) = trainer.step(&mut batches, Model::loss).unwrap() {
            if step.number == 1 {
                checkpoints.save(&mut trainer).unwrap();
                limit_files((name == victim).then_some(IN_A_SHARD));
                continue;
            }
            checkpoints.save_if_due(&mut trainer).unwrap();
            if step.number == 3 {
                publish("room", "");
                let count =
                    |it: &Trainer<Model>| it.group().all_gather_object(&it.group().newcomers());
                within_deadline(|| trainer.together(count).unwrap().contains(&1).then_some(()));
            }
        }
        checkpoints.save(&mut trainer).unwrap();
    });
    job.read("room");
    job.add();
    for name in 0..4 {
        let status = job.wait(name);
        assert!(if name == victim { status.signal() == Some(SIGXFSZ) } else { status.success() });
    }

    let directory = job.path("run");
    let shards = |updates| names_in(&step_folder(&directory, updates)).len() - 1;
    assert_eq!([1, 3, 6].map(shards), [3, 2, 3]);
    assert!(!files_in(&directory).iter().any(|name| name.ends_with(".draft")));
    let first_after_loss = if in_background { 3 } else { 2 };
    assert_resumes_at(&step_folder(&directory, first_after_loss), first_after_loss);
    assert_resumes_at(&directory, 6);
}

#[test]
fn an_elastic_job_saves_again_when_it_loses_rank_0_in_a_save() {
    assert_elastic(0, false);
}

#[test]
fn an_elastic_job_goes_on_when_it_loses_a_rank_in_a_save_in_the_background() {
    assert_elastic(1, true);
}
