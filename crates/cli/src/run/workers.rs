//! The running processes of this host's ranks, and what is to be done when one fails.
//!
//! A replacement gets `BURNRING_JOIN=1`, and the `LOCAL_RANK`, cores and output prefix of the rank
//! that it replaces. While it waits, it counts towards `--min-ranks` and is not sent SIGUSR1. Once
//! a rank exits with 0 or 75, none is replaced. If a host's last rank dies as the job ends, its
//! replacements find no job, and that launcher reports a failure.

use std::collections::{BTreeSet, HashMap};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use burnring_control::Notes;
use rustix::process::{Pid, Signal, test_kill_process_group};
use tempfile::TempDir;

use super::Job;
use super::outcome::Frozen;
use super::pid_file::PidFile;
use super::report::{Report, Silence};

pub(super) struct Workers<'a> {
    job: &'a Job,
    /// For what the processes tell the launcher and their replacements.
    folder: &'a Path,
    running: HashMap<Pid, Process>,
    /// Those that failed and left others in their group, as a wrapper script does that a signal ends.
    outlived: HashMap<Pid, Process>,
    /// How many ranks have ended well. From the first on, the job is ending.
    finished: usize,
    /// The silent ranks that those have finished without.
    left_behind: BTreeSet<Silence>,
    restarts: usize,
    may_replace: bool,
    pid_file: Option<PidFile<'a>>,
}

#[derive(Clone)]
pub(super) struct Process {
    /// The rank that it was started as, or in place of. The job may have renumbered it since.
    pub(super) rank: usize,
    /// The file that a replacement creates when it is admitted.
    pub(super) receipt: Option<PathBuf>,
    pub(super) notes: Notes,
    is_stopped: bool,
}

pub(super) enum Remedy {
    Replace { restart: usize, receipt: PathBuf },
    GoOn { remaining: usize },
    End { shortfall: Option<String> },
}

/// Makes the workers' folder. A container with a read-only root may have nowhere but shared memory.
pub(super) fn make_folder() -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("burnring-").permissions(Permissions::from_mode(0o700));
    let folder = builder.tempdir().or_else(|error| builder.tempdir_in("/dev/shm").or(Err(error)));
    folder.context("cannot make a temporary folder, so set TMPDIR")
}

impl<'a> Workers<'a> {
    pub(super) fn new(job: &'a Job, folder: &'a Path) -> Result<Self> {
        Ok(Self {
            job,
            folder,
            running: HashMap::new(),
            outlived: HashMap::new(),
            finished: 0,
            left_behind: BTreeSet::new(),
            restarts: 0,
            may_replace: true,
            pid_file: job.pid_file().map(PidFile::new).transpose()?,
        })
    }

    /// Where ranks leave the job's hosts, so that a replacement can do without node 0.
    pub(super) fn hosts_file(&self) -> Option<PathBuf> {
        (self.job.max_restarts() > 0).then(|| self.folder.join("hosts"))
    }

    /// Describes the next process to start.
    pub(super) fn process(&self, rank: usize, receipt: Option<PathBuf>) -> Process {
        let notes = Notes(self.folder.join(format!("notes-{rank}-{}", self.restarts)));
        Process { rank, receipt, notes, is_stopped: false }
    }

    pub(super) fn add(&mut self, pid: Pid, process: Process) {
        self.running.insert(pid, process);
    }

    /// Returns a process that has exited, if its exit matters.
    pub(super) fn remove(&mut self, pid: Pid, has_failed: bool) -> Option<Process> {
        let process = self.running.remove(&pid)?;
        if has_failed && test_kill_process_group(pid).is_ok() {
            self.outlived.insert(pid, process.clone());
        }
        (!(self.has_finishers() && process.is_waiting())).then_some(process)
    }

    pub(super) fn set_stopped(&mut self, pid: Pid, is_stopped: bool) {
        self.running.entry(pid).and_modify(|process| process.is_stopped = is_stopped);
    }

    pub(super) fn count_finished(&mut self, process: &Process) {
        self.finished += 1;
        let report = process.report();
        self.left_behind.extend(report.silences(&report.dropped));
    }

    pub(super) fn has_finishers(&self) -> bool {
        self.finished > 0
    }

