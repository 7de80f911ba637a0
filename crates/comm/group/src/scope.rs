//! One group's share of a node: who is in it, and how its operations wait and fail.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use burnring_control::{Departure, StoreHold};
use burnring_core::wire::LinkError;
use burnring_core::{CommError, CommResult, Rank};

use crate::hash::hash;
pub(crate) use crate::logic::Watch;
use crate::logic::{self, Failure, Roster, Verdict, Witness};
use crate::node::{Health, Node, Notice, Question, View};

const ROLL_CALL_LIMIT: Duration = Duration::from_secs(2);
/// An audit that goes unanswered is made again, and other news should not wait behind it.
const AUDIT_LIMIT: Duration = Duration::from_millis(200);
const NEWS_LIMIT: Duration = Duration::from_secs(1);

pub(crate) struct Scope {
    pub(crate) node: Arc<Node>,
    pub(crate) id: u64,
    /// The job's rank for each rank of the group.
    pub(crate) members: Arc<[Rank]>,
    pub(crate) rank: Rank,
    pub(crate) health: Arc<Health>,
    /// Shared with the stores that are handed out, which may outlive the group.
    hold: Arc<StoreHold>,
    /// The group that this one works for. The two fail together, and name ranks as that one does.
    parent: Option<Arc<Scope>>,
    /// A group whose end is also this one's, and that of all that are made from this one.
    root: Option<Arc<Scope>>,
}

impl Scope {
    pub(crate) fn new(node: Arc<Node>, id: u64, members: Arc<[Rank]>, rank: Rank) -> Arc<Self> {
        Self::related(node, id, members, rank, (None, None))
    }

    /// That of a group which is made from this one.
    pub(crate) fn child(&self, id: u64, members: Arc<[Rank]>, rank: Rank) -> Arc<Self> {
        Self::related(self.node.clone(), id, members, rank, (None, self.root.clone()))
    }

    /// Like [`child`](Self::child), for a group that ends when this one does.
    pub(crate) fn dependent(
        self: &Arc<Self>,
        id: u64,
        members: Arc<[Rank]>,
        rank: Rank,
    ) -> Arc<Self> {
        Self::related(self.node.clone(), id, members, rank, (None, Some(self.clone())))
    }

    /// That of two `ranks`, of which this is one, for the messages from the first to the second.
    pub(crate) fn pair(self: &Arc<Self>, ranks: [Rank; 2]) -> Arc<Self> {
        let (node, id) = (self.node.clone(), hash(&(self.id, "pair", ranks)));
        let (members, rank) =
            (ranks.map(|rank| self.members[rank]), (self.rank == ranks[1]).into());
        Self::related(node, id, members.into(), rank, (Some(self.clone()), None))
    }

    fn related(
        node: Arc<Node>,
        id: u64,
        members: Arc<[Rank]>,
        rank: Rank,
        (parent, root): (Option<Arc<Self>>, Option<Arc<Self>>),
    ) -> Arc<Self> {
        let health = node.monitor.health(id);
        let hold = Arc::new(node.job.hold_store(format!("group {id:x}")));
        Arc::new(Self { node, id, members, rank, health, hold, parent, root })
    }

    /// This rank's number, as errors give it.
    pub(crate) fn named_rank(&self) -> Rank {
        self.roster().rank
    }

    /// The number of the group's next native round.
    pub(crate) fn next_round(&self) -> u64 {
        self.health.entered.load(Ordering::Relaxed)
    }

    /// Why the group has ended, if this rank knows that it has.
    pub(crate) fn cause(&self) -> Option<CommError> {
        self.failure().map(|failure| failure.cause)
    }

    /// The loss of a member that has not left in good order.
    pub(crate) fn loss(&self) -> Option<CommError> {
        let mut lost = self.departures();
        lost.retain(|(_, how)| *how != Departure::Left);
        self.roster().loss(&lost)
    }

    pub(crate) fn view(&self, purpose: &str) -> View {
        let (name, hold) = (format!("{}/{purpose}", self.hold.section()), Some(self.hold.clone()));
        let (job, local_rank) = (self.node.job.clone(), self.node.local_rank);
        View {
            job,
            members: self.members.clone(),
            rank: self.rank,
            name,
            local_rank,
            hold,
            group: None,
        }
    }

    /// What marks the messages of the group as a [`Communicator`](crate::Communicator).
    pub(crate) fn ring_id(&self) -> u64 {
        hash(&(self.id, "ring"))
    }

    /// Fails if the group has, or if one of `needed` (ranks of the job) has gone.
    #[inline]
    pub(crate) fn check_before(&self, needed: &[Rank]) -> CommResult<()> {
        if !self.node.monitor.troubled() {
            return Ok(());
        }
        logic::before_start(self, needed).map_or(Ok(()), |verdict| Err(self.enforce(None, verdict)))
    }

    /// The wait of one send or receive.
    pub(crate) fn message_watch(&self) -> Watch {
        Watch::new(None, Some(self.node.settings.timeout))
    }

