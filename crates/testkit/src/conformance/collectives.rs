use burn_std::DType;
use burnring_core::{ErrorKind, ReduceOp};
use burnring_group::ProcessGroup;

use super::reference::{Case, DTYPES, distinct, noise};

/// Compares without printing a million elements.
#[track_caller]
pub(super) fn assert_same<T: PartialEq + std::fmt::Debug>(
    got: &[T],
    expected: &[T],
    what: impl std::fmt::Display,
) {
    assert_eq!(got.len(), expected.len(), "{what}: the length is wrong");
    if got != expected {
        let index = got.iter().zip(expected).take_while(|(got, expected)| got == expected).count();
        panic!("{what}: element {index} is {:?}, not {:?}", got[index], expected[index]);
    }
}

pub(super) fn every_reduction(group: &ProcessGroup) {
    let (rank, size) = (group.rank(), group.world_size());
    let pairs = DTYPES.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(move |op| (*dtype, *op)));
    for (index, (dtype, op)) in pairs.enumerate() {
        let (case, root) = (Case::new(dtype, op, 37 * size, index as u64), index % size);
        let Some(expected) = case.result(size) else {
            let refusal =
                group.all_reduce(case.input(rank), op).map(drop).map_err(|error| error.kind());
            assert_eq!(refusal, Err(ErrorKind::InvalidCall), "{case:?}");
            continue;
        };
        let all = group.all_reduce(case.input(rank), op).unwrap();
        assert_eq!(all.dtype(), dtype);
        assert_same(all.as_bytes(), expected.as_bytes(), format_args!("all_reduce of {case:?}"));

        let on_root = group.reduce(case.input(rank), op, root).unwrap();
        assert!(on_root == (rank == root).then_some(all), "reduce of {case:?} is wrong");

        let share = group.reduce_scatter(case.input(rank), op).unwrap();
        let expected = &expected.as_bytes()[rank * 37 * dtype.size()..][..37 * dtype.size()];
        assert_same(share.as_bytes(), expected, format_args!("reduce_scatter of {case:?}"));
    }
}

/// A NaN wins and the zeros are ordered, whichever rank has them. Libraries seldom promise that.
pub(super) fn floats_at_the_edges(group: &ProcessGroup) {
    let (rank, size) = (group.rank(), group.world_size());
    for (op, winner) in [(ReduceOp::Min, -0.0_f32), (ReduceOp::Max, 0.0)] {
        let pair = |holder| if holder == rank { [f32::NAN, winner] } else { [1.0, -winner] };
        let result = group.all_reduce((0..size).flat_map(pair).collect::<Vec<_>>(), op).unwrap();
        let is_right = |pair: &[f32]| pair[0].is_nan() && pair[1].to_bits() == winner.to_bits();
        assert!(result.chunks(2).all(is_right), "the {op} of NaNs and zeros is {result:?}");
    }
}

/// Reductions that libraries lack, long enough to be cut into pieces, and into uneven shares.
pub(super) fn long_reductions(group: &ProcessGroup) {
    let (rank, size, root) = (group.rank(), group.world_size(), group.world_size() / 2);
    let long = if size <= 3 { 600_011 } else { 20_011 };
    for (dtype, op, len) in
        [(DType::F64, ReduceOp::Min, long), (DType::BF16, ReduceOp::Sum, 20_011)]
    {
        let case = Case::new(dtype, op, len, 3);
        let (input, expected) = (case.input(rank), case.result(size).expect("a result"));
        let what = |name| format!("{name} of {case:?} on rank {rank} of {size}");

        let all = group.all_reduce(input.clone(), op).unwrap();
        assert_same(all.as_bytes(), expected.as_bytes(), what("all_reduce"));
        let on_root = group.reduce(input.clone(), op, root).unwrap();
        assert!(on_root == (rank == root).then_some(all), "{} is wrong", what("reduce"));

        let start = |rank: usize| (rank * (len / size) + rank.min(len % size)) * dtype.size();
        let share = group.reduce_scatter(input, op).unwrap();
        let expected = &expected.as_bytes()[start(rank)..start(rank + 1)];
        assert_same(share.as_bytes(), expected, what("reduce_scatter"));
    }
}

