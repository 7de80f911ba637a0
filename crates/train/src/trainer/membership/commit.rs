//! Keeps a divided state of one piece when a rank is lost just as it changes.
//!
//! No rank has all of such a state, so one that is behind cannot copy from one that is ahead. Instead a change is
//! committed in two phases. Each rank keeps its old state until a barrier shows that all have the new one. If the
//! barrier fails it has both, and takes the new one only if some survivor did pass.

use burn::module::Module;
use burnring_core::CommResult;

use super::Membership;
use super::rebuilding::{Claim, InDoubt, Standing};
use crate::replica::Replica;

impl<M: Module> Membership<M> {
    /// Notes a turn that every rank is known to have finished.
    pub(in crate::trainer) fn commit(&mut self) {
        self.rebuilding.iter_mut().for_each(|it| it.standing.version.1 += 1);
        self.trust_layout();
    }

    /// Frees the state of the layout before this one.
    pub(in crate::trainer) fn trust_layout(&mut self) {
        self.rebuilding.iter_mut().for_each(|it| it.former = None);
    }

    /// Keeps the `replica` after a turn whose barrier has failed. That was either of all ranks or of one replica's.
    pub(in crate::trainer) fn doubt(&mut self, replica: Replica<M>, is_of_all: bool) {
        let Some(rebuilding) = &mut self.rebuilding else { return };
        let mut standing = rebuilding.standing;
        standing.version.1 += 1;
        rebuilding.in_doubt =
            Some(InDoubt { replica, former: None, claim: Claim { standing, is_of_all } });
    }

    /// Has the survivors of a loss keep or drop what is in doubt. All must call it.
    pub(super) fn settle(&mut self, replica: &mut Replica<M>) -> CommResult<()> {
        let (group, rebuilding) =
            (&self.group, self.rebuilding.as_mut().expect("only such a job has doubts"));
        rebuilding.lead = None;
        let standings =
            group.all_gather_object_as("settle", String::new(), &rebuilding.standing)?;
        if let Some(in_doubt) =
            rebuilding.in_doubt.take().filter(|it| it.claim.is_upheld_by(&standings))
        {
            rebuilding.adopt(in_doubt, replica);
            replica.restore_statistics();
        }

        // Only replicas that train apart can still differ.
        let turns =
            group.all_gather_object(&rebuilding.standing.place.map(|_| replica.progress.turns))?;
        let most = turns.iter().flatten().max();
        if turns.iter().flatten().min() < most {
            let leader = turns.iter().position(|it| it.as_ref() == most).unwrap_or(0);
            let own = (group.rank() == leader).then_some(&replica.progress);
            rebuilding.lead = Some(group.broadcast_object(own, leader)?);
        }
        Ok(())
    }

    /// Skips to where the furthest replica is, and says whether that was further. This one keeps what it has learned.
    pub(in crate::trainer) fn follow_lead(&mut self, replica: &mut Replica<M>) -> bool {
        let rebuilding = self.rebuilding.as_mut().filter(|it| it.standing.place.is_some());
        let lead =
            rebuilding.and_then(|it| it.lead.take()).filter(|it| it.turns > replica.progress.turns);
        lead.map(|lead| replica.progress = lead).is_some()
    }
}

impl Claim {
    /// Whether any of the survivors, with these `standings`, has passed the barrier that was to commit it.
    fn is_upheld_by(&self, standings: &[Standing]) -> bool {
        let state = |standing: &Standing| standing.place.map(|place| place.state);
        let shares_barrier =
            |other: &&Standing| self.is_of_all || state(other) == state(&self.standing);
        standings.iter().filter(shares_barrier).any(|other| other.version >= self.standing.version)
    }
}

#[cfg(test)]
mod tests {
    use super::super::decision::Place;
    use super::*;

    #[test]
    fn a_turn_in_doubt_counts_only_if_a_rank_that_shares_its_barrier_has_passed() {
        let standing = |(state, commits)| {
            let place =
                Some(Place { replica: state, position: 0, size: 1, state, part: 0, parts: 1 });
            Standing { place, version: (1, commits) }
        };
        let counts = |is_of_all, other| {
            Claim { standing: standing((0, 5)), is_of_all }
                .is_upheld_by(&[(0, 4), other].map(standing))
        };
        assert!(counts(false, (0, 5)) && counts(true, (1, 5)));
        assert!(!counts(true, (0, 4)) && !counts(false, (1, 7)));
    }
}
