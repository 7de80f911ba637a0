use std::time::Duration;

use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp};
use burnring_group::{ProcessGroup, Settings};

use crate::harness::{assert_says, journal, on_double, ranks, ranks_with, set};

fn sum(group: &ProcessGroup) -> CommResult<Vec<u32>> {
    group.all_reduce(vec![1 << group.job_ranks()[group.rank()]], ReduceOp::Sum)
}

fn exchange(group: &ProcessGroup) -> CommResult<Vec<Vec<u8>>> {
    group.all_to_all(vec![vec![7_u8; 5]; group.world_size()])
}

/// Makes `call` while rank `victim` has `fault`, and returns the error that it must give.
fn suffer<T: std::fmt::Debug>(
    group: &ProcessGroup,
    (victim, fault): (usize, &str),
    call: fn(&ProcessGroup) -> CommResult<T>,
) -> CommError {
    set("fault", if group.rank() == victim { fault } else { "" });
    let error = call(group).unwrap_err();
    set("fault", "");
    error
}

/// Shrinks `group`, which makes a new communicator, and checks that it has the job's `survivors`.
fn recover(group: ProcessGroup, survivors: &[usize]) -> ProcessGroup {
    let shrunk = group.shrink().unwrap();
    let calls = journal();
    let start = format!("ncclCommInitRankConfig {}/{}", shrunk.rank(), survivors.len());
    assert!(calls.iter().any(|call| call.starts_with(&start)), "{calls:?}");
    assert_eq!(sum(&shrunk).unwrap(), [survivors.iter().map(|rank| 1 << rank).sum::<u32>()]);
    shrunk
}

fn was_aborted() -> bool {
    journal().iter().any(|call| call == "ncclCommAbort")
}

#[test]
fn an_error_that_nccl_reports_reaches_every_rank_and_shrink_rebuilds() {
    on_double(|| {
        ranks(3).on_processes(|mut group| {
            for (fault, words) in [
                ("error in launch", "the cable was cut"),
                ("error in kernel", "the cable was cut"),
                ("error and exit in kernel", "the cable was cut"),
                ("refuse", "an invalid argument: the double refuses"),
            ] {
                let error = suffer(&group, (1, fault), sum);

                assert_eq!(
                    (error.kind(), error.ranks()),
                    (ErrorKind::Backend, &[1][..]),
                    "{error}"
                );
                assert_says(&error, &["rank 1", "ncclAllReduce failed", words]);
                assert!(was_aborted() || group.rank() != 1);
                assert_says(sum(&group).unwrap_err(), &[words]);
                group = recover(group, &[0, 1, 2]);
            }
        });
    });
}

#[test]
fn a_refused_send_leaves_no_group_of_calls_open() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            assert_says(suffer(&group, (2, "refuse"), exchange), &["ncclSend", "refuses"]);
            assert_eq!(exchange(&recover(group, &[0, 1, 2])).unwrap(), [[7; 5]; 3]);
        });
    });
}

#[test]
fn work_that_never_ends_is_aborted_at_the_deadline() {
    on_double(|| {
        let brief = |settings: Settings| settings.timeout(Duration::from_secs(4));
        ranks_with(3, brief).on_processes(|mut group| {
            for fault in ["stall in launch", "stall in kernel"] {
                let error = suffer(&group, (0, fault), sum);
                assert_says(error, &["ncclAllReduce did not finish within 4s"]);
                assert!(was_aborted());
                group = recover(group, &[0, 1, 2]);
            }
        });
    });
}

#[test]
fn a_rank_that_dies_in_mid_call_is_named_and_the_others_go_on() {
    on_double(|| {
        ranks(4).expect_loss_of(0).on_processes(|group| {
            let error = suffer(&group, (0, "die in kernel"), sum);
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[0][..]), "{error}");
            recover(group, &[1, 2, 3]);
        });
    });
}

#[test]
fn a_rank_that_freezes_in_mid_call_is_named_and_the_others_go_on() {
    on_double(|| {
        let alert = |settings: Settings| settings.heartbeat_timeout(Duration::from_secs(5));
        ranks_with(3, alert).expect_loss_of(2).on_processes(|group| {
            let error = suffer(&group, (2, "freeze in kernel"), exchange);
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]), "{error}");
            assert!(was_aborted());
            recover(group, &[0, 1]);
        });
    });
}

#[test]
fn a_rank_that_dies_while_nccl_starts_is_named() {
    on_double(|| {
        ranks(3).expect_loss_of(1).on_processes(|group| {
            let error = suffer(&group, (1, "die in start"), ProcessGroup::duplicate);
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]), "{error}");
            recover(group, &[0, 2]);
        });
    });
}

#[test]
fn a_start_that_fails_on_one_rank_fails_on_all_and_frees_the_card() {
    on_double(|| {
        let brief = |settings: Settings| settings.connect_timeout(Duration::from_secs(6));
        ranks_with(3, brief).on_processes(|group| {
            for (fault, words) in [
                ("no memory", "cuMemAlloc_v2 failed with CUDA error 2, out of memory"),
                ("error in start", "the cable was cut"),
                ("stall in start", "NCCL's start-up did not finish within 6s"),
            ] {
                let error = suffer(&group, (2, fault), ProcessGroup::duplicate);
                assert_says(error, &["opening the nccl backend", words]);
                assert_eq!(sum(&group).unwrap(), [0b111]);
            }
        });
    });
}

#[test]
fn ranks_that_share_a_card_are_told_so() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            set("cards", "2");
            let error = group.duplicate().unwrap_err();
            assert_says(error, &["on card", "Multiple Ranks are using the same GPU"]);
        });
    });
}

#[test]
fn another_thread_can_abort_a_call() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            set("fault", "stall in kernel");
            journal();
            let call = group.all_reduce_async(vec![1_u8], ReduceOp::Sum);
            if group.rank() == 1 {
                while !journal().iter().any(|call| call.starts_with("download")) {
                    std::thread::sleep(Duration::from_millis(5));
                }
                group.abort("it has had enough");
            }
            assert_says(call.wait().unwrap_err(), &["rank 1 aborted the group: it has had enough"]);
            assert!(was_aborted() || group.rank() != 1);
        });
    });
}
