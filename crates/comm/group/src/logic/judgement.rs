//! When an operation has failed, and why.
//!
//! A rank that has gone is not yet a failure, since it may have finished its part first. An
//! operation fails when it is certain not to finish, and then all members are told the cause.

use std::io;
use std::time::{Duration, Instant};

use burnring_control::Departure;
use burnring_core::wire::{Altered, LinkError};
use burnring_core::{CommError, ErrorKind, Rank, RankList};
use serde::{Deserialize, Serialize};

use super::Roster;

/// How long an operation stalls, after a member has gone, before it asks whether it can still end.
const ROLL_CALL_AFTER: Duration = Duration::from_millis(50);
/// How long the last bytes of a rank that has gone, or the news that it has, may take to arrive.
pub(crate) const LAST_WORDS: Duration = Duration::from_secs(3);
/// How often, in one heartbeat timeout, a stalled operation looks for bytes that do not arrive.
const AUDITS_PER_TIMEOUT: u32 = 4;

/// What one member of a group can find out. Ranks are numbered as in the job.
pub trait Witness {
    /// Who is in the group.
    fn roster(&self) -> Roster<'_>;

    /// The time.
    fn now(&self) -> Instant;

    /// How long a link may carry nothing before it counts as cut.
    fn heartbeat_timeout(&self) -> Duration;

    /// The end of the group, if this rank knows of it.
    fn failure(&self) -> Option<Failure>;

    /// The members that have gone, in the order seen.
    fn departures(&self) -> Vec<(Rank, Departure)>;

    /// Asks each other member how many of the group's collectives it has begun.
    fn roll_call(&self) -> Vec<Option<u64>>;

    /// Those of `peers` that say they sent bytes which have not arrived, each with how many have.
    fn undelivered(&self, peers: &[Rank]) -> Vec<(Rank, u64)>;
}

/// The end of a group, which a rank that meets it tells all others.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The first collective that cannot finish. A slower rank may still finish earlier ones.
    pub from: u64,
    /// What every member reports.
    pub cause: CommError,
}

impl Failure {
    /// Adds this to what is `known`. The first cause stands, and is returned.
    pub fn merge_into(self, known: &mut Option<Self>) -> CommError {
        let from = self.from;
        let known = known.get_or_insert(self);
        known.from = known.from.min(from);
        known.cause.clone()
    }
}

/// Why an operation cannot finish. Each rank that meets one tells all members, even if it was told
/// itself: one of them may be cut off from the first to fail, or see this rank leave before that.
#[derive(Debug)]
pub struct Verdict {
    /// What ends the group, unless something has already.
    pub cause: CommError,
    /// The rank of the job whose link must never be used again.
    pub cut: Option<Rank>,
}

impl From<CommError> for Verdict {
    fn from(cause: CommError) -> Self {
        Self { cause, cut: None }
    }
}

/// One operation's wait.
pub struct Watch {
    sequence: Option<u64>,
    timeout: Option<Duration>,
    stalled_since: Option<Instant>,
    /// How far into the stall a rank that it waits for was first known to have gone.
    orphaned: Option<Duration>,
    roll_called: bool,
    /// How far into the stall the last audit was.
    audited: Duration,
    /// What all audits of this stall found.
    undelivered: Vec<(Rank, u64)>,
}

impl Watch {
    /// `sequence` is the collective's number, or `None` for a message.
    pub fn new(sequence: Option<u64>, timeout: Option<Duration>) -> Self {
        let (audited, undelivered) = (Duration::ZERO, Vec::new());
        Self {
            sequence,
            timeout,
            stalled_since: None,
            orphaned: None,
            roll_called: false,
            audited,
            undelivered,
        }
    }

    pub(crate) fn sequence(&self) -> Option<u64> {
        self.sequence
    }

    /// Judges an operation that is not done, and that waits for `awaited`.
    pub fn judge(
        &mut self,
        witness: &impl Witness,
        moved: bool,
        awaited: &[Rank],
    ) -> Option<Verdict> {
        let stall = if moved {
            (self.stalled_since, self.orphaned, self.audited) = (None, None, Duration::ZERO);
            self.undelivered.clear();
            Duration::ZERO
        } else {
            let now = witness.now();
            now - *self.stalled_since.get_or_insert(now)
        };
        let applies = |failure: &Failure| self.sequence.is_none_or(|own| own >= failure.from);
        if let Some(failure) = witness.failure().filter(applies) {
            return Some(Verdict::from(failure.cause));
        }
        let departures = witness.departures();
        if !departures.is_empty() && self.is_doomed(witness, &departures, stall, awaited) {
            return witness.roster().loss(&departures).map(Verdict::from);
        }
        if let Some(peer) = self.audit(witness, stall, awaited) {
            let silence = witness.heartbeat_timeout();
            return Some(cut(
                witness,
                peer,
                &format!("what was sent did not arrive in {silence:?}"),
            ));
        }
        let limit = self.timeout.filter(|limit| stall >= *limit)?;
        Some(Verdict::from(self.timed_out(witness, limit, awaited)))
    }

