//! One order for the communicators that share cards.
//!
//! NCCL deadlocks if two cards start the work of two communicators in different orders, and groups on
//! different threads have no order of their own. So a group launches only while it has the turn on the
//! cards of all its members. Each member tries to take its own card's, and they vote on whether all did.
//!
//! A claim waits for a card only if a younger one has it. Otherwise the whole group lets go and tries
//! again, so no cycle of waits can form. A claim keeps its age when it does, so it wins in the end.

use std::sync::atomic::{AtomicU64, Ordering};

use burnring_core::CommResult;
use parking_lot::Mutex;

use crate::watch::Watch;

const AWAITED: &str = "another group's call on this card";

/// Who may launch on one card.
#[derive(Default)]
pub(crate) struct Turns {
    /// With how many of its members, since ranks that are threads can share a card.
    holder: Mutex<Option<(Claim, usize)>>,
    /// Later than the ticket of every claim that has had to let go here.
    next_ticket: AtomicU64,
}

/// The same on all members of a group. A lesser one is older.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    ticket: u64,
    group: u64,
}

/// The ticket of a first try, which the members need not agree on.
const YOUNGEST: u64 = u64::MAX;

pub(crate) struct Turn<'a>(&'a Turns);

impl Turns {
    /// Waits until `group` has the turn on all its cards. All members call it at about the same time.
    /// `vote` gives the greatest of each number that any member passed.
    pub(crate) fn take(
        &self,
        group: u64,
        watch: Watch,
        mut vote: impl FnMut([u64; 2]) -> CommResult<[u64; 2]>,
    ) -> CommResult<Turn<'_>> {
        let mut claim = Claim { ticket: YOUNGEST, group };
        loop {
            let mut turn = None;
            watch.until(AWAITED, || {
                turn = self.try_take(claim);
                Ok(turn.is_some() || self.has_older_than(claim))
            })?;
            let own = [u64::from(turn.is_none()), self.next_ticket.load(Ordering::Relaxed)];
            let [refused, ticket] = vote(own)?;
            if let Some(turn) = turn.filter(|_| refused == 0) {
                return Ok(turn);
            }
            if claim.ticket == YOUNGEST {
                claim.ticket = ticket;
                self.next_ticket.fetch_max(ticket + 1, Ordering::Relaxed);
            }
            watch.until(AWAITED, || Ok(!self.has_older_than(claim)))?;
            // No member may hold a card while another still waits for an older claim.
            vote([0; 2])?;
        }
    }

    /// Takes the turn on this card alone, for work that waits for no other rank.
    pub(crate) fn take_here(&self, group: u64, watch: Watch) -> CommResult<Option<Turn<'_>>> {
        let mut turn = None;
        watch.until(AWAITED, || {
            turn = self.try_take(Claim { ticket: YOUNGEST, group });
            Ok(turn.is_some())
        })?;
        Ok(turn)
    }

    fn try_take(&self, claim: Claim) -> Option<Turn<'_>> {
        let mut holder = self.holder.lock();
        let (holding, members) = holder.get_or_insert((claim, 0));
        (*holding == claim).then(|| {
            *members += 1;
            Turn(self)
        })
    }

    fn has_older_than(&self, claim: Claim) -> bool {
        self.holder.lock().is_some_and(|(holding, _)| holding < claim)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut holder = self.0.holder.lock();
        *holder =
            holder.filter(|(_, members)| *members > 1).map(|(claim, members)| (claim, members - 1));
    }
}
