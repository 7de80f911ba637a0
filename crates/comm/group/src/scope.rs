//! One group's share of a node: who is in it, and why an operation of it cannot finish.
//!
//! A rank that has gone is not yet a failure, since it may have finished its part first. An
//! operation fails when it is certain not to finish, and then all members are told the cause.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use burnring_control::Departure;
use burnring_core::wire::{LinkError, Links};
use burnring_core::{CommError, CommResult, ErrorKind, Rank, RankList};

use crate::node::{Failure, Health, Idler, Node, View};

/// How long an operation stalls, after a member has gone, before it asks whether it can still end.
const ROLL_CALL_AFTER: Duration = Duration::from_millis(50);
const ROLL_CALL_LIMIT: Duration = Duration::from_secs(2);
/// How long the last bytes of a rank that has gone, or the news that it has, may take to arrive.
const LAST_WORDS: Duration = Duration::from_secs(3);

pub(crate) struct Scope {
    pub(crate) node: Arc<Node>,
    pub(crate) id: u64,
    /// The job's rank for each rank of the group.
    pub(crate) members: Arc<[Rank]>,
    pub(crate) rank: Rank,
    pub(crate) health: Arc<Health>,
}

/// One operation's wait.
pub(crate) struct Watch {
    /// The collective's number, or `None` for a message.
    sequence: Option<u64>,
    timeout: Option<Duration>,
    stalled_since: Option<Instant>,
    roll_called: bool,
}

impl Watch {
    pub(crate) fn new(sequence: Option<u64>, timeout: Option<Duration>) -> Self {
        Self { sequence, timeout, stalled_since: None, roll_called: false }
    }
}

impl Scope {
    pub(crate) fn new(node: Arc<Node>, id: u64, members: Arc<[Rank]>, rank: Rank) -> Arc<Self> {
        let health = node.monitor.health(id);
        Arc::new(Self { node, id, members, rank, health })
    }

    pub(crate) fn view(&self, purpose: &str) -> View {
        let name = format!("{purpose} of group {:x}", self.id);
        View { job: self.node.job.clone(), members: self.members.clone(), rank: self.rank, name }
    }

    /// Fails if the group has, or if one of `needed` (ranks of the job) has gone.
    pub(crate) fn check_before(&self, needed: &[Rank]) -> CommResult<()> {
        if !self.node.monitor.troubled() {
            return Ok(());
        }
        self.check_failure(None)?;
        match self.node.monitor.departures_among(needed).first() {
            Some((rank, _)) => Err(self.fail(self.loss(*rank))),
            None => Ok(()),
        }
    }

    /// Calls `advance` on this thread until it has a result, or cannot get one.
    pub(crate) fn drive<T>(
        &self,
        mut watch: Watch,
        mut advance: impl FnMut(&mut Links) -> Result<Option<T>, LinkError>,
    ) -> CommResult<T> {
        let (node, mut idler, mut awaited) = (&*self.node, Idler::default(), Vec::new());
        loop {
            let mut links = node.links.lock();
            links.begin_turn();
            let result = advance(&mut links);
            let moved = links.take_moved();
            if let Some(result) = result.transpose() {
                drop(links);
                node.monitor.sleepers.wake_all();
                return result.map_err(|error| self.link_failed(error, &watch));
            }
            awaited.clear();
            if node.monitor.troubled() {
                awaited.extend(links.awaited());
            }
            idler.end_turn(node, links, moved);
            self.check_during(&mut watch, moved, &awaited)?;
        }
    }

    /// Judges an operation that is not done, and that waits for `awaited` (ranks of the job).
    pub(crate) fn check_during(
        &self,
        watch: &mut Watch,
        moved: bool,
        awaited: &[Rank],
    ) -> CommResult<()> {
        let stall = if moved {
            watch.stalled_since = None;
            Duration::ZERO
        } else {
            watch.stalled_since.get_or_insert_with(Instant::now).elapsed()
        };
        if self.node.monitor.troubled() {
            self.check_failure(watch.sequence)?;
            if let Some(rank) = self.fatal_departure(watch, stall, awaited) {
                return Err(self.fail_from(watch.sequence, self.loss(rank)));
            }
        }
        match watch.timeout {
            Some(limit) if stall >= limit => {
                Err(self.fail_from(watch.sequence, self.timed_out(watch, limit)))
            }
            _ => Ok(()),
        }
    }

    fn fatal_departure(
        &self,
        watch: &mut Watch,
        stall: Duration,
        awaited: &[Rank],
    ) -> Option<Rank> {
        let departures = self.node.monitor.departures_among(&self.members);
        let is_fatal = |(rank, how): &&(Rank, Departure)| {
            let frozen = matches!(how, Departure::Silent(_)) || self.node.job.expelled().is_some();
            frozen || stall >= LAST_WORDS && awaited.contains(rank)
        };
        if let Some((rank, _)) = departures.iter().find(is_fatal) {
            return Some(*rank);
        }
        // No rank finishes a collective before all have begun it.
        let ((first, _), sequence) = departures.first().zip(watch.sequence)?;
        let due = stall >= ROLL_CALL_AFTER && !std::mem::replace(&mut watch.roll_called, true);
        (due && !self.latecomers(sequence).is_empty()).then_some(*first)
    }