    /// Judges an operation that is not done, and that waits for `awaited` (ranks of the job).
    pub(crate) fn check_during(
        &self,
        watch: &mut Watch,
        moved: bool,
        awaited: &[Rank],
    ) -> CommResult<()> {
        let verdict = watch.judge(self, moved, awaited);
        verdict.map_or(Ok(()), |verdict| Err(self.enforce(watch.sequence(), verdict)))
    }

    pub(crate) fn link_failed(&self, error: LinkError, watch: &Watch) -> CommError {
        let await_news = |limit| self.node.monitor.await_departure(error.peer, limit);
        self.enforce(watch.sequence(), logic::link_failure(self, &error, await_news))
    }

    /// Ends the group on all ranks, unless it has ended already. Returns the cause that stands.
    pub(crate) fn fail(&self, cause: CommError) -> CommError {
        self.fail_from(None, cause)
    }

    /// The loss that explains why a blind backend failed, if there is one.
    pub(crate) fn explain(&self, error: CommError) -> CommError {
        // A library may see a connection end before the news of who has gone arrives.
        let start = Instant::now();
        while start.elapsed() < NEWS_LIMIT && logic::before_start(self, &self.members).is_none() {
            std::thread::sleep(NEWS_LIMIT / 200);
        }
        self.check_before(&self.members).err().unwrap_or_else(|| self.fail(error))
    }

    fn enforce(&self, sequence: Option<u64>, verdict: Verdict) -> CommError {
        let cause = self.fail_from(sequence, verdict.cause);
        verdict.cut.inspect(|peer| self.node.job.sever(*peer));
        cause
    }

    fn fail_from(&self, sequence: Option<u64>, cause: CommError) -> CommError {
        let cause = self.parent.iter().fold(cause, |cause, parent| parent.fail(cause));
        let from = sequence.unwrap_or_else(|| self.health.finished.load(Ordering::SeqCst));
        let cause = self.node.monitor.record(self.id, Failure { from, cause });
        let mut told_from = self.health.told_from.lock();
        if told_from.is_none_or(|told| from < told) {
            *told_from = Some(from);
            let notice = Notice::Failed(self.id, Failure { from, cause: cause.clone() });
            self.tell(&self.members, &notice);
        }
        cause
    }

    /// Sends `notice` to `ranks` of the job.
    pub(crate) fn tell(&self, ranks: &[Rank], notice: &Notice) {
        if let Ok(notice) = postcard::to_stdvec(notice) {
            self.node.job.notify(ranks, &notice);
        }
    }

    pub(crate) fn ask(
        &self,
        ranks: &[Rank],
        question: &Question,
        limit: Duration,
    ) -> Vec<Option<u64>> {
        let question = postcard::to_stdvec(question).unwrap_or_default();
        let number = |answer: Option<Vec<u8>>| answer?.try_into().map(u64::from_le_bytes).ok();
        self.node.job.ask(ranks, &question, limit).into_iter().map(number).collect()
    }
}

/// While all is well, looking for trouble takes no lock.
impl Witness for Scope {
    fn roster(&self) -> Roster<'_> {
        let Self { members, rank, .. } = self.parent.as_deref().unwrap_or(self);
        Roster { members, rank: *rank }
    }

    fn now(&self) -> Instant {
        Instant::now()
    }

    fn heartbeat_timeout(&self) -> Duration {
        self.node.settings.heartbeat_timeout
    }

    fn failure(&self) -> Option<Failure> {
        let ancestor = self.parent.as_ref().or(self.root.as_ref());
        let inherited = || Some(Failure { from: 0, cause: ancestor?.cause()? });
        self.node.monitor.troubled().then(|| inherited().or(self.health.failure.lock().clone()))?
    }

    fn departures(&self) -> Vec<(Rank, Departure)> {
        match self.node.monitor.troubled() {
            true => self.node.monitor.departures_among(&self.members),
            false => Vec::new(),
        }
    }

    fn roll_call(&self) -> Vec<Option<u64>> {
        let counts = self.ask(&self.members, &Question::Entered(self.id), ROLL_CALL_LIMIT);
        let count_of = |rank: &Rank| counts[self.members.iter().position(|it| it == rank)?];
        self.roster().members.iter().map(count_of).collect()
    }

    fn undelivered(&self, peers: &[Rank]) -> Vec<(Rank, u64)> {
        let sent = self.ask(peers, &Question::Sent, AUDIT_LIMIT);
        let mut links = self.node.links.lock();
        let short =
            |(&peer, sent): (&Rank, Option<u64>)| Some((peer, links.short_of(peer, sent?)?));
        let found = peers.iter().zip(sent).filter_map(short).collect();
        // Looking at a link may have taken what another thread sleeps on.
        self.node.monitor.sleepers.wake_all();
        found
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.node.monitor.forget(self.id);
        let mut links = self.node.links.lock();
        [self.id, self.ring_id()].into_iter().for_each(|id| links.close(id));
    }
}
