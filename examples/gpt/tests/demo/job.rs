//! Starts the demo's ranks and collects what they print.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde::Deserialize;
use tempfile::TempDir;

pub(crate) const PROGRAM: &str = env!("CARGO_BIN_EXE_burnring-gpt");
pub(crate) const TINY: [&str; 6] = ["--layers", "1", "--width", "8", "--sample", "3"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Summary {
    pub losses: Vec<f64>,
    pub held_out_loss: Option<f64>,
    pub tokens_per_second: f64,
    pub waiting: f64,
    pub weight_digests: Vec<String>,
    pub per_step: PerStep,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PerStep {
    pub host_bytes: u64,
    pub blocking_reads: u64,
    pub rounds: u64,
    pub gathered_bytes: u64,
}

/// The exit codes of all ranks, and all that they printed.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub codes: Vec<Option<i32>>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub(crate) fn summary(&self) -> Summary {
        assert!(self.codes.iter().all(|&code| code == Some(0)), "{self:?}");
        serde_json::from_str(self.stdout.lines().last().unwrap()).unwrap()
    }

    pub(crate) fn assert_refused(&self, expected: &str) {
        assert!(self.codes.iter().all(|&code| code == Some(1)), "{self:?}");
        assert!(self.stdout.is_empty() && self.stderr.lines().count() == 1, "{self:?}");
        assert!(self.stderr.contains(expected), "{self:?}");
    }
}

/// Runs one rank in each of `folders`.
pub(crate) fn run(folders: &[&Path], flags: &[&str]) -> Outcome {
    Job::start(folders, flags, &[]).finish()
}

pub(crate) struct Job {
    pub ranks: Vec<Child>,
    logs: TempDir,
    deadline: Instant,
}

impl Job {
    pub(crate) fn start(folders: &[&Path], flags: &[&str], settings: &[(&str, &str)]) -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Self::of(folders.iter().enumerate().map(|(rank, folder)| {
            let mut command = Command::new(PROGRAM);
            command.args(TINY).args(flags).current_dir(folder).envs(settings.iter().copied());
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", folders.len().to_string());
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            command
        }))
    }

    pub(crate) fn of(commands: impl IntoIterator<Item = Command>) -> Self {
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
    pub(crate) fn await_line(&mut self, text: &str) {
        self.wait(|job| job.log("stderr").contains(text));
    }

    pub(crate) fn finish(mut self) -> Outcome {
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
