//! What NCCL is asked while all is well, and what comes of it.

use burn_std::{DType, TensorData};
use burnring_core::ReduceOp;
use burnring_group::{BackendType, ProcessGroup};
use burnring_testkit::conformance::reference::{Case, DTYPES};
use burnring_testkit::{Ranks, conformance, on_processes};

use crate::framework::{Card, started, sum};
use crate::harness::{journal, on_double, on_double_with, ranks, set};

fn check(group: &ProcessGroup) {
    let (card, dtypes) = (Card::of(group), [DType::F32, DType::F16, DType::BF16, DType::I64]);
    conformance::check_card(group, &dtypes, |data| card.upload(data), |it| it.download());
}

#[test]
fn the_suite_for_cards_passes_on_processes() {
    on_double(|| {
        for count in [1, 2, 4] {
            ranks(count).on_processes(|group| check(&group));
        }
    });
}

#[test]
fn on_one_host_nccl_is_used_with_nothing_set() {
    on_double(|| {
        on_processes(3, |group| {
            check(&group);
            assert_eq!(group.card_backend().as_deref(), Some("NCCL 2.30.7"));
        });
    });
}

#[test]
fn payloads_in_host_memory_never_reach_the_card() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            assert_eq!(group.backend_type(), BackendType::Nccl);
            conformance::check_group(&group);
            assert_eq!(journal(), [""; 0]);
        });
    });
}

#[test]
fn the_native_backend_by_name_and_a_rank_on_its_own_start_no_nccl() {
    on_double(|| {
        for (ranks, all) in
            [(Ranks::new(3).configure(|_, it| it.backend("native")), 0b111), (Ranks::new(1), 1)]
        {
            ranks.on_threads(|group| assert_eq!(sum(&group, &Card::of(&group)).unwrap(), all));
        }
        assert!(!journal().iter().any(|call| call.starts_with("nccl")));
    });
}

#[test]
fn a_call_is_ordered_by_events_and_the_communicator_is_aborted_before_its_memory_goes() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let card = started(&group);
            let own = card.upload([group.rank() as f32, 1.0].into());
            journal();

            let sum = group.all_reduce(own, ReduceOp::Sum).unwrap();

            let (record, wait) = ("cuEventRecord", "cuStreamWaitEvent");
            let before = [record, "cuMemAlloc 8", record, wait, wait];
            let after = ["cuLaunchKernel", "cuStreamWriteValue", record, wait];
            assert_eq!(journal(), [&before[..], &["ncclAllReduce 2"], &after].concat());
            assert_eq!(sum.download(), [3.0_f32; 2].into());

            journal();
            drop(group);
            let frees = ["cuStreamDestroy", "cuMemFree", "cuMemFreeHost"];
            assert_eq!(journal(), [&["ncclCommAbort", "cuStreamSynchronize"][..], &frees].concat());
        });
    });
}

/// Those that NCCL lacks, or would answer differently, go through the host.
#[test]
fn every_reduction_of_a_tensor_matches_the_reference() {
    on_double(|| {
        ranks(3).on_threads(|group| {
            let card = Card::of(&group);
            let pairs =
                DTYPES.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(|op| (*dtype, *op)));
            for case in pairs.map(|(dtype, op)| (Case::new(dtype, op, 53, 5), op)) {
                let got = group.all_reduce(card.upload(case.0.input(group.rank())), case.1);
                let bytes = |data: TensorData| data.as_bytes().to_vec();
                assert_eq!(
                    got.ok().map(|it| bytes(it.download())),
                    case.0.result(3).map(bytes),
                    "{case:?}"
                );
            }
        });
    });
}

#[test]
fn a_nan_wins_and_the_zeros_are_ordered_as_on_the_native_backend() {
    on_double(|| {
        ranks(3).on_threads(|group| {
            let own = [[1.0, 0.0, -0.0], [f32::NAN, -0.0, 0.0], [3.0, 0.0, -0.0]][group.rank()];
            for (op, zero) in [(ReduceOp::Min, -0.0_f32), (ReduceOp::Max, 0.0)] {
                let result = group.all_reduce(Card::of(&group).upload(own.into()), op).unwrap();
                let bits: Vec<_> = result.download().iter::<f32>().map(f32::to_bits).collect();
                assert_eq!(bits, [f32::NAN, zero, zero].map(f32::to_bits), "{op}");
            }
        });
    });
}

/// The double ends the process if two communicators are ever at work on one card.
fn use_overlapping_groups(group: ProcessGroup) {
    let lists: [&[usize]; 4] = [&[0, 1], &[1, 2], &[2, 0], &[2, 1, 0]];
    std::thread::scope(|scope| {
        for members in lists.into_iter().filter(|list| list.contains(&group.rank())) {
            let group = &group;
            scope.spawn(move || {
                let (part, card) = (group.subgroup(members).unwrap(), Card::of(group));
                let own = |round: usize| card.upload([(round * group.rank()) as u64].into());
                let sums = (0..60).map(|round| part.all_reduce(own(round), ReduceOp::Sum).unwrap());
                for (round, sum) in Vec::from_iter(sums).into_iter().enumerate() {
                    assert_eq!(
                        sum.download(),
                        [(round * members.iter().sum::<usize>()) as u64].into()
                    );
                }
            });
        }
    });
    group.barrier().unwrap();
}

#[test]
fn groups_that_overlap_in_a_ring_can_be_used_from_their_own_threads() {
    on_double(|| ranks(3).on_processes(use_overlapping_groups));
}

#[test]
fn so_they_can_on_threads_that_share_cards() {
    on_double(|| {
        set("cards", "2");
        set("share cards", "yes");
        ranks(3).on_threads(use_overlapping_groups);
    });
}

#[test]
fn a_subgroup_starts_on_the_tensors_card_and_the_jobs_interface() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let reversed = group.subgroup(&[2, 1, 0]).unwrap();
            started(&reversed);
            let (rank, card) = (reversed.rank(), group.rank());
            let start = format!("ncclCommInitRankConfig {rank}/3 on card {card} by Ok(\"=lo\")");
            assert!(journal().contains(&start));
        });
    });
}

#[test]
fn a_given_interface_stands() {
    on_double_with(&[("NCCL_SOCKET_IFNAME", "^docker")], || {
        ranks(2).on_threads(|group| drop(started(&group)));
        assert!(journal().iter().any(|call| call.ends_with(r#"by Ok("^docker")"#)));
    });
}
