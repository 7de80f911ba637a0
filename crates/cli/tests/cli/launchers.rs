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
