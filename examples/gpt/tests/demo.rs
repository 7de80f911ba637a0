//! Runs the demo on real processes, with a model small enough for an unoptimised build.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use burnring::DistributedBackend;
use burnring::testkit::{find_or_skip, skip};
use serde::Deserialize;
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_burnring-gpt");
const SHORT: [&str; 5] = ["--steps", "8", "--batch", "4", "--json"];
const TINY: [&str; 6] = ["--layers", "1", "--width", "8", "--sample", "3"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Summary {
    losses: Vec<f64>,
    tokens_per_second: f64,
    weight_digests: Vec<String>,
}

impl Summary {
    #[track_caller]
    fn assert_follows(&self, other: &Self, tolerance: f64) {
        let (own, theirs) = (&self.losses, &other.losses);
        let is_close = |(own, theirs): (&f64, &f64)| (own / theirs - 1.0).abs() < tolerance;
        assert!(own.len() == 8 && own.iter().zip(theirs).all(is_close), "{own:?} and {theirs:?}");
        assert_eq!(self.weight_digests, [self.weight_digests[0].as_str(); 3]);
    }
}

#[test]
fn the_loss_curve_is_the_same_on_one_and_three_ranks() {
    let folder = tempfile::tempdir().unwrap();
    // Five windows, so that the steps cross epochs.
    fs::write(folder.path().join("text"), "all ranks learn the same thing. ".repeat(11)).unwrap();

    for batch in ["2", "4"] {
        let flags = ["--data", "text", "--steps", "6", "--batch", batch, "--json"];
        let [one, three] = [1, 3].map(|ranks| run(&vec![folder.path(); ranks], &flags).summary());

        assert_eq!((one.losses.len(), three.losses.len()), (6, 6));
        assert!(one.losses[5] < one.losses[0], "{:?}", one.losses);
        for (one, three) in one.losses.iter().zip(&three.losses) {
            assert!((one - three).abs() < 1e-4, "{one} and {three} with a batch of {batch}");
        }
        assert_eq!(three.weight_digests, [three.weight_digests[0].as_str(); 3]);
        assert!(three.tokens_per_second > 0.0);
    }
}

#[test]
fn unequal_shares_and_bf16_gradients_follow_the_plain_run() {
    let folder = tempfile::tempdir().unwrap();
    let train = |more: &[&str]| run(&[folder.path(); 3], &[&SHORT, more].concat()).summary();

    let plain = train(&[]);
    train(&["--shares", "3, 0,1"]).assert_follows(&plain, 1e-5);
    let rounded = train(&["--bf16-gradients"]);
    rounded.assert_follows(&plain, 0.001);
    assert_ne!(rounded.weight_digests, plain.weight_digests);
}

#[test]
fn a_gpu_beside_cpus_follows_the_cpus_alone() {
    if burnring::device::adapters().is_empty() {
        return skip(
            "the demo on wgpu",
            "apt-get install mesa-vulkan-drivers; test with --workspace",
        );
    }
    let folder = tempfile::tempdir().unwrap();
    let train = |more: &[&str]| run(&[folder.path(); 3], &[&SHORT, more].concat());

    // Rank 0 gives the first weights, so the GPU has to start from the same ones.
    let mixed = train(&["--device", "wgpu,cpu,cpu", "--shares", "2,1,1"]);
    mixed.summary().assert_follows(&train(&[]).summary(), 0.001);
    assert!(mixed.stdout.contains("; the CPU; the CPU (updates are shared)"), "{mixed:?}");
}

#[test]
fn gloo_follows_the_native_backend() {
    if let Err(error) = DistributedBackend::Gloo.version() {
        return skip("the demo on Gloo", &error.to_string());
    }
    let folder = tempfile::tempdir().unwrap();
    let gloo = Job::start(&[folder.path(); 3], &SHORT, &[("BURNRING_BACKEND", "gloo")]).finish();

    gloo.summary().assert_follows(&run(&[folder.path(); 3], &SHORT).summary(), 1e-5);
    assert!(gloo.stdout.contains("backend         gloo"), "{gloo:?}");
}

#[test]
fn mpi_follows_the_native_backend() {
    if let Err(error) = DistributedBackend::MPI.version() {
        return skip("the demo on MPI", &error.to_string());
    }
    let Some(mpirun) = find_or_skip("mpirun.openmpi", "apt-get install openmpi-bin") else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(mpirun);
    command.args(["--allow-run-as-root", "--oversubscribe", "-n", "3", PROGRAM]);
    command.args(TINY).args(SHORT).env("BURNRING_BACKEND", "mpi").env("TMPDIR", folder.path());
    let mpi = Job::of([command]).finish();

    mpi.summary().assert_follows(&run(&[folder.path(); 3], &SHORT).summary(), 1e-5);
    assert!(mpi.stdout.contains("backend         mpi"), "{mpi:?}");
}

#[test]
fn the_default_text_needs_no_file_and_the_seed_decides_the_run() {
    let folder = tempfile::tempdir().unwrap();
    let [first, again, other] = ["1", "1", "2"].map(|seed| {
        let flags = ["--steps", "1", "--batch", "2", "--json", "--seed", seed];
        run(&[folder.path(); 2], &flags).summary().weight_digests
    });

    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn bad_input_gets_one_line_in_total() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("empty"), "").unwrap();
    fs::write(folder.path().join("short"), [b'a'; 64]).unwrap();

    for (flags, expected) in [
        (["--data", "missing"], "cannot read the data file \"missing\""),
        (["--data", "."], "cannot read the data file \".\""),
        (["--data", "empty"], "\"empty\" is empty"),
        (["--data", "short"], "too short: it has 64 of 65 bytes"),
        (["--batch", "0"], "'--batch <N>': give a whole number from 1 to 1024"),
        (["--steps", "-1"], "'--steps <N>'"),
        (["--width", "10"], "--width must be a multiple of 4"),
        (["--device", "tpu"], "'--device <KINDS>'"),
        (["--device", "cpu,cpu"], "--device has 2 entries for a group of 3"),
        (["--shares", "1,,2"], "'--shares <PARTS>': give a whole number from 0 to 1024"),
        (["--shares", "0,0,0"], "--shares are all 0"),
        (["--save", "missing/weights"], "its folder does not exist"),
    ] {
        run(&[folder.path(); 3], &flags).assert_refused(expected);
    }
}