    /// Whether a rank has finished, or one is left that may.
    pub(super) fn may_finish(&self) -> bool {
        self.has_finishers() || self.running.values().any(|process| !process.is_waiting())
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

    /// The longest time that a rank which still runs has asked for, to save after a signal.
    pub(super) fn time_to_save(&self, frozen: &Frozen) -> Option<Duration> {
        let outlived =
            self.outlived.iter().filter(|(pid, _)| test_kill_process_group(**pid).is_ok());
        let all = self.running.iter().chain(outlived).map(|(_, process)| process);
        let awake = all.filter(|process| !frozen.here.contains(&process.rank));
        awake.filter_map(|process| process.report().grace).max()
    }

    /// The ranks that had fallen silent when `failed` exited, and so are the likely cause.
    pub(super) fn frozen_before(&self, failed: &Process) -> Frozen {
        let all = self.running.values().chain([failed]);
        let all = Vec::from_iter(all.map(|process| (process.rank, process.report())));
        let dropped = BTreeSet::from_iter(all.iter().flat_map(|(_, it)| &it.dropped).copied());
        let own = failed.report();
        // A job has got over the ranks that it has dropped, if enough were left.
        let has_recovered = !own.is_any_of(&dropped)
            && own.shrunk_to.is_none_or(|size| size >= self.job.min_ranks().unwrap_or(1));
        let mut frozen = Frozen::default();
        let bygone = all.iter().filter(|(_, report)| has_recovered && report.is_any_of(&dropped));
        frozen.dropped.extend(bygone.map(|(rank, _)| rank));

        // One that has grown has got over all its earlier losses.
        let job = own.memberships.last().map(|&(job, _)| job);
        let silences = all.iter().flat_map(|(_, report)| report.silences(&dropped));
        for silence in silences.filter(|silence| Some(silence.member.0) == job) {
            if let Some(&(rank, _)) = all.iter().find(|(_, it)| it.was_frozen_in(silence)) {
                frozen.here.insert(rank);
            } else if !(has_recovered && dropped.contains(&silence.member)) {
                frozen.elsewhere.insert(silence.member.1);
            }
        }
        frozen
    }

    /// The ranks that a signal has stopped.
    pub(super) fn stopped(&self) -> impl Iterator<Item = usize> {
        self.running.values().filter(|process| process.is_stopped).map(|process| process.rank)
    }

    /// The policy for a rank that has failed. Ranks of other hosts cannot be seen, and count as alive.
    pub(super) fn remedy(&mut self, frozen: &Frozen) -> Remedy {
        let end = |why: String| Remedy::End { shortfall: Some(why) };
        let Some(least) = self.job.min_ranks() else { return Remedy::End { shortfall: None } };
        let elsewhere = self.job.world_size() - self.job.ranks().len();
        let waiting = self.waiting().count();
        let members = elsewhere + self.finished + self.members_left(frozen);
        if members == 0 {
            return end("no rank is left to go on or to be joined".to_owned());
        }
        let may_replace =
            self.may_replace && !self.has_finishers() && self.restarts < self.job.max_restarts();
        if may_replace {
            self.restarts += 1;
            let receipt = self.folder.join(format!("receipt-{}", self.restarts));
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

    /// A rank that was silent may have woken in time to stay, but not if it is stopped, nor if only
    /// its like are left.
    fn members_left(&self, frozen: &Frozen) -> usize {
        let members = || self.running.values().filter(|process| !process.is_waiting());
        let was_silent = |process: &Process| frozen.here.contains(&process.rank);
        if members().all(was_silent) {
            return 0;
        }
        members().filter(|process| !(process.is_stopped && was_silent(process))).count()
    }

    /// Kills and forgets what an elastic job has left behind, once nothing else of it runs here.
    pub(super) fn dismiss_leftovers(&mut self) {
        let is_leftover = |process: &Process| {
            let report = process.report();
            process.is_stopped
                || process.is_waiting()
                || self.left_behind.iter().any(|silence| report.was_frozen_in(*silence))
        };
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
    pub(super) fn report(&self) -> Report {
        Report::read(&self.notes)
    }

    fn is_waiting(&self) -> bool {
        self.receipt.as_ref().is_some_and(|receipt| !receipt.exists())
    }
}
