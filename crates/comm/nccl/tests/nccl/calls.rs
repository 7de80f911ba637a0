//! What NCCL is asked while all is well, and what comes of it.

use burnring_core::ReduceOp;
use burnring_group::BackendType;
use burnring_testkit::conformance;

use crate::harness::{journal, on_double, on_double_with, ranks, set};

#[test]
fn the_whole_suite_passes_on_threads() {
    on_double(|| conformance::check_backend("nccl"));
}

#[test]
fn the_suite_passes_on_processes() {
    on_double(|| {
        ranks(4).on_processes(|group| {
            assert_eq!(group.backend_type(), BackendType::Nccl);
            conformance::check_group(&group);
        });
    });
}

#[test]
fn the_suite_passes_on_threads_that_share_cards() {
    on_double(|| {
        set("cards", "2");
        set("share cards", "yes");
        ranks(3).on_threads(|group| conformance::check_group(&group));
    });
}

#[test]
fn a_communicator_is_polled_after_each_call_and_aborted_before_its_memory_goes() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let rank = group.rank();
            let start = format!(r#"ncclCommInitRankConfig {rank}/3 on card {rank} by Ok("=lo")"#);
            let (staging, poll) =
                (["cuMemAlloc 8388608", "cuMemAllocHost 8388608"], "ncclCommGetAsyncError");
            let id = ["ncclGetUniqueId"].into_iter().filter(|_| rank == 0);
            assert_eq!(journal(), id.chain(staging).chain([&*start, poll]).collect::<Vec<_>>());

            assert_eq!(group.all_reduce(vec![rank as f32, 1.0], ReduceOp::Sum).unwrap(), [3.0; 2]);
            let calls = ["upload 8", "ncclAllReduce 2", poll, "download 8", "cuStreamQuery", poll];
            assert_eq!(journal(), calls);

            drop(group);
            let frees = ["cuStreamDestroy", "cuMemFreeHost", "cuMemFree"];
            assert_eq!(journal(), [&["ncclCommAbort", "cuStreamSynchronize"][..], &frees].concat());
        });
    });
}

#[test]
fn long_payloads_pass_through_the_same_memory_in_pieces() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let value = |rank: usize, index: usize| (index * (rank + 1)) as u64;
            let own: Vec<u64> = (0..2_400_000).map(|index| value(group.rank(), index)).collect();
            journal();

            let sum = group.all_reduce(own, ReduceOp::Sum).unwrap();

            assert!(sum.iter().enumerate().all(|(index, sum)| *sum == 6 * index as u64));
            let mut calls = journal();
            calls.retain(|call| call.starts_with("ncclAll") || call.starts_with("cuMem"));
            let counts = [1 << 20, 1 << 20, 2_400_000 - (2 << 20)];
            assert_eq!(calls, counts.map(|count| format!("ncclAllReduce {count}")));
        });
    });
}

#[test]
fn a_nan_wins_and_the_zeros_are_ordered_as_on_the_native_backend() {
    on_double(|| {
        ranks(3).on_threads(|group| {
            let own = [[1.0, 0.0, -0.0], [f32::NAN, -0.0, 0.0], [3.0, 0.0, -0.0]][group.rank()];
            for (op, zero) in [(ReduceOp::Min, -0.0_f32), (ReduceOp::Max, 0.0)] {
                let result = group.all_reduce(own.to_vec(), op).unwrap();
                let bits: Vec<_> = result.into_iter().map(f32::to_bits).collect();
                assert_eq!(bits, [f32::NAN, zero, zero].map(f32::to_bits), "{op}");
            }
        });
    });
}

/// The double ends the process if two communicators are ever at work on one card.
#[test]
fn groups_that_overlap_in_a_ring_can_be_used_from_their_own_threads() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let lists: [&[usize]; 4] = [&[0, 1], &[1, 2], &[2, 0], &[2, 1, 0]];
            std::thread::scope(|scope| {
                for members in lists.into_iter().filter(|list| list.contains(&group.rank())) {
                    let group = &group;
                    scope.spawn(move || {
                        let part = group.subgroup(members).unwrap();
                        for round in 0..60 {
                            let own = vec![(round * group.rank()) as u64];
                            let sum = (round * members.iter().sum::<usize>()) as u64;
                            assert_eq!(part.all_reduce(own, ReduceOp::Sum).unwrap(), [sum]);
                        }
                    });
                }
            });
            group.barrier().unwrap();
        });
    });
}

#[test]
fn a_subgroup_stays_on_the_ranks_card_and_a_given_interface_stands() {
    on_double_with(&[("NCCL_SOCKET_IFNAME", "^docker")], || {
        ranks(3).on_processes(|group| {
            journal();
            let reversed = group.subgroup(&[2, 1, 0]).unwrap();
            let (rank, card) = (reversed.rank(), group.rank());
            let start =
                format!(r#"ncclCommInitRankConfig {rank}/3 on card {card} by Ok("^docker")"#);
            assert!(journal().contains(&start));
        });
    });
}
