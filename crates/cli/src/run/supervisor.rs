//! Starts the ranks, and decides when and how they end.

use std::ffi::c_int;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use burnring_control::Notes;
use rustix::process::{Pid, WaitOptions};
use signal_hook::consts::*;

use super::guard::{Event, Events};
use super::logs::Logs;
use super::outcome::{Ending, Outcome, PREEMPTED};
use super::output::Relays;
use super::workers::{Process, Remedy, Workers};
use super::{Job, processes};

/// How long ranks have, after one fails, to print their own errors and leave. Output that nobody
/// reads gets as long after a signal.
const LINGER: Duration = Duration::from_secs(2);

/// `timeout` and `pkill` deliver one signal twice. A person's second Ctrl-C comes later than this.
const ECHO: Duration = Duration::from_millis(200);

/// A rank ends itself when the time that it has asked for is over. It gets this long to say so.
const MARGIN: Duration = Duration::from_secs(5);

/// Runs the job until none of its processes is left.
pub(super) fn supervise(job: &Job, folder: &Path, events: &Events) -> Result<ExitCode> {
    let mut supervisor = Supervisor {
        job,
        workers: Workers::new(job, folder)?,
        logs: job.log_dir().map_or(Ok(Logs::default()), |dir| Logs::new(dir, job.ranks()))?,
        first_ctrl_c: None,
        is_suspended: false,
        phase: Phase::Running,
        outcome: Outcome::default(),
        relays: Relays::new(job.world_size(), job.has_prefixes())
            .context("cannot start a thread to relay output")?,
    };
    let started = supervisor.start_all(events);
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
    workers: Workers<'a>,
    logs: Logs,
    first_ctrl_c: Option<Instant>,
    /// Whether the ranks are stopped because the whole job is.
    is_suspended: bool,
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
    /// The same, but the grace period is over, and ranks have asked for longer.
    Saving(Instant),
    Killing,
}

