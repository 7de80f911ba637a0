//! The running processes of this host's ranks, and what is to be done when one fails.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use super::Job;
use super::pid_file::PidFile;

pub(super) struct Crew<'a> {
    job: &'a Job,
    running: HashMap<Pid, Process>,
    /// How many ranks have ended well. From the first on, the job is ending.
    finished: usize,
    restarts: usize,
    /// Where replacements say that they were admitted. There is none if none may be started.
    receipts: Option<TempDir>,
    may_replace: bool,
    pid_file: Option<PidFile<'a>>,
}

struct Process {
    /// The rank that it was started as, or in place of. The job may have renumbered it since.
    rank: usize,
    /// The file that a replacement creates when it is admitted.
    receipt: Option<PathBuf>,
    is_stopped: bool,
}

pub(super) enum Remedy {
    Replace { restart: usize, receipt: PathBuf },
    GoOn { remaining: usize },
    End { shortfall: Option<String> },
}

impl<'a> Crew<'a> {
    pub(super) fn new(job: &'a Job) -> Result<Self> {
        let receipts = (job.max_restarts() > 0).then(|| TempDir::with_prefix("burnring-"));
        let receipts = receipts.transpose().context("cannot make a folder in TMPDIR")?;
        let (running, pid_file) = (HashMap::new(), job.pid_file().map(PidFile::new).transpose()?);
        Ok(Self { job, running, finished: 0, restarts: 0, receipts, may_replace: true, pid_file })
    }

    /// Where ranks leave the job's hosts, so that a replacement can do without node 0.
    pub(super) fn hosts_file(&self) -> Option<PathBuf> {
        self.receipts.as_ref().map(|folder| folder.path().join("hosts"))
    }

    pub(super) fn add(&mut self, pid: Pid, rank: usize, receipt: Option<PathBuf>) {
        self.running.insert(pid, Process { rank, receipt, is_stopped: false });
    }

    /// Returns the rank of a process that has exited, if its exit matters.
    pub(super) fn remove(&mut self, pid: Pid) -> Option<usize> {
        let process = self.running.remove(&pid)?;
        (!(self.has_finishers() && process.is_waiting())).then_some(process.rank)
    }

    pub(super) fn set_stopped(&mut self, pid: Pid, is_stopped: bool) {
        self.running.entry(pid).and_modify(|process| process.is_stopped = is_stopped);
    }

    pub(super) fn count_finished(&mut self) {
        self.finished += 1;
    }

    pub(super) fn has_finishers(&self) -> bool {
        self.finished > 0
    }

    pub(super) fn stop_replacing(&mut self) {
        self.may_replace = false;
    }

    pub(super) fn pids(&self) -> impl Iterator<Item = Pid> {
        self.running.keys().copied()
    }

    pub(super) fn ranks(&self) -> impl Iterator<Item = usize> {
        self.running.values().map(|process| process.rank)
    }

    /// The replacements that the job has not admitted yet.
    pub(super) fn waiting(&self) -> impl Iterator<Item = Pid> {
        self.running.iter().filter(|(_, process)| process.is_waiting()).map(|(pid, _)| *pid)
    }

    /// The policy for a rank that has failed. Ranks of other hosts cannot be seen, and count as alive.
    pub(super) fn remedy(&mut self) -> Remedy {
        let end = |why: String| Remedy::End { shortfall: Some(why) };
        let Some(least) = self.job.min_ranks() else { return Remedy::End { shortfall: None } };
        let elsewhere = self.job.world_size() - self.job.ranks().len();
        let waiting = self.waiting().count();
        let members = elsewhere + self.finished + self.running.len() - waiting;
        if members == 0 {
            return end("no rank is left to go on or to be joined".to_owned());
        }
        let may_replace =
            self.may_replace && !self.has_finishers() && self.restarts < self.job.max_restarts();
        if let Some(receipts) = self.receipts.as_ref().filter(|_| may_replace) {
            self.restarts += 1;
            let receipt = receipts.path().join(self.restarts.to_string());
            return Remedy::Replace { restart: self.restarts, receipt };
        }
        let remaining = if self.has_finishers() { members } else { members + waiting };
        if remaining < least {
            end(format!("that leaves {remaining} of the {least} that --min-ranks asks for"))
        } else if remaining == elsewhere {
            end("no rank is left on this host".to_owned())
        } else {
            Remedy::GoOn { remaining }
        }
    }

    /// Kills and forgets what an elastic job has left behind, once nothing else of it runs here.
    pub(super) fn dismiss_leftovers(&mut self) {
        let is_leftover = |process: &Process| process.is_stopped || process.is_waiting();
        if self.job.min_ranks().is_some() && self.running.values().all(is_leftover) {
            for (pid, _) in self.running.drain() {
                let _ = rustix::process::kill_process_group(pid, Signal::KILL);
            }
        }
    }

    /// Brings the pid file up to date.
    pub(super) fn publish(&mut self) -> Result<()> {
        let all = self.running.iter().map(|(pid, process)| (process.rank, *pid));
        self.pid_file.as_mut().map_or(Ok(()), |file| file.update(all))
    }
}

impl Process {
    fn is_waiting(&self) -> bool {
        self.receipt.as_ref().is_some_and(|receipt| !receipt.exists())
    }
}
