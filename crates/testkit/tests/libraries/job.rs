//! Runs a test's body on real processes, started as each library needs.

use std::cell::Cell;
use std::io::Write;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use burnring_core::{CommError, Rank};
use burnring_group::{BackendType, DistributedBackend, ProcessGroup, Settings};
use burnring_testkit::{Ranks, find_or_skip, skip};
use rustix::process::{Pid, Signal, kill_process};

/// Tells a rank under an MPI launcher which of its test's jobs it is in.
const ROLE: &str = "BURNRING_TEST_MPI_JOB";
const DEADLINE: Duration = Duration::from_secs(900);

thread_local!(static JOBS: Cell<usize> = const { Cell::new(0) });

/// Says that a test is skipped, if it is.
pub(crate) fn is_built(library: DistributedBackend) -> bool {
    let how = match library {
        DistributedBackend::MPI => "apt-get install libopenmpi-dev openmpi-bin libclang-dev",
        _ => "apt-get install libgloo-dev g++",
    };
    if !library.is_compiled_in() {
        skip(&format!("the {} backend", BackendType::from(library)), how);
    }
    library.is_compiled_in()
}

pub(crate) fn is_open_mpi() -> bool {
    DistributedBackend::MPI.version().is_ok_and(|version| version.contains("Open MPI"))
}

/// Runs `test` on `count` ranks that all live.
pub(crate) fn run(library: DistributedBackend, count: usize, test: impl FnOnce(ProcessGroup)) {
    run_losing(library, count, None, |settings| settings, test);
}

/// Runs `test` on `count` ranks, of which all but `casualty` must pass.
pub(crate) fn run_losing(
    library: DistributedBackend,
    count: usize,
    casualty: Option<Rank>,
    configure: fn(Settings) -> Settings,
    test: impl FnOnce(ProcessGroup),
) {
    if library != DistributedBackend::MPI {
        if is_built(library) {
            let ranks = Ranks::new(count).configure(move |_, it| configure(it.backend(library)));
            casualty.into_iter().fold(ranks, Ranks::expect_loss_of).on_processes(test);
        }
        return;
    }
    let outlive = |launcher: &mut Command, _: &Path| {
        launcher.args((casualty.is_some() && is_open_mpi()).then_some("--enable-recovery"));
    };
    let rank =
        || pass_after(ProcessGroup::with_settings(&configure(Settings::new())).unwrap(), test);
    let survivors: Vec<_> = (0..count).filter(|rank| Some(*rank) != casualty).collect();
    // A launcher that outlives a loss also waits for a frozen rank, so it is stopped at the last pass.
    let until = casualty.map(|_| survivors.len());
    if let Some(ended) = launch(count, until, outlive, rank) {
        ended.assert_passed(&survivors);
        assert!(casualty.is_some() || ended.status.success(), "{}", ended.output);
    }
}

/// Runs `test`, and tells the launching test that it passed.
pub(crate) fn pass_after(group: ProcessGroup, test: impl FnOnce(ProcessGroup)) {
    let rank = group.rank();
    test(group);
    pass(rank);
}

pub(crate) fn pass(rank: Rank) {
    std::io::stdout().write_all(format!("\nrank {rank} has passed\n").as_bytes()).unwrap();
}

/// How a launch ended.
pub(crate) struct Ended {
    pub(crate) status: ExitStatus,
    pub(crate) output: String,
}

impl Ended {
    #[track_caller]
    pub(crate) fn assert_passed(&self, ranks: &[Rank]) {
        for rank in ranks {
            let passed = self.output.contains(&format!("rank {rank} has passed"));
            assert!(passed, "rank {rank} failed:\n{}", self.output);
        }
    }
}

