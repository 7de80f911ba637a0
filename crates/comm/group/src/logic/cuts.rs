//! Which ranks to leave behind, so that no cut link lies between those that stay.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use burnring_core::Rank;

/// Cut links, each with its lower rank first.
pub(super) type Cuts = BTreeSet<(Rank, Rank)>;

/// Beyond this many links the search is greedy, since an exact one takes exponential time.
const MAX_EXACT: usize = 24;

/// The fewest ranks that include an end of each link. Among equally few, low ranks are spared.
pub(super) fn cheapest_ends(cuts: &Cuts) -> BTreeSet<Rank> {
    let mut far_ends = BTreeMap::<Rank, BTreeSet<Rank>>::new();
    for &(low, high) in cuts {
        far_ends.entry(low).or_default().insert(high);
        far_ends.entry(high).or_default().insert(low);
    }
    let Some((worst, its_far_ends)) = far_ends.into_iter().max_by_key(|(_, ends)| ends.len())
    else {
        return BTreeSet::new();
    };
    let spare_it = (its_far_ends.len() > 1 && cuts.len() <= MAX_EXACT).then_some(its_far_ends);
    let complete = |mut ends: BTreeSet<Rank>| {
        let open = cuts.iter().filter(|(low, high)| !ends.contains(low) && !ends.contains(high));
        ends.extend(cheapest_ends(&open.copied().collect()));
        ends
    };
    let choices = [BTreeSet::from([worst])].into_iter().chain(spare_it).map(complete);
    choices.min_by_key(|ends| (ends.len(), Reverse(ends.clone()))).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends(cuts: impl IntoIterator<Item = (Rank, Rank)>) -> Vec<Rank> {
        cheapest_ends(&cuts.into_iter().collect()).into_iter().collect()
    }

    #[test]
    fn the_fewest_and_then_the_highest_ranks_are_left_behind() {
        assert_eq!(ends([(0, 3)]), [3]);
        assert_eq!(ends([(0, 1), (0, 2)]), [0]);
        assert_eq!(ends([(0, 2), (0, 4), (1, 3), (1, 4)]), [0, 1]);
        assert_eq!(ends([(0, 1), (0, 3), (1, 2), (2, 3)]), [1, 3]);
        assert_eq!(ends((0..5).flat_map(|low| (5..40).map(move |it| (low, it)))), [0, 1, 2, 3, 4]);
    }
}
