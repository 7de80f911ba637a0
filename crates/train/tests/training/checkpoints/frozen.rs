//! A rank 0 that is stopped during a save, dropped, and woken during one of the survivors'.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;
use burnring_train::Trainer;
use burnring_train::checkpoint::Checkpoints;
use rustix::process::{Pid, Signal, kill_process};

use super::run::*;
use crate::elastic::job::{Job, publish, shared, within_deadline};
use crate::fixture::assert_says;

/// The shards in folders that have no manifest yet.
fn unfinished_shards(directory: &Path) -> Vec<PathBuf> {
    let entries = |path: &Path| fs::read_dir(path).into_iter().flatten().flatten();
    let folders = entries(directory).map(|entry| entry.path());
    let unfinished = folders.filter(|folder| !folder.join("manifest.json").exists());
    let files = unfinished.flat_map(|folder| entries(&folder)).map(|entry| entry.path());
    files.filter(|file| file.extension().is_some_and(|it| it == "safetensors")).collect()
}

/// Stops a process at a moment when a save has shards and no manifest, and returns those.
fn stop_in_a_save(job: &Job, name: usize) -> Vec<PathBuf> {
    let pid = Pid::from_raw(job.read(&format!("pid of {name}")).parse().unwrap()).unwrap();
    let attempt = || {
        unfinished_shards(&job.path("run")).first()?;
        kill_process(pid, Signal::STOP).unwrap();
        // A call to the file system that has begun is finished first.
        std::thread::sleep(Duration::from_millis(200));
        let shards = Some(unfinished_shards(&job.path("run"))).filter(|it| !it.is_empty());
        shards.or_else(|| {
            job.resume(name);
            None
        })
    };
    within_deadline(attempt).expect("no save was caught")
}

#[test]
fn a_rank_0_that_wakes_after_it_was_dropped_leaves_the_survivors_save_alone() {
    let mut job = Job::start(3, Some(2), |name, settings| {
        let settings = settings.heartbeat_timeout(Duration::from_secs(10));
        let group = ProcessGroup::with_settings(&settings).unwrap();
        let (mut trainer, mut batches) = (start(&group, 0), batches(1_000_000));
        let mut checkpoints = Checkpoints::new(shared("run")).every(1);
        checkpoints.resume(&mut trainer, &mut batches).unwrap();
        let is_over = |it: &Trainer<Model>| it.group().all_gather_object(&shared("end").exists());
        while !trainer.together(is_over).unwrap().contains(&true) {
            trainer.step(&mut batches, Model::loss).unwrap();
            checkpoints.save_if_due(&mut trainer).unwrap();
            if name == trainer.group().job_ranks()[0] {
                publish(&format!("pid of {name}"), std::process::id());
            }
        }
        publish("updates", trainer.updates());
    });
    stop_in_a_save(&job, 0);
    job.read("pid of 1");
    let directory = job.path("run");
    on_threads(1, |group| {
        let second = Checkpoints::new(&directory).reserve(&mut start(&group, 0));
        assert_says(second, &["is being saved to by another job"]);
    });

    let shards = stop_in_a_save(&job, 1);
    job.resume(0);
    assert!(!job.wait(0).success());
    assert!(shards.iter().all(|shard| shard.exists()), "{shards:?}");
    job.resume(1);
    fs::write(job.path("end"), "").unwrap();
    assert!(job.wait(1).success() && job.wait(2).success());

    assert_eq!(unfinished_shards(&directory), Vec::<PathBuf>::new());
    let updates: u64 = job.read("updates").parse().unwrap();
    on_threads(1, |group| {
        let mut trainer = start(&group, 1);
        for step in 1..=updates {
            let mut checkpoint = Checkpoints::new(step_folder(&directory, step));
            assert_eq!(checkpoint.resume_without_batches(&mut trainer).unwrap(), Some(step));
        }
    });
}