    fn is_doomed(
        &mut self,
        witness: &impl Witness,
        departures: &[(Rank, Departure)],
        stall: Duration,
        awaited: &[Rank],
    ) -> bool {
        let may_have_finished = |how: Departure| how.is_exit() || how == Departure::Disconnected;
        if !departures.iter().all(|(_, how)| may_have_finished(*how)) {
            return true;
        }
        // Its goodbye can overtake its last bytes, however long the stall has lasted.
        if departures.iter().any(|(rank, _)| awaited.contains(rank))
            && stall - *self.orphaned.get_or_insert(stall) >= LAST_WORDS
        {
            return true;
        }
        // No rank finishes a collective before all have begun it.
        let due = stall >= ROLL_CALL_AFTER && !std::mem::replace(&mut self.roll_called, true);
        due && !self.latecomers(witness).is_empty()
    }

    /// Finds a data link that is cut while heartbeats still pass. It counts audits and not time, so
    /// a rank that was itself stopped blames no link for that.
    fn audit(&mut self, witness: &impl Witness, stall: Duration, awaited: &[Rank]) -> Option<Rank> {
        if stall.is_zero()
            || stall - self.audited < witness.heartbeat_timeout() / AUDITS_PER_TIMEOUT
        {
            return None;
        }
        self.audited = stall;
        let found = witness.undelivered(awaited);
        self.undelivered.extend(&found);
        let times =
            |finding| self.undelivered.iter().filter(|earlier| **earlier == finding).count();
        let stuck = found.into_iter().find(|finding| times(*finding) > AUDITS_PER_TIMEOUT as usize);
        stuck.map(|(peer, _)| peer)
    }

    /// The living members that have not begun this collective.
    fn latecomers(&self, witness: &impl Witness) -> Vec<Rank> {
        let Some(sequence) = self.sequence else { return Vec::new() };
        let counts = witness.roll_call().into_iter().enumerate();
        counts.filter_map(|(rank, count)| (count? <= sequence).then_some(rank)).collect()
    }

    fn timed_out(&self, witness: &impl Witness, limit: Duration, awaited: &[Rank]) -> CommError {
        let late = match self.sequence {
            Some(_) => self.latecomers(witness),
            None => awaited.iter().filter_map(|peer| witness.roster().rank_of(*peer)).collect(),
        };
        let reason = match (self.sequence, late.len()) {
            (None, _) => format!("{} did not make the matching call", RankList(&late)),
            (Some(_), 0) => {
                "every rank made the call, so a link between them has stalled".to_owned()
            }
            (Some(_), _) => format!("{} did not make the call, though alive", RankList(&late)),
        };
        let own = witness.roster().own_name();
        let message = format!(
            "{own} waited {limit:?}, and {reason}; if that is normal, raise BURNRING_TIMEOUT"
        );
        CommError::new(ErrorKind::Timeout, message).about(late)
    }
}

/// Judges an operation that is about to start, and cannot do without the ranks `needed`.
pub fn before_start(witness: &impl Witness, needed: &[Rank]) -> Option<Verdict> {
    if let Some(failure) = witness.failure() {
        return Some(Verdict::from(failure.cause));
    }
    let departures = witness.departures();
    departures.iter().find(|(rank, _)| needed.contains(rank))?;
    witness.roster().loss(&departures).map(Verdict::from)
}

/// Judges a link's error. `await_news` waits up to the given time for the peer's departure.
pub fn link_failure(
    witness: &impl Witness,
    LinkError { peer, error }: &LinkError,
    await_news: impl FnOnce(Duration),
) -> Verdict {
    let roster = witness.roster();
    let (own, other) = (roster.own_name(), roster.name(*peer));
    let about_peer =
        |kind, message| Verdict::from(CommError::new(kind, message).about(roster.rank_of(*peer)));
    match error.kind() {
        _ if Altered::is(error) => cut(witness, *peer, &format!("their link carried {error}")),
        io::ErrorKind::InvalidData => about_peer(
            ErrorKind::Protocol,
            format!("{other} broke the protocol with {own}: {error}"),
        ),
        io::ErrorKind::QuotaExceeded => {
            let advice = "receive them sooner, or in the order sent";
            let message = format!("too many messages of {other} wait on {own}: {error}; {advice}");
            about_peer(ErrorKind::Limit, message)
        }
        _ => {
            // If the peer left over a failure of its own, its notice comes before its goodbye.
            await_news(LAST_WORDS);
            let departures = witness.departures();
            let gone = departures.iter().any(|(rank, _)| rank == peer);
            match roster.loss(&departures).filter(|_| gone) {
                Some(loss) => Verdict::from(loss),
                None => cut(witness, *peer, &error.to_string()),
            }
        }
    }
}

/// Why a group ends when a member shrinks it. The others may be waiting for that member.
pub fn on_shrink(witness: &impl Witness) -> CommError {
    let roster = witness.roster();
    roster.loss(&witness.departures()).unwrap_or_else(|| {
        let message = format!("{} began to shrink the group; call shrink too", roster.own_name());
        CommError::new(ErrorKind::Aborted, message).about([roster.rank])
    })
}

fn cut(witness: &impl Witness, peer: Rank, evidence: &str) -> Verdict {
    let roster = witness.roster();
    let what = Departure::Severed.describe(roster.name(peer), roster.own_name());
    let error = CommError::new(ErrorKind::RankLost, format!("{what}: {evidence}"));
    Verdict { cause: error.about(roster.rank_of(peer)), cut: Some(peer) }
}
