//! Drives a call, and searches for [deadlocks](crate::logic::deadlock) while it makes no progress.
//!
//! A call that ends soon is never listed. One that has [stalled](Stall) is, and the thread that waits
//! in it takes the looks, so the search has no thread of its own.

mod look;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use burnring_core::wire::{LinkError, Links};
use burnring_core::{CommResult, Rank};

use crate::logic::deadlock::{Goal, Heard};
use crate::logic::{Roster, Watch, Witness};
use crate::node::{Idler, Monitor, Node};
use crate::scope::Scope;
use crate::waits::{Activity, Stalled, current_call};

/// How long a call makes no progress before it is listed.
const PATIENCE: Duration = Duration::from_secs(2);
/// How often it then notes what it has heard. That is several times between two looks.
const REFRESH: Duration = Duration::from_millis(100);

/// The wait of one call.
pub(crate) struct Stall {
    goal: Goal,
    request: Option<Request>,
    due: Option<Instant>,
    listing: Option<Listing>,
}

/// A message that the progress thread drives. It counts as under way whenever it is not listed.
struct Request {
    monitor: Arc<Monitor>,
    activity: Activity,
    peer: Rank,
}

struct Listing {
    node: Arc<Node>,
    key: u64,
}

impl Stall {
    /// For this thread's current call. `sequence` is a collective's number, or `None` for a message.
    #[inline]
    pub(crate) fn new(sequence: Option<u64>) -> Self {
        Self::until(sequence.map_or(Goal::Message, Goal::Collective))
    }

    #[inline]
    pub(crate) fn until(goal: Goal) -> Self {
        Self { goal, request: None, due: None, listing: None }
    }

    /// For a message to or from `peer` of the job, which the progress thread drives.
    pub(crate) fn of_request(scope: &Scope, activity: Activity, peer: Rank) -> Self {
        let monitor = scope.node.monitor.clone();
        monitor.waits.requests.fetch_add(1, Ordering::SeqCst);
        Self { request: Some(Request { monitor, activity, peer }), ..Self::until(Goal::Message) }
    }

    /// Notes a turn that did not end the call: whether it `advanced`, and whether anything `moved`.
    pub(crate) fn end_turn(
        &mut self,
        scope: &Scope,
        links: &mut Links,
        advanced: bool,
        moved: bool,
    ) {
        if moved {
            // Otherwise what moved may be of use to it in the next turn.
            if advanced {
                (self.due, self.listing) = (None, None);
            }
        } else if self.is_due() {
            let peers: Vec<Rank> = match &self.request {
                Some(request) => vec![request.peer],
                None => links.awaited().collect(),
            };
            let heard = |peer| Heard { peer, bytes: links.short_of(peer, u64::MAX) };
            self.list(scope, peers.into_iter().map(heard).collect());
            // Looking at a link may have taken what another thread sleeps on.
            scope.node.monitor.sleepers.wake_all();
        }
    }

    /// [`end_turn`](Self::end_turn) for a call that waits on no link.
    pub(crate) fn go_on(&mut self, scope: &Scope) {
        if self.is_due() {
            self.list(scope, Vec::new());
        }
    }

    /// Takes the rank's next look if it is time. The links must not be locked.
    #[inline]
    pub(crate) fn look(&self, scope: &Scope) {
        if self.listing.is_some() {
            look::take_if_due(&scope.node);
        }
    }

    fn is_due(&mut self) -> bool {
        let now = Instant::now();
        let is_due = now >= *self.due.get_or_insert(now + PATIENCE);
        if is_due {
            self.due = Some(now + REFRESH);
        }
        is_due
    }

    fn list(&mut self, scope: &Scope, links: Vec<Heard>) {
        let mut list = scope.node.monitor.waits.list.lock();
        if let Some(call) = self.listing.as_ref().and_then(|it| list.stalled.get_mut(&it.key)) {
            (call.links, call.is_fresh) = (links, true);
            return;
        }
        let (activity, thread) = match (&self.request, current_call()) {
            (Some(request), _) => (request.activity, None),
            (None, Some((activity, thread))) => (activity, Some(thread)),
            (None, None) => return,
        };
        let Roster { members, rank } = scope.roster();
        let (group, roster, goal) = (scope.id, (members.into(), rank), self.goal);
        let late = if goal == Goal::Message { Vec::new() } else { scope.members.to_vec() };
        let call = Stalled { group, roster, activity, goal, thread, late, links, is_fresh: true };
        let key = list.change();
        list.stalled.insert(key, call);
        self.listing = Some(Listing { node: scope.node.clone(), key });
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.monitor.waits.requests.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut list = self.node.monitor.waits.list.lock();
        list.stalled.remove(&self.key);
        list.change();
        if let Some(finding) = list.untold.take() {
            finding.pass_on(&self.node);
        }
    }
}

impl Scope {
    /// Calls `advance` on this thread until it has a result, or cannot get one.
    #[inline(always)]
    pub(crate) fn drive<T>(
        &self,
        mut watch: Watch,
        mut advance: impl FnMut(&mut Links) -> Result<Option<T>, LinkError>,
    ) -> CommResult<T> {
        let (node, mut idler, mut awaited) = (&*self.node, Idler::default(), Vec::new());
        let mut stall = Stall::new(watch.sequence());
        loop {
            let mut links = node.links.lock();
            // An answer often comes sooner than the clock could be read and failures looked for.
            let (mut turns, mut advanced) = (node.pace.quick_turns(), false);
            let result = loop {
                links.begin_turn();
                let result = advance(&mut links);
                // Turns that work may be long, and other threads want the links too.
                let worked_again = links.take_advanced() && std::mem::replace(&mut advanced, true);
                match result {
                    Ok(None) if turns > 0 && !worked_again => turns -= 1,
                    result => break result,
                }
            };
            let moved = links.take_moved();
            if let Some(result) = result.transpose() {
                drop(links);
                node.monitor.sleepers.wake_all();
                return result.map_err(|error| self.link_failed(error, &watch));
            }
            awaited.clear();
            if !advanced {
                awaited.extend(links.awaited());
            }
            stall.end_turn(self, &mut links, advanced, moved);
            idler.end_turn(node, links, moved);
            self.check_during(&mut watch, advanced, &awaited)?;
            stall.look(self);
        }
    }
}
