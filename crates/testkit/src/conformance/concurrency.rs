use burnring_core::ReduceOp;
use burnring_group::ProcessGroup;

use super::collectives::assert_same;
use super::reference::distinct;

/// Calls of three groups share the links, and each rank starts and finishes them in another order.
pub(super) fn many_in_flight(group: &ProcessGroup) {
    let (rank, size) = (group.rank(), group.world_size());
    let groups = [group.clone(), group.duplicate().unwrap(), group.duplicate().unwrap()];
    let lens = [5, 1_200_003 / size, 0, 9_001, 1, 60_013];

    let mut calls = Vec::new();
    for which in (0..groups.len()).map(|which| (which + rank) % groups.len()) {
        drop(groups[which].barrier_async());
        for (index, len) in lens.into_iter().enumerate() {
            let seed = which * lens.len() + index;
            calls.push((
                seed,
                len,
                groups[which].all_reduce_async(distinct(seed, rank, len), ReduceOp::BitXor),
            ));
        }
    }
    let turn = rank % calls.len();
    calls.rotate_right(turn);
    for (seed, len, call) in calls {
        let mut expected = vec![0; len];
        for rank in 0..size {
            expected
                .iter_mut()
                .zip(distinct(seed, rank, len))
                .for_each(|(all, value)| *all ^= value);
        }
        assert_same(
            &call.wait().unwrap(),
            &expected,
            format_args!("call {seed} of many in flight"),
        );
    }
}
