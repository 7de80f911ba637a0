//! How a job ended, as one line and an exit code.
//!
//! Failures are ordered as the launcher sees ranks exit, but a frozen rank comes before all, and
//! the exit code is then that of the first rank to exit. A rank is frozen if the others gave up on
//! it at the heartbeat timeout, or if a signal has stopped it. Each launcher reports the exits of
//! its own host, and the frozen ranks of any host.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fmt;
use std::time::{Duration, Instant};

use burnring_core::RankList;
use rustix::process::WaitStatus;

/// A killed rank's sockets close before its parent is told, so its peers can be seen to exit first.
/// A death by signal this soon after the first failure is taken to be the cause.
const OVERTAKEN_WITHIN: Duration = Duration::from_millis(250);

/// The exit code of a rank that stopped by agreement, and can be resumed: `EX_TEMPFAIL`.
pub(super) const PREEMPTED: u8 = 75;

#[derive(Default)]
pub(super) struct Outcome {
    /// Ranks that failed by themselves, with the cause first.
    failures: Vec<(usize, Ending, Instant)>,
    /// The cause of the first failure, if it has one.
    frozen: Frozen,
    /// Ranks that were to save after the launcher's signal, and ended otherwise.
    unsaved: Vec<(Ending, usize)>,
    /// The signal that asked the launcher to stop.
    interruption: Option<c_int>,
    /// Ranks that did not exit when asked to.
    killed: Vec<usize>,
    was_preempted: bool,
    /// Why an elastic job could not go on without the rank that failed first.
    shortfall: Option<String>,
}

/// Ranks that stopped answering without an exit.
#[derive(Default)]
pub(super) struct Frozen {
    pub(super) here: BTreeSet<usize>,
    /// These have the job's own numbers, and may only be cut off.
    pub(super) elsewhere: BTreeSet<usize>,
    /// The ranks of this host that the job went on without, and that so are the cause of nothing.
    pub(super) dropped: BTreeSet<usize>,
}

impl Frozen {
    fn describe(&self) -> Option<String> {
        let ranks = Vec::from_iter(&(&self.here - &self.dropped) | &self.elsewhere);
        let subject = if ranks.len() == 1 { "it was" } else { "they were" };
        let state = if self.elsewhere.is_empty() { "frozen" } else { "frozen or cut off" };
        (!ranks.is_empty()).then(|| format!("{} failed first: {subject} {state}", RankList(&ranks)))
    }
}

impl Outcome {
    pub(super) fn blame(&mut self, frozen: Frozen) {
        self.frozen = frozen;
    }

    pub(super) fn frozen(&self) -> &Frozen {
        &self.frozen
    }

    pub(super) fn unsaved(&mut self, rank: usize, ending: Ending) {
        self.unsaved.push((ending, rank));
    }

    pub(super) fn failed(&mut self, rank: usize, ending: Ending, now: Instant) {
        let was_overtaken = matches!(
            (self.failures.first(), ending),
            (Some((_, Ending::Code(_), first)), Ending::Signal(_)) if now - *first < OVERTAKEN_WITHIN
        );
        let place = if was_overtaken { 0 } else { self.failures.len() };
        self.failures.insert(place, (rank, ending, now));
    }

    pub(super) fn interrupted(&mut self, signal: c_int) {
        self.interruption.get_or_insert(signal);
    }

    pub(super) fn preempted(&mut self) {
        self.was_preempted = true;
    }

    pub(super) fn fell_short(&mut self, why: String) {
        self.shortfall = Some(why);
    }

    pub(super) fn killed(&mut self, ranks: impl Iterator<Item = usize>) {
        self.killed.extend(ranks);
        self.killed.sort_unstable();
    }

    pub(super) fn was_interrupted(&self) -> bool {
        self.interruption.is_some()
    }

    pub(super) fn code(&self) -> u8 {
        let failure = self.failures.first().map(|&(_, ending, _)| ending);
        let preemption = self.stopped_in_order().then_some(Ending::Code(PREEMPTED));
        failure.or(preemption).or(self.interruption.map(Ending::Signal)).map_or(0, Ending::code)
    }

