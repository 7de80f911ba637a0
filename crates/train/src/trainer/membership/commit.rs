//! Keeps a divided state of one piece when a rank is lost just as it changes.
//!
//! No rank has all of such a state, so one that is behind cannot copy from one that is ahead. Instead a change is
//! committed in two phases. Each rank keeps its old state until a barrier shows that all have the new one. If the
//! barrier fails it has both, and takes the new one only if some survivor did pass.

use std::cmp::Reverse;

use burn::module::Module;
use burnring_core::CommResult;

use super::Membership;
use super::rebuilding::{Claim, InDoubt, Standing};
use crate::replica::Replica;

impl<M: Module> Membership<M> {
    /// Notes a turn that every rank is known to have finished.
    pub(in crate::trainer) fn commit(&mut self) {
        self.rebuilding.iter_mut().for_each(|it| it.standing.version.1 += 1);
    }

    /// Keeps the `replica` after a turn whose barrier has failed. That was either of all ranks or of one replica's.
    pub(in crate::trainer) fn doubt(&mut self, replica: Replica<M>, is_of_all: bool) {
        let Some(rebuilding) = &mut self.rebuilding else { return };
        let mut standing = rebuilding.standing;
        standing.version.1 += 1;
        rebuilding.in_doubt = Some(InDoubt { replica, claim: Claim { standing, is_of_all } });
    }

    /// Has the survivors of a loss keep or drop what is in doubt. All must call it.
    pub(super) fn settle(&mut self, replica: &mut Replica<M>) -> CommResult<()> {
        let rebuilding = self.rebuilding.as_mut().expect("only such a job has doubts");
        let own = (rebuilding.standing, rebuilding.in_doubt.as_ref().map(|it| it.claim));
        let standings = settled(&self.group.all_gather_object_as("settle", String::new(), &own)?);
        let standing = standings[self.group.rank()];
        if let Some(in_doubt) =
            rebuilding.in_doubt.take().filter(|it| it.claim.standing.version == standing.version)
        {
            (*replica, rebuilding.standing) = (in_doubt.replica, standing);
            replica.restore_statistics();
        }

        // Only replicas that train apart can still differ.
        let holders =
            Vec::from_iter((0..standings.len()).filter(|&rank| standings[rank].place.is_some()));
        let Some(&leader) = holders.iter().min_by_key(|&&rank| Reverse(standings[rank].version))
        else {
            return Ok(());
        };
        if holders.iter().any(|&rank| standings[rank].version < standings[leader].version) {
            let own = (self.group.rank() == leader).then_some(&replica.progress);
            rebuilding.lead = Some(self.group.broadcast_object(own, leader)?);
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

/// Each rank's standing, once those that any rank has committed are.
fn settled(all: &[(Standing, Option<Claim>)]) -> Vec<Standing> {
    let state = |standing: &Standing| standing.place.map(|place| place.state);
    let is_committed = |Claim { standing, is_of_all }: &Claim| {
        all.iter().any(|(it, _)| {
            it.version >= standing.version && (*is_of_all || state(it) == state(standing))
        })
    };
    all.iter()
        .map(|(own, claim)| claim.filter(is_committed).map_or(*own, |it| it.standing))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::super::decision::Place;
    use super::*;

    /// Each rank is its state, its commits and whether it has one more in doubt.
    fn commits(ranks: &[(usize, u64, bool)], is_of_all: bool) -> Vec<u64> {
        let rank = |&(state, commits, doubts): &(usize, u64, bool)| {
            let place =
                Some(Place { replica: state, position: 0, size: 1, state, part: 0, parts: 1 });
            let [standing, next] =
                [commits, commits + 1].map(|it| Standing { place, version: (1, it) });
            (standing, doubts.then_some(Claim { standing: next, is_of_all }))
        };
        settled(&Vec::from_iter(ranks.iter().map(rank))).iter().map(|it| it.version.1).collect()
    }

    #[test]
    fn a_turn_in_doubt_counts_only_if_a_rank_that_shares_its_barrier_has_passed() {
        assert_eq!(commits(&[(0, 4, true), (0, 4, true), (0, 4, false)], true), [4, 4, 4]);
        assert_eq!(commits(&[(0, 4, true), (0, 5, false), (1, 4, true)], true), [5, 5, 5]);
        assert_eq!(commits(&[(0, 4, true), (0, 5, false), (1, 4, true)], false), [5, 5, 4]);
    }
}
