//! Starts the ranks, and decides when and how they end.

use std::collections::HashMap;
use std::ffi::c_int;
use std::io;
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::{Pid, WaitOptions};
use signal_hook::consts::*;

use super::guard::{Event, Events};
use super::outcome::{Ending, Outcome};
use super::output::Relays;
use super::{Job, processes};

/// How long ranks have, after one fails, to print their own errors and leave. Output that nobody
/// reads gets as long after a signal.
const LINGER: Duration = Duration::from_secs(2);

/// `timeout` and `pkill` deliver one signal twice. A person's second Ctrl-C comes later than this.
const ECHO: Duration = Duration::from_millis(200);

/// Runs the job until none of its processes is left.
pub(super) fn supervise(job: &Job, events: &Events) -> Result<ExitCode> {
    let mut supervisor = Supervisor {
        job,
        running: HashMap::new(),
        phase: Phase::Running,
        outcome: Outcome::default(),
        relays: Relays::new(job.world_size()),
    };
    let started = job.ranks().try_for_each(|rank| supervisor.start(rank));
    if started.is_ok() {
        supervisor.watch(events);
    }
    supervisor.signal(SIGKILL);
    processes::kill_descendants(&[]);
    started?;
    supervisor.report(events)
}

struct Supervisor<'a> {
    job: &'a Job,
    running: HashMap<Pid, usize>,
    phase: Phase,
    outcome: Outcome,
    relays: Relays,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// The job is over, and since this moment what is left of it may leave by itself.
    Lingering(Instant),
    /// What is left was sent a signal at this moment.
    Stopping(Instant),
    Killing,
}

impl Supervisor<'_> {
    fn start(&mut self, rank: usize) -> Result<()> {
        let mut command = self.job.command(rank);
        let mut child = processes::spawn(&mut command, self.job.cores(rank))
            .map_err(|error| explain(error, command.get_program()))?;
        self.running.insert(Pid::from_child(&child), rank);
        self.relays.add(rank, &mut child).context("cannot start a thread to relay output")
    }

    fn watch(&mut self, events: &Events) {
        while self.reap() {
            let event = match self.phase {
                Phase::Running => events.receiver.recv().ok(),
                Phase::Lingering(since) => next_event(events, since + LINGER),
                Phase::Stopping(since) => next_event(events, since + self.job.grace()),
                Phase::Killing => return self.outcome.killed(self.running.values().copied()),
            };
            match (event, self.phase) {
                (Some(Event::Signal(signal)), _) => self.on_signal(signal),
                (Some(Event::Abandoned), _) => {
                    self.outcome.interrupted(SIGKILL);
                    self.phase = Phase::Killing;
                }
                (Some(Event::Flushed), _) => {}
                (None, Phase::Lingering(_)) => self.stop(SIGTERM),
                (None, _) => self.phase = Phase::Killing,
            }
        }
    }

    /// Waits for every child that has exited, and says whether any is left.
    fn reap(&mut self) -> bool {
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => {
                    if let Some(rank) = self.running.remove(&pid) {
                        self.on_exit(rank, status.into());
                    }
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// The policy for failures: one failed rank ends the job.
    fn on_exit(&mut self, rank: usize, ending: Ending) {
        let failed = ending != Ending::Code(0);
        if failed && matches!(self.phase, Phase::Running | Phase::Lingering(_)) {
            self.outcome.failed(rank, ending, Instant::now());
        }
        if self.phase == Phase::Running && (failed || self.running.is_empty()) {
            self.phase = Phase::Lingering(Instant::now());
        }
    }

    fn on_signal(&mut self, signal: c_int) {
        match (signal, self.phase) {
            (SIGCHLD, _) => {}
            // With no terminal, a rank would not stop for SIGTSTP.
            (SIGTSTP, _) => self.signal(SIGSTOP),
            _ if !asks_to_stop(signal) => self.signal(signal),
            (_, Phase::Running | Phase::Lingering(_)) => {
                self.outcome.interrupted(signal);
                self.stop(signal);
            }
            (SIGINT, Phase::Stopping(since)) if since.elapsed() > ECHO => {
                self.phase = Phase::Killing;
            }
            _ => {}
        }
    }

    fn stop(&mut self, signal: c_int) {
        self.signal(signal);
        // A suspended rank cannot act on it.
        self.signal(SIGCONT);
        self.phase = Phase::Stopping(Instant::now());
    }

    fn signal(&self, signal: c_int) {
        processes::signal_groups(self.running.keys().copied(), signal);
    }

    /// Writes the last of the output and then the verdict. Another thread does it, because a reader
    /// such as a pager may take for ever, and signals must still work.
    fn report(self, events: &Events) -> Result<ExitCode> {
        let Self { outcome, relays, .. } = self;
        let (summary, on_flush) = (outcome.summary(), events.sender.clone());
        thread::Builder::new().spawn(move || {
            relays.finish();
            summary.inspect(|summary| crate::say(summary));
            on_flush.send(Event::Flushed)
        })?;
        let deadline = outcome.was_interrupted().then(|| Instant::now() + LINGER);
        loop {
            match deadline.map_or_else(|| events.receiver.recv().ok(), |at| next_event(events, at))
            {
                Some(Event::Signal(signal)) if !asks_to_stop(signal) => {}
                Some(Event::Signal(signal)) if deadline.is_none() => {
                    return Ok(Ending::Signal(signal).code().into());
                }
                Some(Event::Signal(_)) => {}
                _ => return Ok(outcome.code().into()),
            }
        }
    }
}

fn asks_to_stop(signal: c_int) -> bool {
    matches!(signal, SIGINT | SIGTERM | SIGHUP | SIGQUIT)
}

fn next_event(events: &Events, deadline: Instant) -> Option<Event> {
    events.receiver.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()
}

fn explain(error: io::Error, program: &std::ffi::OsStr) -> anyhow::Error {
    let path = std::path::Path::new(program);
    if error.kind() == io::ErrorKind::NotFound && path.components().count() == 1 && path.is_file() {
        anyhow::anyhow!(
            "cannot start {program:?}: it is not on PATH, so write ./{}",
            path.display()
        )
    } else {
        anyhow::anyhow!("cannot start {program:?}: {error}")
    }
}