/// Runs the calling test again on `count` ranks of the launcher that belongs to this build's MPI. There
/// it calls `rank` and exits. `prepare` adds to the launcher's command, and gets a folder for its files.
///
/// It returns `None` if the test is skipped. The launcher is stopped once `until` ranks have passed.
pub(crate) fn launch(
    count: usize,
    until: Option<usize>,
    prepare: impl FnOnce(&mut Command, &Path),
    rank: impl FnOnce(),
) -> Option<Ended> {
    let job = JOBS.replace(JOBS.get() + 1).to_string();
    match std::env::var(ROLE) {
        Ok(own) if own == job => {
            rank();
            std::process::exit(0);
        }
        Ok(_) => return None,
        Err(_) => is_built(DistributedBackend::MPI).then_some(())?,
    }
    // Debian has both launchers, under these names.
    let name = if is_open_mpi() { "mpirun.openmpi" } else { "mpiexec.mpich" };
    let name = if Path::new("/usr/bin").join(name).exists() { name } else { "mpirun" };
    let mut command = Command::new(find_or_skip(name, "apt-get install openmpi-bin")?);
    // Two mpiruns that make their common session folder at the same moment can fail.
    let folder = tempfile::tempdir().unwrap();
    command.env("TMPDIR", folder.path()).env(ROLE, job).env("BURNRING_BACKEND", "mpi");
    command.envs(loopback_only()).env("BURNRING_TRACE_DIR", folder.path());
    if is_open_mpi() {
        command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    }
    prepare(&mut command, folder.path());
    command.args(["-n", &count.to_string()]).arg(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
    Some(supervise(command, until))
}

pub(crate) fn loopback_only() -> [(&'static str, &'static str); 2] {
    [("OMPI_MCA_oob_tcp_if_include", "lo"), ("OMPI_MCA_btl_tcp_if_include", "lo")]
}

fn supervise(mut command: Command, until: Option<usize>) -> Ended {
    let (reader, writer) = std::io::pipe().unwrap();
    command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
    let mut launcher = command.spawn().unwrap();
    drop(command);
    let (report, lines) = mpsc::channel();
    std::thread::spawn(move || {
        let lines = std::io::BufRead::lines(std::io::BufReader::new(reader));
        lines.map_while(Result::ok).try_for_each(|line| report.send(line))
    });
    let mut output = String::new();
    let outcome = loop {
        match lines.recv_timeout(DEADLINE) {
            Ok(line) => output += &(line + "\n"),
            Err(end) => break Some(end),
        }
        if until == Some(output.matches("has passed").count()) {
            break None;
        }
    };
    if outcome != Some(mpsc::RecvTimeoutError::Disconnected) {
        // A launcher ends its ranks on this signal.
        kill_process(Pid::from_child(&launcher), Signal::TERM).unwrap();
    }
    let status = launcher.wait().unwrap();
    assert!(outcome != Some(mpsc::RecvTimeoutError::Timeout), "the job hung:\n{output}");
    Ended { status, output }
}

/// Whether this process is a rank, and not the test that started it.
pub(crate) fn is_rank() -> bool {
    [ROLE, "BURNRING_TEST_ROLE"].iter().any(|name| std::env::var_os(name).is_some())
}

#[cfg(target_os = "linux")]
pub(crate) fn hosts(count: usize) -> Option<xtask::Hosts> {
    let skip = |error| burnring_testkit::skip_unavailable("several hosts", &format!("{error}"));
    xtask::Hosts::new(count).map_err(skip).ok()
}

pub(crate) fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// Lets one thread ask for each of `backends`, and returns why each got no group.
pub(crate) fn failures_to_join(backends: &[&'static str]) -> Vec<CommError> {
    let settings = Settings::new().ignore_environment().world_size(backends.len());
    let settings = settings.master_addr("127.0.0.1").master_port(free_port());
    let start = |(rank, backend)| {
        let settings = settings.clone().rank(rank).backend(backend);
        std::thread::spawn(move || ProcessGroup::with_settings(&settings).unwrap_err())
    };
    let ranks: Vec<_> = backends.iter().enumerate().map(start).collect();
    ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
}
