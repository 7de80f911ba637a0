//! Runs the demo on real processes, with a model small enough for an unoptimised build.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde::Deserialize;
use tempfile::TempDir;

const TINY: [&str; 6] = ["--layers", "1", "--width", "8", "--sample", "3"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Summary {
    losses: Vec<f64>,
    tokens_per_second: f64,
    weight_digests: Vec<String>,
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
    let mut job = Job::start(&[folder.path(); 3], &flags, "2");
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
    Job::start(folders, flags, "").finish()
}

struct Job {
    ranks: Vec<Child>,
    logs: TempDir,
    deadline: Instant,
}

impl Job {
    fn start(folders: &[&Path], flags: &[&str], min_ranks: &str) -> Self {
        let logs = tempfile::tempdir().unwrap();
        let log = |name| File::options().create(true).append(true).open(logs.path().join(name));
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let start = |(rank, folder): (usize, _)| {
            let mut command = Command::new(env!("CARGO_BIN_EXE_burnring-gpt"));
            command.args(TINY).args(flags).current_dir(folder);
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", folders.len().to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            command.env("BURNRING_MIN_RANKS", min_ranks).env("BURNRING_TRACE_DIR", "off");
            command.stdout(log("stdout").unwrap()).stderr(log("stderr").unwrap()).spawn().unwrap()
        };
        let ranks = folders.iter().enumerate().map(start).collect();
        Self { ranks, logs, deadline: Instant::now() + Duration::from_secs(240) }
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
