//! The batch script, against stand-ins for Slurm's commands.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use burnring_group::ProcessGroup;
use burnring_train::checkpoint::Checkpoints;
use burnring_train::{PREEMPTED_EXIT_CODE, TrainerOptions};
use signal_hook::consts::SIGUSR1;
use tempfile::TempDir;

use super::run::*;
use crate::elastic::job::raise;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/slurm/train.sbatch");

/// Runs two tasks and exits with their highest code. It signals the batch shell as Slurm may.
const SRUN: &str = r#"#!/bin/sh
[ "$1" = --kill-on-bad-exit=0 ] && [ -n "$BURNRING_TOKEN" ] || exit 99
shift
kill -TERM $PPID
export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1
SLURM_PROCID=1 "$@" &
SLURM_PROCID=0 "$@"; first=$?
wait $!; second=$?
exit $((first > second ? first : second))
"#;

const SCONTROL: &str = r#"#!/bin/sh
case "$*" in
"show job 17") echo "JobId=17 JobState=$STATE Reason=None" ;;
"requeue 17") echo requeued >> requeues ;;
*) exit 1 ;;
esac
"#;

struct Cluster(TempDir);

impl Cluster {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in [("srun", SRUN), ("scontrol", SCONTROL)] {
            fs::write(folder.path().join(name), text).unwrap();
            fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(0o755))
                .unwrap();
        }
        Self(folder)
    }

    /// Returns the script's exit code, and how often the job has been requeued so far.
    fn run(&self, state: &str, program: &[&str]) -> (Option<i32>, usize) {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let path = format!("{}:{}", self.0.path().display(), std::env::var("PATH").unwrap());
        let mut command = Command::new(SCRIPT);
        command.args(program).current_dir(self.0.path()).env_clear().env("PATH", path);
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        command.env("SLURM_JOB_ID", "17").env("STATE", state).env("IS_TASK_OF_TEST", "1");
        command.env("BURNRING_TRACE_DIR", "off").envs(crate::fixture::NO_GPU);
        let output = command.output().unwrap();
        println!("{}", String::from_utf8_lossy(&output.stderr));
        let requeues = fs::read_to_string(self.0.path().join("requeues")).unwrap_or_default();
        (output.status.code(), requeues.lines().count())
    }
}

/// A program as the docs show it, whose rank 1 gets a signal after step 2.
fn task() -> u8 {
    let group = ProcessGroup::from_env().unwrap();
    let options = TrainerOptions::default().stop_on_signal(Duration::from_secs(600));
    let (mut trainer, mut batches) = (start_with(&group, 0, options), batches(6));
    let mut checkpoints = Checkpoints::new(Path::new("run"));
    checkpoints.resume(&mut trainer, &mut batches).unwrap();
    while let Some(step) = trainer.step(&mut batches, Model::loss).unwrap() {
        if (step.number, group.rank()) == (2, 1) {
            raise(SIGUSR1);
        }
    }
    checkpoints.save(&mut trainer).unwrap();
    if trainer.is_preempted() { PREEMPTED_EXIT_CODE } else { 0 }
}

#[test]
fn a_preempted_job_saves_is_requeued_and_finishes() {
    if std::env::var_os("IS_TASK_OF_TEST").is_some() {
        std::process::exit(task().into());
    }
    let (cluster, test) = (Cluster::new(), std::thread::current());
    let tests = std::env::current_exe().unwrap();
    let program = [tests.to_str().unwrap(), "--exact", test.name().unwrap(), "--nocapture"];
    let directory = cluster.0.path().join("run");

    assert_eq!(cluster.run("RUNNING", &program), (Some(0), 1));
    assert_eq!(names_in(&directory), ["step-00000003"]);
    assert_eq!(cluster.run("RUNNING", &program), (Some(0), 1));
    assert_resumes_at(&directory, 6);
}

#[test]
fn a_job_that_failed_or_was_cancelled_is_not_requeued() {
    let cluster = Cluster::new();
    assert_eq!(cluster.run("RUNNING", &["sh", "-c", "exit 3"]), (Some(3), 0));
    assert_eq!(cluster.run("COMPLETING", &["sh", "-c", "exit 75"]), (Some(75), 0));
    assert_eq!(cluster.run("RUNNING", &[]), (Some(2), 0));
}