/// From nothing, through fewer elements than ranks, to more than a link or a window holds.
pub(super) fn every_length(group: &ProcessGroup) {
    let (rank, size) = (group.rank(), group.world_size());
    let longest = if size <= 3 { 3_300_007 } else { 300_007 };
    for (seed, len) in
        [0, 1, size - 1, size + 1, 1_000, 20_011, 70_001, longest].into_iter().enumerate()
    {
        let (root, own) = (seed % size, distinct(seed, rank, len));
        let what = |name| format!("{name} of {len} elements on rank {rank} of {size}");
        let inputs: Vec<_> = (0..size).map(|rank| distinct(seed, rank, len)).collect();
        let mut sum = vec![0_u32; len];
        for input in &inputs {
            sum.iter_mut().zip(input).for_each(|(sum, value)| *sum = sum.wrapping_add(*value));
        }

        let mut values = own.clone();
        group.all_reduce_in_place(&mut values, ReduceOp::Sum).unwrap();
        assert_same(&values, &sum, what("all_reduce"));

        let mut values = own.clone();
        group.reduce_in_place(&mut values, ReduceOp::Sum, root).unwrap();
        assert_same(&values, if rank == root { &sum } else { &own }, what("reduce"));

        let start = |rank: usize| rank * (len / size) + rank.min(len % size);
        let share = group.reduce_scatter(own.clone(), ReduceOp::Sum).unwrap();
        assert_same(&share, &sum[start(rank)..start(rank + 1)], what("reduce_scatter"));

        assert_same(&group.broadcast(own.clone(), root).unwrap(), &inputs[root], what("broadcast"));

        let (all, mut gathered) = (inputs.concat(), vec![0; len * size]);
        group.gather_into(&own, &mut gathered, root).unwrap();
        if rank == root {
            assert_same(&gathered, &all, what("gather"));
        }
        let mut piece = vec![0; len];
        group.scatter_into(&gathered, &mut piece, root).unwrap();
        assert_same(&piece, &own, what("scatter"));

        gathered.fill(0);
        group.all_gather_into(&own, &mut gathered).unwrap();
        assert_same(&gathered, &all, what("all_gather"));

        let (each, mut swapped) = (len / size, vec![0; len / size * size]);
        group.all_to_all_into(&own[..each * size], &mut swapped).unwrap();
        let expected: Vec<_> = inputs.iter().map(|input| &input[rank * each..][..each]).collect();
        assert_same(&swapped, &expected.concat(), what("all_to_all"));
        group.barrier().unwrap();
    }
}

pub(super) fn uneven_pieces(group: &ProcessGroup) {
    let (rank, size, root) = (group.rank(), group.world_size(), group.world_size() - 1);
    for scale in [1, 40_001] {
        // Rank 0 has nothing for anyone.
        let piece = |from: usize, to: usize| {
            distinct(to, from, from.min(1) * ((from + 2 * to) % 4) * scale)
        };
        let column = |to| (0..size).map(|from| piece(from, to)).collect::<Vec<_>>();
        let row = |from| (0..size).map(|to| piece(from, to)).collect::<Vec<_>>();
        let counts = |pieces: &[Vec<u32>]| pieces.iter().map(Vec::len).collect::<Vec<_>>();
        let (first, arriving, leaving) = (column(0), column(rank), row(rank));

        assert!(group.all_gather(piece(rank, 0)).unwrap() == first, "uneven all_gather");
        let gathered = group.gather(piece(rank, 0), root).unwrap();
        assert!(gathered.as_ref() == (rank == root).then_some(&first), "uneven gather");
        assert_same(&group.scatter(gathered, root).unwrap(), &first[rank], "uneven scatter");
        assert!(group.all_to_all(leaving.clone()).unwrap() == arriving, "uneven all_to_all");

        let (whole, mut output) = (first.concat(), vec![0; first.concat().len()]);
        group.all_gather_uneven(&first[rank], &mut output, &counts(&first)).unwrap();
        assert_same(&output, &whole, "all_gather_uneven");
        output.fill(0);
        group.gather_uneven(&first[rank], &mut output, &counts(&first), root).unwrap();
        let mut own = vec![0; first[rank].len()];
        group.scatter_uneven(&output, &mut own, &counts(&first), root).unwrap();
        assert_same(&own, &first[rank], "gather_uneven and scatter_uneven");

        let mut output = vec![0; arriving.concat().len()];
        group
            .all_to_all_uneven(
                &leaving.concat(),
                &counts(&leaving),
                &mut output,
                &counts(&arriving),
            )
            .unwrap();
        assert_same(&output, &arriving.concat(), "all_to_all_uneven");
    }
}

/// The values round, so the order of the additions shows.
pub(super) fn same_bits_everywhere(group: &ProcessGroup) {
    for len in [61, 50_021] {
        let rough = |index| (noise(7, group.rank(), index) >> 40) as f32 / 3.0 - 2.0e6;
        let sum = group.all_reduce((0..len).map(rough).collect::<Vec<_>>(), ReduceOp::Sum).unwrap();
        let bits: Vec<u32> = sum.into_iter().map(f32::to_bits).collect();
        assert_same(
            &bits,
            &group.broadcast(bits.clone(), 0).unwrap(),
            "the bits of a sum, against rank 0's",
        );
    }
}

pub(super) fn subgroups(group: &ProcessGroup) {
    let (rank, size) = (group.rank(), group.world_size());
    let half = group
        .split(Some(rank as u64 % 2), -(rank as i64))
        .unwrap()
        .expect("a group for the colour");
    let members: Vec<u64> =
        (0..size as u64).rev().filter(|other| other % 2 == rank as u64 % 2).collect();

    assert_eq!(half.all_gather(vec![rank as u64]).unwrap().concat(), members);
    let mean = members.iter().sum::<u64>() as f64 / members.len() as f64;
    assert_eq!(half.all_reduce(vec![rank as f64], ReduceOp::Mean).unwrap(), [mean]);
    group.barrier().unwrap();
}
