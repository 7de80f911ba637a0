use std::time::Duration;

use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp};
use burnring_group::{ProcessGroup, Settings};
use burnring_testkit::Ranks;

use crate::framework::{Card, started, sum};
use crate::harness::{assert_says, journal, on_double, ranks, ranks_with, set};

fn exchange(group: &ProcessGroup, card: &Card) -> CommResult<u32> {
    let parts = group.all_to_all(vec![card.upload([7_u8; 5].into()); group.world_size()])?;
    group
        .barrier()
        .map(|()| parts.iter().flat_map(|it| Vec::from_iter(it.download().iter::<u32>())).sum())
}

/// Makes `call` while rank `victim` has `fault`, and returns the error that it must give.
fn suffer(
    group: &ProcessGroup,
    (victim, fault): (usize, &str),
    call: fn(&ProcessGroup, &Card) -> CommResult<u32>,
) -> CommError {
    let card = Card::of(group);
    set("fault", if group.rank() == victim { fault } else { "" });
    let error = call(group, &card).unwrap_err();
    // The aborted work has ended before the next test of the card begins.
    group.synchronize().ok();
    set("fault", "");
    error
}

/// Shrinks `group`, which makes a new communicator, and checks that it has the job's `survivors`.
fn recover(group: ProcessGroup, survivors: &[usize]) -> ProcessGroup {
    let shrunk = group.shrink().unwrap();
    drop(group);
    let all = sum(&shrunk, &Card::of(&shrunk)).unwrap();
    assert_eq!(all, survivors.iter().map(|rank| 1 << rank).sum::<u32>());
    let (calls, start) =
        (journal(), format!("ncclCommInitRankConfig {}/{}", shrunk.rank(), survivors.len()));
    assert!(calls.iter().any(|call| call.starts_with(&start)), "{calls:?}");
    shrunk
}

fn was_aborted() -> bool {
    journal().iter().any(|call| call == "ncclCommAbort")
}

#[test]
fn an_error_that_nccl_reports_reaches_every_rank_and_shrink_rebuilds() {
    on_double(|| {
        ranks(3).on_processes(|mut group| {
            let card = started(&group);
            for (fault, words) in [
                ("error in launch", "the cable was cut"),
                ("error in kernel", "the cable was cut"),
                ("error and exit in kernel", "the cable was cut"),
                ("refuse", "ncclAllReduce failed with an invalid argument: the double refuses"),
            ] {
                let error = suffer(&group, (1, fault), sum);

                assert_eq!(
                    (error.kind(), error.ranks()),
                    (ErrorKind::Backend, &[1][..]),
                    "{error}"
                );
                assert_says(&error, &["rank 1", words]);
                assert_says(sum(&group, &card).unwrap_err(), &[words]);
                group = recover(group, &[0, 1, 2]);
            }
        });
    });
}

#[test]
fn a_refused_send_leaves_no_group_of_calls_open() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let card = started(&group);
            assert_says(suffer(&group, (2, "refuse"), exchange), &["ncclSend", "refuses"]);
            assert_eq!(exchange(&recover(group, &[0, 1, 2]), &card).unwrap(), 7 * 5 * 3);
        });
    });
}

#[test]
fn work_that_never_ends_is_aborted_at_the_deadline() {
    on_double(|| {
        let brief = |settings: Settings| settings.timeout(Duration::from_secs(4));
        ranks_with(3, brief).on_processes(|mut group| {
            started(&group);
            for fault in ["stall in launch", "stall in kernel"] {
                let error = suffer(&group, (0, fault), sum);
                assert_says(error, &["all_reduce at", "did not finish it within 4s"]);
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
            started(&group);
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
            started(&group);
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
            let error = suffer(&group, (1, "die in start"), sum);
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]), "{error}");
            recover(group, &[0, 2]);
        });
    });
}

const FAILED_STARTS: [(&str, &str); 4] = [
    ("error in start", "the cable was cut"),
    ("stall in start", "NCCL's start-up did not finish within 6s"),
    ("stall in kernel", "NCCL's first sum did not finish within 6s"),
    ("drop a rank", "NCCL's first sum is wrong"),
];

#[test]
fn a_start_that_fails_on_one_rank_fails_on_all_and_frees_the_card() {
    on_double(|| {
        let brief = |settings: Settings| settings.connect_timeout(Duration::from_secs(6));
        ranks_with(3, brief).on_processes(|group| {
            for (fault, words) in FAILED_STARTS {
                let error = suffer(&group.duplicate().unwrap(), (2, fault), sum);
                assert_says(error, &["cannot start on CUDA card", words]);
                assert_eq!(sum(&group, &Card::of(&group)).unwrap(), 0b111);
            }
        });
    });
}

#[test]
fn with_nothing_set_such_a_start_leaves_the_host_path() {
    on_double(|| {
        let ranks = Ranks::new(3).configure(|_, it| it.connect_timeout(Duration::from_secs(6)));
        ranks.on_processes(|group| {
            for (fault, _) in FAILED_STARTS {
                let (group, card) = (group.duplicate().unwrap(), Card::of(&group));
                set("fault", if group.rank() == 2 { fault } else { "" });
                assert_eq!([(); 2].map(|()| sum(&group, &card).unwrap()), [0b111; 2]);
                assert_eq!(group.card_backend(), None);
            }
        });
    });
}

#[test]
fn ranks_that_share_a_card_are_told_so() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            set("cards", "1");
            let error = sum(&group, &Card::of(&group)).unwrap_err();
            assert_says(
                error,
                &["CUDA card 0", "Multiple Ranks are using the same GPU", "--gpus-per-task"],
            );
        });
    });
}

/// The double ends the process if the watchdog calls the driver.
#[test]
fn the_watchdog_aborts_work_that_no_call_waits_for_and_its_result_is_nan() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let (card, other) = (started(&group), group.duplicate().unwrap());
            set("fault", "stall in kernel");
            let sum = group.all_reduce(card.upload([1.0_f32; 300].into()), ReduceOp::Sum).unwrap();
            other.barrier().unwrap();
            if group.rank() == 1 {
                group.abort("it has had enough");
            }
            assert!(sum.download().iter::<f32>().all(f32::is_nan));
            assert_says(
                group.synchronize().unwrap_err(),
                &["rank 1 aborted the group: it has had enough"],
            );
            assert!(was_aborted());
        });
    });
}
