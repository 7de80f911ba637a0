//! The real launchers.
//!
//! The tests look for `mpirun.openmpi`, `mpiexec.mpich` and `torchrun` on `PATH`, and
//! `BURNRING_TEST_TORCHRUN` names another torchrun. Slurm 22.05 was run outside the tests, on
//! network namespaces: from `srun` and `sbatch`, with `--mpi=pmi2`, with heterogeneous jobs, and
//! with both MPIs inside an allocation.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::process::Command;

use burnring_testkit::find_or_skip;

use crate::harness::free_ports;
use crate::worker::{Process, work_if_worker};

fn find(program: &str, how_to_install: &str) -> Option<PathBuf> {
    work_if_worker();
    find_or_skip(program, how_to_install)
}

fn open_mpi() -> Option<impl Fn(&str) -> Command> {
    let program = find("mpirun.openmpi", "apt-get install openmpi-bin")?;
    Some(move |more: &str| {
        launcher(&program, &format!("--allow-run-as-root --oversubscribe {more}"))
    })
}

fn mpich() -> Option<impl Fn(&str) -> Command> {
    let program = find("mpiexec.mpich", "apt-get install mpich")?;
    Some(move |more: &str| launcher(&program, more))
}

fn torchrun() -> Option<impl Fn(&str) -> Command> {
    let program = find("torchrun", "micromamba install -c conda-forge pytorch-cpu")?;
    Some(move |more: &str| launcher(&program, &format!("--no-python {more}")))
}

fn launcher(program: &Path, arguments: &str) -> Command {
    let mut command = Command::new(program);
    // Without this variable torchrun prints a banner.
    command.args(arguments.split(' ')).env("OMP_NUM_THREADS", "1");
    command
}

/// Checks that the launchers' ranks formed one job, with `each` ranks from each. Returns its id.
fn expect_job(launchers: &mut [Process], name: &str, each: usize) -> String {
    let mut reports: Vec<HashMap<_, _>> = Vec::new();
    for launcher in &mut *launchers {
        reports.extend((0..each).map(|_| launcher.joined()));
    }
    assert!(launchers.iter_mut().all(Process::succeeds_unasked));
    reports.sort_by_key(|report| report["rank"].clone());
    for (rank, report) in reports.iter().enumerate() {
        assert_eq!(report["rank"], rank.to_string());
        assert_eq!(report["local_rank"], format!("Some({})", rank % each));
        assert_eq!(report["hosts"], format!("{:?}", vec![0; reports.len()]));
        assert_eq!([&report["launcher"], &report["job"]], [name, &reports[0]["job"]]);
    }
    reports[0]["job"].clone()
}

/// Rank 0 of the first job is held back, so that its other ranks are waiting while the second forms.
fn two_jobs_at_once_do_not_mix(launcher: impl Fn(&str) -> Command, rank: &str, name: &str) {
    let folder = tempfile::tempdir().unwrap();
    let go = folder.path().join("go");
    let script =
        format!(r#"while [ ${rank} = 0 ] && [ ! -e "$0" ]; do sleep 0.05; done; "$@"; exit"#);
    // Two mpiruns that make their common session folder at the same moment can fail.
    let own = [0, 1].map(|_| tempfile::tempdir().unwrap());
    let mut held = launcher("-n 3");
    held.args(["sh", "-c", &script]).arg(&go).env("TMPDIR", own[0].path());
    let held = Process::start(&mut held, "");
    let free = Process::start(launcher("-n 3").env("TMPDIR", own[1].path()), "");
    let first = expect_job(&mut [free], name, 3);
    std::fs::write(&go, "").unwrap();
    assert_eq!(BTreeSet::from([first, expect_job(&mut [held], name, 3)]).len(), 2);
}

#[test]
fn open_mpi_needs_no_master_address() {
    let Some(mpirun) = open_mpi() else { return };
    two_jobs_at_once_do_not_mix(mpirun, "OMPI_COMM_WORLD_RANK", "Open MPI");
}

#[test]
fn mpich_needs_no_master_address() {
    let Some(mpiexec) = mpich() else { return };
    two_jobs_at_once_do_not_mix(mpiexec, "PMI_RANK", "MPICH");
}

#[test]
fn the_innermost_launcher_wins() {
    let (Some(mpirun), Some(mpiexec)) = (open_mpi(), mpich()) else { return };
    let outermost = "RANK=0 WORLD_SIZE=5 SLURM_PROCID=4 SLURM_NTASKS=5";
    for (mut outer, inner, name) in
        [(mpirun("-n 1"), mpiexec("-n 3"), "MPICH"), (mpiexec("-n 1"), mpirun("-n 3"), "Open MPI")]
    {
        outer.arg(inner.get_program()).args(inner.get_args());
        expect_job(&mut [Process::start(&mut outer, outermost)], name, 3);
    }
}

#[test]
fn torchrun_standalone() {
    let Some(torchrun) = torchrun() else { return };
    let mut launcher = torchrun("--standalone --nproc-per-node 3");
    expect_job(
        &mut [Process::start(&mut launcher, "SLURM_PROCID=0 SLURM_NTASKS=1")],
        "torchrun",
        3,
    );
}

#[test]
fn torchrun_on_two_nodes_whose_agent_holds_the_master_port() {
    let Some(torchrun) = torchrun() else { return };
    let port = free_ports(1);
    let shared =
        format!("--nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}");
    let node = |node| Process::start(&mut torchrun(&format!("{shared} --node-rank {node}")), "");
    expect_job(&mut [node(0), node(1)], "torchrun", 2);
}