#[test]
fn a_file_that_is_missing_or_longer_on_one_rank_is_named_once() {
    let [usual, odd] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let folders = [usual.path(), usual.path(), odd.path()];
    fs::write(usual.path().join("text"), [b'a'; 65]).unwrap();

    run(&folders, &["--data", "text"]).assert_refused("on rank 2, cannot read the data file");
    fs::write(odd.path().join("text"), [b'a'; 129]).unwrap();
    run(&folders, &["--data", "text"]).assert_refused("length is 1 on rank 0 but 2 on rank 2");
}

#[cfg(unix)]
#[test]
fn the_report_survives_rank_0_and_a_signal_stops_the_rest() {
    use rustix::process::{Pid, Signal, kill_process};

    let folder = tempfile::tempdir().unwrap();
    let flags = ["--steps", "1000000", "--batch", "3", "--json", "--save", "weights.bpk"];
    let mut job = Job::start(&[folder.path(); 3], &flags, &[("BURNRING_MIN_RANKS", "2")]);
    job.await_line("step 1/");
    job.ranks[0].kill().unwrap();
    job.await_line("ranks: 2");
    kill_process(Pid::from_child(&job.ranks[2]), Signal::USR1).unwrap();
    let outcome = job.finish();

    assert_eq!(outcome.codes, [None, Some(75), Some(75)], "{outcome:?}");
    let summary: Summary = serde_json::from_str(outcome.stdout.lines().last().unwrap()).unwrap();
    let stop = format!("stopped for a signal after step {} of", summary.losses.len());
    assert!(outcome.stderr.contains(&stop), "{outcome:?}");
    assert_eq!(summary.weight_digests, [summary.weight_digests[0].as_str(); 2]);
    assert!(folder.path().join("weights.bpk").exists());
}

/// The exit codes of all ranks, and all that they printed.
#[derive(Debug)]
struct Outcome {
    codes: Vec<Option<i32>>,
    stdout: String,
    stderr: String,
}

impl Outcome {
    fn summary(&self) -> Summary {
        assert!(self.codes.iter().all(|&code| code == Some(0)), "{self:?}");
        serde_json::from_str(self.stdout.lines().last().unwrap()).unwrap()
    }

    fn assert_refused(&self, expected: &str) {
        assert!(self.codes.iter().all(|&code| code == Some(1)), "{self:?}");
        assert!(self.stdout.is_empty() && self.stderr.lines().count() == 1, "{self:?}");
        assert!(self.stderr.contains(expected), "{self:?}");
    }
}

/// Runs one rank in each of `folders`.
fn run(folders: &[&Path], flags: &[&str]) -> Outcome {
    Job::start(folders, flags, &[]).finish()
}

struct Job {
    ranks: Vec<Child>,
    logs: TempDir,
    deadline: Instant,
}

impl Job {
    fn start(folders: &[&Path], flags: &[&str], settings: &[(&str, &str)]) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Self::of(folders.iter().enumerate().map(|(rank, folder)| {
            let mut command = Command::new(PROGRAM);
            command.args(TINY).args(flags).current_dir(folder).envs(settings.iter().copied());
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", folders.len().to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            command
        }))
    }

    fn of(commands: impl IntoIterator<Item = Command>) -> Self {
        let logs = tempfile::tempdir().unwrap();
        let log = |name| File::options().create(true).append(true).open(logs.path().join(name));
        let start = |mut command: Command| {
            command.env("BURNRING_TRACE_DIR", "off");
            command.stdout(log("stdout").unwrap()).stderr(log("stderr").unwrap()).spawn().unwrap()
        };
        let ranks = commands.into_iter().map(start).collect();
        Self { ranks, logs, deadline: Instant::now() + Duration::from_secs(900) }
    }

    #[cfg(unix)]
    fn await_line(&mut self, text: &str) {
        self.wait(|job| job.log("stderr").contains(text));
    }

    fn finish(mut self) -> Outcome {
        self.wait(|job| job.ranks.iter_mut().all(|rank| rank.try_wait().unwrap().is_some()));
        let end = |rank: &mut Child| rank.kill().and_then(|()| rank.wait()).unwrap().code();
        let codes = self.ranks.iter_mut().map(end).collect();
        Outcome { codes, stdout: self.log("stdout"), stderr: self.log("stderr") }
    }

    fn wait(&mut self, is_done: impl Fn(&mut Self) -> bool) {
        while !is_done(self) && Instant::now() < self.deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn log(&self, name: &str) -> String {
        fs::read_to_string(self.logs.path().join(name)).unwrap()
    }
}