impl Supervisor<'_> {
    /// Hundreds of ranks take seconds to start, and a signal or an exit must not wait for that.
    fn start_all(&mut self, events: &Events) -> Result<()> {
        for rank in self.job.ranks() {
            self.start(rank, None)?;
            // An elastic job's answer to a failure counts on all ranks having started.
            if self.job.min_ranks().is_none() {
                self.reap();
            }
            events.receiver.try_iter().for_each(|event| self.on_event(event));
            if matches!(self.phase, Phase::Stopping(_) | Phase::Killing) {
                break;
            }
        }
        Ok(())
    }

    fn start(&mut self, rank: usize, receipt: Option<PathBuf>) -> Result<()> {
        let process = self.workers.process(rank, receipt);
        let mut command = self.job.command(rank, process.receipt.as_deref());
        command.env(Notes::VARIABLE, &process.notes.0);
        command.envs(self.workers.hosts_file().map(|file| ("BURNRING_HOSTS_FILE", file)));
        let mut child = processes::spawn(&mut command, self.job.cores(rank))
            .map_err(|error| explain(error, command.get_program()))?;
        self.workers.add(Pid::from_child(&child), process);
        let log = self.logs.get(rank);
        self.relays.add(rank, &mut child, log).context("cannot start a thread to relay output")
    }

    fn watch(&mut self, events: &Events) {
        while self.reap() {
            self.take_stock();
            let event = match self.phase {
                Phase::Running => events.receiver.recv().ok(),
                Phase::Lingering(since) => next_event(events, since, LINGER),
                Phase::Stopping(since) => next_event(events, since, self.job.grace()),
                Phase::Saving(since) => self
                    .time_to_save()
                    .and_then(|time| next_event(events, since, time.saturating_add(MARGIN))),
                Phase::Killing => return self.outcome.killed(self.workers.ranks()),
            };
            match (event, self.phase) {
                (Some(event), _) => self.on_event(event),
                (None, Phase::Lingering(_)) => self.stop(SIGTERM),
                (None, Phase::Stopping(since)) => self.on_end_of_grace(since),
                (None, _) => self.phase = Phase::Killing,
            }
        }
    }

    fn time_to_save(&self) -> Option<Duration> {
        self.workers.time_to_save(self.outcome.frozen())
    }

    fn on_end_of_grace(&mut self, since: Instant) {
        self.phase = Phase::Saving(since);
        if let Some(time) = self.time_to_save().filter(|time| *time > self.job.grace()) {
            self.relays.announce(format!("ranks still run, and have asked for {time:?} to save"));
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Signal(signal) => self.on_signal(signal),
            Event::Abandoned => {
                self.outcome.interrupted(SIGKILL);
                self.phase = Phase::Killing;
            }
            Event::Flushed => {}
        }
    }

    /// Waits for every child that has exited, and says whether any is left.
    fn reap(&mut self) -> bool {
        let changes = WaitOptions::NOHANG | WaitOptions::UNTRACED | WaitOptions::CONTINUED;
        loop {
            match rustix::process::wait(changes) {
                Ok(Some((pid, status))) if status.stopped() || status.continued() => {
                    self.workers.set_stopped(pid, status.stopped());
                }
                Ok(Some((pid, status))) => {
                    let ending = Ending::from(status);
                    if let Some(process) = self.workers.remove(pid, ending.is_failure()) {
                        self.on_exit(&process, ending);
                    }
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    fn on_exit(&mut self, process: &Process, ending: Ending) {
        match (ending, self.phase) {
            (Ending::Code(0), _) => self.workers.count_finished(process),
            (Ending::Code(PREEMPTED), _) => {
                self.workers.count_finished(process);
                self.outcome.preempted();
            }
            _ if process.report().is_unneeded && self.workers.may_finish() => {}
            (_, Phase::Running) => self.on_failure(process, ending),
            (_, Phase::Lingering(_)) => self.outcome.failed(process.rank, ending, Instant::now()),
            // An elastic job saves without a rank that it loses.
            _ if self.outcome.was_interrupted()
                && self.job.min_ranks().is_none()
                && process.report().grace.is_some() =>
            {
                self.outcome.unsaved(process.rank, ending);
            }
            _ => {}
        }
    }

    fn on_failure(&mut self, process: &Process, ending: Ending) {
        let (rank, mut frozen) = (process.rank, self.workers.frozen_before(process));
        let hint = self.logs.hint(rank);
        match self.workers.remedy(&frozen) {
            Remedy::Replace { restart, receipt } => {
                let allowed = self.job.max_restarts();
                self.relays.announce(format!(
                    "rank {rank} {ending}; starting a replacement ({restart} of {allowed}){hint}"
                ));
                if let Err(error) = self.start(rank, Some(receipt)) {
                    self.relays.announce(format!("{error:#}"));
                    self.workers.stop_replacing();
                    self.on_failure(process, ending);
                }
            }
            Remedy::GoOn { remaining } => {
                let line = format!("rank {rank} {ending}; the job goes on with {remaining}{hint}");
                self.relays.announce(line);
            }
            Remedy::End { shortfall } => {
                // A rank that others wait for in vain need not have joined them, as at the start.
                if matches!(ending, Ending::Code(_)) && !self.is_suspended {
                    frozen.here.extend(self.workers.stopped());
                }
                self.outcome.blame(frozen);
                self.outcome.failed(rank, ending, Instant::now());
                shortfall.into_iter().for_each(|why| self.outcome.fell_short(why));
                self.phase = Phase::Lingering(Instant::now());
            }
        }
    }

    /// Acts on what the exits so far add up to.
    fn take_stock(&mut self) {
        let is_ending = self.phase != Phase::Running || self.workers.has_finishers();
        if is_ending && !self.is_suspended {
            self.workers.dismiss_leftovers();
        }
        if self.phase == Phase::Running && self.workers.ranks().next().is_none() {
            self.phase = Phase::Lingering(Instant::now());
        }
        if let Err(error) = self.workers.publish() {
            self.relays.announce(format!("{error:#}"));
        }
    }

    fn on_signal(&mut self, signal: c_int) {
        match (signal, self.phase) {
            (SIGCHLD, _) => {}
            // With no terminal, a rank would not stop for SIGTSTP.
            (SIGTSTP, _) => {
                self.is_suspended = true;
                self.signal(SIGSTOP);
            }
            (SIGCONT, _) => {
                self.is_suspended = false;
                self.signal(SIGCONT);
            }
            // It is for those who train, and would kill a replacement that has no handler yet.
            (SIGUSR1, _) => {
                processes::signal_groups(self.workers.pids(), self.workers.waiting(), signal)
            }
            _ if !asks_to_stop(signal) => self.signal(signal),
            (_, Phase::Running | Phase::Lingering(_)) => {
                self.outcome.interrupted(signal);
                self.relays.outlast_readers();
                self.stop(signal);
            }
            _ => {}
        }
        if signal == SIGINT {
            self.on_ctrl_c();
        }
    }

    fn on_ctrl_c(&mut self) {
        match self.first_ctrl_c {
            Some(first) if first.elapsed() > ECHO => self.phase = Phase::Killing,
            Some(_) => {}
            None => {
                if self.time_to_save().is_some() {
                    let line = "stopping after this step; press Ctrl-C again to end at once";
                    self.relays.announce(line.to_owned());
                }
                self.first_ctrl_c = Some(Instant::now());
            }
        }
    }

    fn stop(&mut self, signal: c_int) {
        self.signal(signal);
        // A suspended rank cannot act on it.
        self.signal(SIGCONT);
        self.is_suspended = false;
        self.phase = Phase::Stopping(Instant::now());
    }

    fn signal(&self, signal: c_int) {
        processes::signal_groups(self.workers.pids(), [], signal);
    }

    /// Writes the last of the output and then the verdict. Another thread does it, because a reader
    /// such as a pager may take for ever, and signals must still work.
    fn report(self, events: &Events) -> Result<ExitCode> {
        let Self { job, workers, logs, outcome, relays, .. } = self;
        drop(workers);
        let summary =
            outcome.summary().filter(|_| !(job.omits_summary() && outcome.speaks_for_itself()));
        let hint = outcome.first_to_fail().map(|rank| logs.hint(rank)).unwrap_or_default();
        let on_flush = events.sender.clone();
        thread::Builder::new().spawn(move || {
            relays.finish();
            summary.inspect(|summary| crate::console::say(format_args!("{summary}{hint}")));
            on_flush.send(Event::Flushed)
        })?;
        let since = outcome.was_interrupted().then(Instant::now);
        loop {
            match since
                .map_or_else(|| events.receiver.recv().ok(), |at| next_event(events, at, LINGER))
            {
                Some(Event::Signal(signal)) if !asks_to_stop(signal) => {}
                Some(Event::Signal(signal)) if since.is_none() => {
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

fn next_event(events: &Events, since: Instant, limit: Duration) -> Option<Event> {
    events.receiver.recv_timeout(limit.checked_sub(since.elapsed())?).ok()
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
