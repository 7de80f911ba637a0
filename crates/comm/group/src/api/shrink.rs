//! Going on without the ranks that are lost.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind, Rank};

use crate::ProcessGroup;
use crate::hash::hash;
use crate::logic::deadlock::Goal;
use crate::logic::{Agreement, Witness, on_shrink};
use crate::node::Notice;
use crate::scope::Scope;
use crate::site::Site;
use crate::stall::Stall;

/// The longest sleep, after which deadlines are looked at.
const TICK: Duration = Duration::from_millis(100);

impl ProcessGroup {
    /// Ends this group, failed or whole, and makes a group of its survivors, renumbered in order.
    ///
    /// Every survivor calls it. One that waits for these in another group gets
    /// [`ErrorKind::Deadlock`] there, and one that is busy for longer than the timeout is left behind.
    /// After a second failure the result may be broken already: its next call fails, and it is shrunk
    /// in turn.
    ///
    /// It uses the connections that exist, and does not need rank 0. [`job_ranks`](Self::job_ranks)
    /// tells who is in the result. To release survivors that wait in other groups at once,
    /// [`abort`](Self::abort) those groups first. Each group counts its own quorum, so to keep
    /// several in step, shrink one and make the others from it again.
    ///
    /// # Quorum
    ///
    /// A member is known not to be running if it said goodbye, or if its Unix socket closed on a
    /// survivor's host. A closed TCP connection proves nothing, since a firewall can cause it, so
    /// on Windows only a goodbye counts. A rank that was given up on while frozen always loses.
    ///
    /// | A group of 4, in which | Goes on |
    /// |---|---|
    /// | Ranks 0, 1 and 2 are killed, on one host | Rank 3 |
    /// | Rank 0 is killed or frozen, on four hosts | Ranks 1-3 |
    /// | Ranks 0 and 1 are killed together, on four hosts | Nobody, since it looks like a partition |
    /// | Ranks 0, 3 are partitioned from ranks 1, 2 | Ranks 0, 3 |
    /// | The link between ranks 0 and 1 is cut | Ranks 0, 2, 3 |
    ///
    /// Cut links cost the fewest ranks that remove them, and the higher end where there is a
    /// choice. Finding them takes another quarter of the heartbeat timeout. If a failure interrupts
    /// the agreement, a new group that some rank may have adopted is kept, and the survivors need a
    /// quorum of both it and the old group. The protocol assumes that ranks do not lie, and that
    /// within a host, messages leave a killed rank in the order sent.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NoQuorum`], unless this rank's side has more than half of the members that may
    /// still be running, or exactly half with the lowest of them. So at most one side of a partition
    /// goes on. A rank that gets this error is cut off from all members for good.
    ///
    /// [`ErrorKind::Deadlock`], if ranks wait for each other in the `shrink` of different groups. That
    /// cuts this rank off in the same way.
    ///
    /// [`ErrorKind::InvalidCall`], if this group has been shrunk before.
    #[track_caller]
    pub fn shrink(&self) -> CommResult<ProcessGroup> {
        let (site, old) = (Site::here("shrink"), &*self.member.scope);
        if old.health.shrunk.swap(true, Ordering::SeqCst) {
            let message = "this group was shrunk before; go on with what that call returned";
            return Err(site.blame(CommError::new(ErrorKind::InvalidCall, message)));
        }
        old.fail(on_shrink(old));
        old.node.monitor.waits.begin(site.into());
        let survivors = self.node().pace.while_blocked(|| agree(old)).map_err(|error| {
            old.node.job.resign(&old.members);
            old.node.join_listener.get().inspect(|it| it.close());
            site.blame(error)
        })?;

        let dropped = (0..old.members.len()).filter(|rank| survivors.binary_search(rank).is_err());
        old.node.job.note_shrink(dropped.map(|rank| old.members[rank]).collect(), survivors.len());

        let members = survivors.iter().map(|rank| old.members[*rank]).collect();
        let rank = survivors.partition_point(|rank| *rank < old.rank);
        let new = Scope::new(old.node.clone(), hash(&(old.id, "shrunk")), members, rank);
        Self::form(new.clone(), self.lease.clone(), site).or_else(|error| {
            // Others may have this group already, so it is the one that counts from here on.
            let error = new.fail(error);
            match error.kind() {
                ErrorKind::Backend => Err(error),
                _ => Ok(Self::broken(new, self.lease.clone())),
            }
        })
    }
}

/// Returns the survivors' ranks in the old group.
fn agree(scope: &Scope) -> CommResult<Vec<Rank>> {
    let (node, start) = (&*scope.node, Instant::now());
    let (timeout, heartbeat_timeout) = (node.settings.timeout, node.settings.heartbeat_timeout);
    let mut agreement = Agreement::new(scope.rank, scope.members.len(), timeout, heartbeat_timeout);
    let mut stall = Stall::until(Goal::Shrink);
    loop {
        let seen = node.monitor.news();
        let departures = scope.roster().renumber(node.monitor.departures_among(&scope.members));
        let reports = scope.roster().renumber(scope.health.reports.lock().clone());
        // After the departures, since the other ranks of the circle tell of it and then resign.
        if let Some(deadlock) = scope.health.shrink_deadlock.get() {
            scope.tell(&scope.members, &Notice::ShrinkDeadlocked(scope.id, deadlock.clone()));
            return Err(deadlock.clone());
        }
        let step = agreement.step(start.elapsed(), &departures, &reports.into_iter().collect());
        if let Some((ranks, report)) = step.report {
            let ranks: Vec<Rank> = ranks.iter().map(|rank| scope.members[*rank]).collect();
            scope.tell(&ranks, &Notice::Shrinking(scope.id, report));
        }
        if let Some(outcome) = step.outcome {
            return outcome;
        }
        stall.go_on(scope);
        stall.look(scope);
        node.monitor.await_news(seen, TICK);
    }
}
