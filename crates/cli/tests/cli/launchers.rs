//! A program that calls `ProcessGroup::from_env`, under other people's launchers.

use std::process::Command;

use crate::support::*;

fn every_collective_is_right_under(program: &str, how_to_install: &str, arguments: &str) {
    let Some(launcher) = burnring_testkit::find_or_skip(program, how_to_install) else { return };
    let (mut command, folder) = (Command::new(launcher), tempfile::tempdir().unwrap());
    command.args(arguments.split(' ')).arg(env!("CARGO_BIN_EXE_burnring"));
    command.args("bench --json -c all --sizes 24,600K --samples 1 --iterations 1".split(' '));
    // Two mpiruns that make their common session folder at the same moment can fail.
    let report = finish(command.env("TMPDIR", folder.path())).success().json();
    assert_eq!(report["world_size"], 3, "{report}");
}

#[test]
fn torchrun() {
    let arguments = "--standalone --nproc-per-node 3 --no-python";
    every_collective_is_right_under(
        "torchrun",
        "micromamba install -c conda-forge pytorch-cpu",
        arguments,
    );
}

#[test]
fn open_mpi() {
    let arguments = "--allow-run-as-root --oversubscribe -n 3";
    every_collective_is_right_under("mpirun.openmpi", "apt-get install openmpi-bin", arguments);
}

#[test]
fn mpich() {
    every_collective_is_right_under("mpiexec.mpich", "apt-get install mpich", "-n 3");
}

/// What Kubeflow's operator gives the pod `number` of a PyTorchJob with 2 pods and `nprocPerNode: 2`.
fn in_pod(mut command: Command, number: &str, port: &str) -> Command {
    for prefix in ["", "PET_"] {
        command.env(format!("{prefix}MASTER_ADDR"), "127.0.0.1");
        command.env(format!("{prefix}MASTER_PORT"), port);
    }
    command.envs([("RANK", number), ("PET_NODE_RANK", number), ("WORLD_SIZE", "4")]);
    command.envs([("PET_NNODES", "2"), ("PET_NPROC_PER_NODE", "2"), ("BURNRING_TOKEN", "secret")]);
    command
}

#[test]
fn the_pods_of_a_pytorchjob_form_one_job_under_burnring_run() {
    let port = free_port();
    let start = |number| {
        let mut command = burnring("run --no-prefix --");
        command.arg(BURNRING).args(format!("bench --json --sizes 24 {QUICK}").split(' '));
        Running::start(&mut in_pod(command, number, &port))
    };
    let [master, _] = ["0", "1"].map(start).map(|pod| pod.finish().success());
    assert_eq!(master.json()["world_size"], 4);

    let own_ranks = burnring(&format!("bench -n 3 --json --sizes 24 {QUICK}"));
    assert_eq!(finish(&mut in_pod(own_ranks, "1", &port)).success().json()["world_size"], 3);
}

#[test]
fn a_pod_that_cannot_start_its_ranks_says_why() {
    let pod = |words| in_pod(burnring(words), "1", "1");
    assert_refused(&mut pod("bench"), "2 ranks in this pod");
    assert_refused(pod("run true").env("PET_NPROC_PER_NODE", "auto"), "in place of -n");
    assert_refused(pod("run true").env("PET_NNODES", "2:4"), "PET_NNODES");
    assert_refused(pod("run true").env_remove("PET_NODE_RANK"), "PET_NODE_RANK is not set");
}
