use burnring_core::{CommResult, ErrorKind, ReduceOp};
use burnring_group::{ProcessGroup, TensorData};
use burnring_ir::{Handle, TensorError};

type Way = fn(&ProcessGroup) -> CommResult<()>;

/// Calls that differ from each other, with the words that an error must show for each.
const WAYS: &[(&str, Way)] = &[
    ("f32 [2, 3]", |group| sum(group, TensorData::zeros::<f32, _>([2, 3]))),
    ("f32 [3, 2]", |group| sum(group, TensorData::zeros::<f32, _>([3, 2]))),
    ("i32 [2, 3]", |group| sum(group, TensorData::zeros::<i32, _>([2, 3]))),
    ("f32 [400000]", |group| sum(group, TensorData::zeros::<f32, _>([400_000]))),
    ("max", |group| group.all_reduce(TensorData::zeros::<f32, _>([2, 3]), ReduceOp::Max).map(drop)),
    ("barrier", |group| group.barrier()),
    ("root 0", |group| group.broadcast(vec![1_u8; 600_000], 0).map(drop)),
    ("root 1", |group| group.broadcast(vec![1_u8; 600_000], 1).map(drop)),
    ("all_gather", |group| group.all_gather(vec![1_u8; 4]).map(drop)),
];

fn sum(group: &ProcessGroup, data: TensorData) -> CommResult<()> {
    group.all_reduce(data, ReduceOp::Sum).map(drop)
}

pub(super) fn mismatches(group: &ProcessGroup) {
    let (rank, size) = (group.rank(), group.world_size());
    let pairs =
        (0..WAYS.len()).flat_map(|usual| (0..usual).map(move |odd| (WAYS[usual], WAYS[odd])));
    for (index, ((usual_words, usual), (odd_words, odd))) in pairs.enumerate().filter(|_| size > 1)
    {
        let odd_rank = index % size;
        let result = if rank == odd_rank { odd(group) } else { usual(group) };

        let error = result.expect_err("calls that differ must fail");
        let text = error.to_string();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{text}");
        assert!(
            text.contains(usual_words) && text.contains(odd_words),
            "both calls must show: {text}"
        );
        assert!(size == 2 || error.ranks() == [odd_rank], "rank {odd_rank} must be blamed: {text}");
        assert_eq!(
            group.all_reduce(vec![index as u32], ReduceOp::Sum),
            Ok(vec![(index * size) as u32])
        );
    }
}

pub(super) fn errored_input(group: &ProcessGroup) {
    let (rank, last) = (group.rank(), group.world_size() - 1);
    let input = match rank == last {
        true => Handle::Errored(TensorError::new("the batch is corrupt")),
        false => Handle::Existing(vec![1.0_f32; 100_000]),
    };

    let output = group.all_reduce(input, ReduceOp::Sum).unwrap();

    let error = output.error().expect("an errored input must give an errored output");
    assert_eq!(
        (error.root_cause(), error.rank()),
        ("the batch is corrupt", Some(group.job_ranks()[last]))
    );
    assert_eq!(group.all_reduce(vec![rank as u32], ReduceOp::Max), Ok(vec![last as u32]));
}
