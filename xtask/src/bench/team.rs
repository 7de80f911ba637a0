//! Running ranks that time a case on command. benches/contenders/harness.c is the other side.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::case::Case;
use super::setups::Setup;

/// How often a wait looks whether a process has ended. Each look takes a core from a rank.
const WATCH: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(5);
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Team {
    pub(super) setup: Setup,
    pub(super) version: String,
    ranks: Vec<BufReader<UnixStream>>,
    processes: Vec<Child>,
    folder: TempDir,
    timeout: Duration,
}

/// How long the ranks go on starting batches. They time one at least.
#[derive(Clone, Copy, Default)]
pub(super) struct Schedule {
    pub(super) warm_up: Duration,
    pub(super) timing: Duration,
    /// How long the last rank sleeps before each timed batch.
    pub(super) lateness: Duration,
}

/// One rank's readings, in nanoseconds on a clock that all share.
pub(super) struct Readings {
    /// What all its threads used in the timed batches, if a rank was late.
    pub(super) cpu: u64,
    pub(super) starts_and_ends: Vec<[u64; 2]>,
}

impl Team {
    pub(super) fn start(
        setup: Setup,
        ranks: usize,
        commands: Vec<Command>,
        folder: TempDir,
        timeout: Duration,
    ) -> Result<Self> {
        let (version, processes) = (String::new(), Vec::new());
        let mut team = Self { setup, version, ranks: Vec::new(), processes, folder, timeout };
        team.gather(ranks, commands).map_err(|cause| team.explain("to start", &cause))?;
        Ok(team)
    }

    fn gather(&mut self, ranks: usize, commands: Vec<Command>) -> Result<()> {
        let (start, address) = (Instant::now(), self.folder.path().join("driver"));
        let listener = UnixListener::bind(&address).context("cannot listen in TMPDIR")?;
        listener.set_nonblocking(true)?;
        let log = File::create(self.folder.path().join("log"))?;
        for mut command in commands {
            command.env("BENCH_DRIVER", &address).stdin(Stdio::null());
            let process = command.stdout(log.try_clone()?).stderr(log.try_clone()?).spawn();
            let program = command.get_program().display();
            self.processes.push(process.with_context(|| format!("cannot run {program}"))?);
        }
        while self.ranks.len() < ranks {
            match listener.accept() {
                Ok((rank, _)) => {
                    rank.set_read_timeout(Some(WATCH))?;
                    self.ranks.push(BufReader::new(rank));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.watch(start)?;
                    std::thread::sleep(POLL);
                }
                Err(error) => return Err(error.into()),
            }
        }
        self.version = self.replies()?.remove(0);
        Ok(())
    }

    /// The ranks' readings, in no order.
    pub(super) fn time(
        &mut self,
        case: &Case,
        algorithm: &str,
        Schedule { warm_up, timing, lateness }: Schedule,
    ) -> Result<Vec<Readings>> {
        let (collective, count) = (case.collective.number_in_harness(), case.count());
        let [warm_up, timing, lateness] = [warm_up, timing, lateness].map(|it| it.as_nanos());
        let calls = case.calls_per_batch();
        let command =
            format!("time {collective} {count} {calls} {algorithm} {warm_up} {timing} {lateness}");
        let readings = self.ask(&command).and_then(|all| all.iter().map(|it| parse(it)).collect());
        readings.map_err(|cause| self.explain(&format!("in {case} ({algorithm})"), &cause))
    }

    /// Has the ranks hand freed memory back to the system.
    pub(super) fn trim(&mut self) -> Result<()> {
        self.ask("trim").map(drop).map_err(|cause| self.explain("between cases", &cause))
    }

    fn ask(&mut self, command: &str) -> Result<Vec<String>> {
        let line = format!("{command}\n");
        for rank in &mut self.ranks {
            rank.get_mut().write_all(line.as_bytes()).context("a rank has left")?;
        }
        self.replies()
    }

    fn replies(&mut self) -> Result<Vec<String>> {
        let (start, ranks) = (Instant::now(), self.ranks.len());
        let reply = |rank: usize| {
            let mut line = String::new();
            loop {
                match self.ranks[rank].read_line(&mut line) {
                    Ok(_) if line.ends_with('\n') => return Ok(line.trim().to_owned()),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => self.watch(start)?,
                    _ => bail!("a rank has left"),
                }
            }
        };
        (0..ranks).map(reply).collect()
    }

    fn watch(&mut self, since: Instant) -> Result<()> {
        for process in &mut self.processes {
            if let Some(status) = process.try_wait()? {
                bail!("a process ended ({status})");
            }
        }
        let seconds = self.timeout.as_secs();
        ensure!(since.elapsed() < self.timeout, "it hangs, or needs a --timeout above {seconds} s");
        Ok(())
    }

    /// Ends the team, so that it has said all that it will, and adds that to `cause`.
    fn explain(&mut self, when: &str, cause: &anyhow::Error) -> anyhow::Error {
        self.end();
        let log = std::fs::read(self.folder.path().join("log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let said: String = log.lines().take(40).flat_map(|line| ["\n  ", line]).collect();
        let (contender, name) = (self.setup.contender, self.setup.label());
        let name = if name.is_empty() { String::new() } else { format!(" ({name})") };
        anyhow!("{contender}{name} failed {when}: {cause:#}{said}")
    }

    /// Ranks leave when their connections close. mpirun tidies up after SIGTERM, but not SIGKILL.
    fn end(&mut self) {
        self.ranks.clear();
        for signal in [Signal::TERM, Signal::KILL] {
            let start = Instant::now();
            while !self.processes.is_empty() && start.elapsed() < GRACE {
                std::thread::sleep(POLL);
                self.processes.retain_mut(|process| matches!(process.try_wait(), Ok(None)));
            }
            for process in &self.processes {
                let _ = kill_process(Pid::from_child(process), signal);
            }
        }
        self.processes.drain(..).for_each(|mut process| drop(process.wait()));
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.end();
    }
}

fn parse(reply: &str) -> Result<Readings> {
    let numbers: Vec<u64> = reply.split(' ').map(str::parse).collect::<Result<_, _>>()?;
    Ok(Readings { cpu: numbers[0], starts_and_ends: numbers[1..].as_chunks().0.to_vec() })
}