    /// The living members that have not begun collective `sequence`.
    fn latecomers(&self, sequence: u64) -> Vec<Rank> {
        let answers = self.node.job.ask(&self.members, &self.id.to_le_bytes(), ROLL_CALL_LIMIT);
        let entered = |answer: Option<Vec<u8>>| answer?.try_into().map(u64::from_le_bytes).ok();
        let counts = answers.into_iter().map(entered).enumerate();
        counts.filter_map(|(rank, count)| (count? <= sequence).then_some(rank)).collect()
    }

    fn check_failure(&self, sequence: Option<u64>) -> CommResult<()> {
        match &*self.health.failure.lock() {
            Some(failure) if sequence.is_none_or(|own| own >= failure.from) => {
                Err(failure.cause.clone())
            }
            _ => Ok(()),
        }
    }

    /// Ends the group on all ranks, unless it has ended already. Returns the cause that stands.
    pub(crate) fn fail(&self, cause: CommError) -> CommError {
        self.fail_from(None, cause)
    }

    fn fail_from(&self, sequence: Option<u64>, cause: CommError) -> CommError {
        let from = sequence.unwrap_or_else(|| self.health.entered.load(Ordering::SeqCst));
        let mut failure = Failure { group: self.id, from, cause };
        failure.cause = self.node.monitor.record(failure.clone());
        if let Ok(notice) = postcard::to_stdvec(&failure) {
            self.node.job.notify(&self.members, &notice);
        }
        failure.cause
    }

    pub(crate) fn link_failed(
        &self,
        LinkError { peer, error }: LinkError,
        watch: &Watch,
    ) -> CommError {
        let (own, other) = (self.name(self.members[self.rank]), self.name(peer));
        let about_peer =
            |kind, message: String| CommError::new(kind, message).about(self.rank_of(peer));
        let cause = match error.kind() {
            io::ErrorKind::InvalidData => about_peer(
                ErrorKind::Protocol,
                format!("{other} broke the protocol with {own}: {error}"),
            ),
            io::ErrorKind::QuotaExceeded => {
                let advice = "receive them sooner, or in the order sent";
                let message =
                    format!("too many messages of {other} wait on {own}: {error}; {advice}");
                about_peer(ErrorKind::Limit, message)
            }
            _ => {
                // If the peer left over a failure of its own, its notice comes before its goodbye.
                self.node.monitor.await_departure(peer, LAST_WORDS);
                if self.node.monitor.departures_among(&[peer]).is_empty() {
                    let message = format!("the link from {own} to {other} failed: {error}");
                    about_peer(ErrorKind::Backend, message)
                } else {
                    self.loss(peer)
                }
            }
        };
        self.fail_from(watch.sequence, cause)
    }

    /// The error for missing `rank`. If a member died before it, that is the more likely root.
    fn loss(&self, rank: Rank) -> CommError {
        if let Some(expelled) = self.node.job.expelled() {
            return expelled;
        }
        let departures = self.node.monitor.departures_among(&self.members);
        let died = departures.iter().find(|(_, how)| !matches!(how, Departure::Left));
        let (rank, how) = died.or(departures.first()).copied().unwrap_or((rank, Departure::Died));
        CommError::new(ErrorKind::RankLost, format!("{} {how}", self.name(rank)))
            .about(self.rank_of(rank))
    }

    /// The loss that explains why a blind backend failed, if there is one.
    pub(crate) fn explain(&self, error: CommError) -> CommError {
        self.check_before(&self.members).err().unwrap_or_else(|| self.fail(error))
    }

    fn timed_out(&self, watch: &Watch, limit: Duration) -> CommError {
        let late = watch.sequence.map_or_else(Vec::new, |sequence| self.latecomers(sequence));
        let reason = match (watch.sequence, late.len()) {
            (None, _) => "the other end did not make the matching call".to_owned(),
            (Some(_), 0) => {
                "every rank made the call, so a link between them has stalled".to_owned()
            }
            (Some(_), _) => format!("{} did not make the call, though alive", RankList(&late)),
        };
        let own = self.name(self.members[self.rank]);
        let message = format!(
            "{own} waited {limit:?}, and {reason}; if that is normal, raise BURNRING_TIMEOUT"
        );
        CommError::new(ErrorKind::Timeout, message).about(late)
    }

    fn rank_of(&self, job_rank: Rank) -> Option<Rank> {
        self.members.iter().position(|member| *member == job_rank)
    }

    fn name(&self, job_rank: Rank) -> String {
        match self.rank_of(job_rank) {
            Some(rank) if rank != job_rank => format!("rank {rank} (rank {job_rank} of the job)"),
            _ => format!("rank {job_rank}"),
        }
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.node.monitor.forget(self.id);
    }
}