    /// The first rank of this host that the summary names.
    pub(super) fn first_to_fail(&self) -> Option<usize> {
        let frozen = self.frozen.here.difference(&self.frozen.dropped);
        let failed = self.failures.iter().map(|(rank, ..)| rank);
        let unsaved = self.unsaved.iter().min().map(|(_, rank)| rank);
        frozen.chain(failed).chain(unsaved).chain(&self.killed).next().copied()
    }

    /// Whether the ranks that failed all had the chance to say why.
    pub(super) fn speaks_for_itself(&self) -> bool {
        let spoke = |&(_, ending, _): &(_, Ending, _)| matches!(ending, Ending::Code(_));
        !self.failures.is_empty()
            && self.failures.iter().all(spoke)
            && self.killed.is_empty()
            && self.frozen.describe().is_none()
    }

    fn stopped_in_order(&self) -> bool {
        self.was_preempted
            && self.failures.is_empty()
            && self.unsaved.is_empty()
            && self.killed.is_empty()
    }

    /// What to tell the user, unless all went well.
    pub(super) fn summary(&self) -> Option<String> {
        if self.stopped_in_order() {
            return Some(format!("pre-empted: the ranks stopped with exit code {PREEMPTED}"));
        }
        let mut parts = Vec::from_iter(self.frozen.describe());
        let mut later =
            Vec::from_iter(self.failures.iter().map(|&(rank, ending, _)| (ending, rank)));
        match (later.is_empty(), &self.shortfall) {
            (true, _) => parts.push(format!("stopped by {}", signal_name(self.interruption?))),
            (false, Some(why)) => {
                let (ending, rank) = later.remove(0);
                let then = if parts.is_empty() { "" } else { "then " };
                parts.push(format!("{then}rank {rank} {ending}, and {why}"));
            }
            (false, None) if parts.is_empty() => {
                let (ending, rank) = later.remove(0);
                parts.push(format!("rank {rank} failed first: it {ending}"));
            }
            (false, None) => {}
        }
        later.extend(&self.unsaved);
        later.sort_unstable();
        for alike in later.chunk_by(|a, b| a.0 == b.0) {
            let ranks: Vec<usize> = alike.iter().map(|&(_, rank)| rank).collect();
            parts.push(format!("then {} {}", RankList(&ranks), alike[0].0));
        }
        if !self.killed.is_empty() {
            parts.push(format!("{} had to be killed", RankList(&self.killed)));
        }
        Some(parts.join("; "))
    }
}

/// How one process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ending {
    Signal(c_int),
    Code(u8),
}

impl Ending {
    pub(super) fn is_failure(self) -> bool {
        !matches!(self, Self::Code(0 | PREEMPTED))
    }

    /// The exit code that a shell would give.
    pub(super) fn code(self) -> u8 {
        match self {
            Self::Signal(signal) => 128 + signal as u8,
            Self::Code(code) => code,
        }
    }
}

impl From<WaitStatus> for Ending {
    fn from(status: WaitStatus) -> Self {
        let code = Self::Code(status.exit_status().unwrap_or(1) as u8);
        status.terminating_signal().map_or(code, Self::Signal)
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Signal(libc::SIGKILL) => f.write_str("died of SIGKILL (out of memory?)"),
            Self::Signal(signal) => write!(f, "died of {}", signal_name(signal)),
            Self::Code(code) => write!(f, "exited with code {code}"),
        }
    }
}

fn signal_name(signal: c_int) -> String {
    let name = signal_hook::low_level::signal_name(signal);
    name.map_or_else(|| format!("signal {signal}"), str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_is_the_cause_only_if_it_comes_right_after_the_first_exit() {
        let summary = |delay| {
            let (mut outcome, start) = (Outcome::default(), Instant::now());
            outcome.failed(1, Ending::Code(1), start);
            outcome.failed(0, Ending::Code(1), start);
            outcome.failed(2, Ending::Signal(libc::SIGSEGV), start + delay);
            (outcome.code(), outcome.summary().unwrap())
        };
        let crash = "rank 2 failed first: it died of SIGSEGV; then ranks 0-1 exited with code 1";
        assert_eq!(summary(Duration::from_millis(5)), (139, crash.to_owned()));
        assert!(summary(Duration::from_secs(1)).1.starts_with("rank 1 failed first"));
    }
}
