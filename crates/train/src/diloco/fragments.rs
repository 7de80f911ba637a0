use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use crate::parameters::Parameters;

/// Deals this rank's slots into `count` fragments of about one size. A parameter is in the same one on all ranks of
/// its `replica`, so that its copies change together. All of them must call it.
pub(super) fn deal(
    replica: &ProcessGroup,
    parameters: &Parameters,
    count: usize,
) -> CommResult<Vec<Vec<usize>>> {
    let own = parameters
        .stepped
        .iter()
        .map(|it| (it.region.whole().iter().product::<usize>(), it.name.clone()));
    let all = replica.all_gather_object(&Vec::from_iter(own))?.into_iter().flatten();
    let (mut sizes, mut fragment_of) = (vec![0; count], HashMap::new());
    // The small ones even out what the large ones have left.
    for (Reverse(len), name) in BTreeSet::from_iter(all.map(|(len, name)| (Reverse(len), name))) {
        let smallest = (0..count).min_by_key(|&fragment| sizes[fragment]).unwrap_or(0);
        sizes[smallest] += len;
        fragment_of.insert(name, smallest);
    }
    let mut fragments = vec![Vec::new(); count];
    for (slot, holding) in parameters.stepped.iter().enumerate() {
        if parameters.slots[slot].len > 0 {
            fragments[fragment_of[&holding.name]].push(slot);
        }
    }
    Ok(fragments)
}
