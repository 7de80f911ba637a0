//! Collectives that stay on the card, on the simulated one.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use burnring_core::{CommError, CommResult, Counters, ErrorKind, ReduceOp};
use burnring_group::{DType, ProcessGroup, TensorData};
use burnring_testkit::card::{Safeguard, SimulatedCard, SimulatedTensor};
use burnring_testkit::{Ranks, conformance, on_threads};

const DTYPES: &[DType] = &[DType::F32, DType::BF16, DType::I64];

fn check(group: &ProcessGroup, card: &SimulatedCard) {
    conformance::check_card(group, DTYPES, |data| card.upload(data), |it| it.download());
}

fn check_packed(group: &ProcessGroup, card: &SimulatedCard) {
    let download = |tensor: SimulatedTensor| tensor.download();
    conformance::check_device_memory(group, card, DTYPES, |data| card.upload(data), download);
}

fn own(group: &ProcessGroup, card: &SimulatedCard) -> SimulatedTensor {
    card.upload([group.job_ranks()[group.rank()] as f32 + 1.0; 3].into())
}

fn sum(group: &ProcessGroup, card: &SimulatedCard) -> CommResult<SimulatedTensor> {
    group.all_reduce(own(group, card), ReduceOp::Sum)
}

fn ranks_with(
    count: usize,
    change: fn(burnring_group::Settings) -> burnring_group::Settings,
) -> Ranks {
    SimulatedCard::register_backend();
    Ranks::new(count).configure(move |_, settings| change(settings.backend(SimulatedCard::API)))
}

#[test]
fn every_collective_is_right_with_no_byte_through_the_host() {
    for count in 1..=4 {
        SimulatedCard::ranks(count).on_processes(|group| {
            let card = SimulatedCard::new();
            check(&group, &card);
            check_packed(&group, &card);
        });
    }
}

#[test]
fn payloads_in_host_memory_conform_beside_a_card_backend() {
    SimulatedCard::ranks(3).on_threads(|group| conformance::check_group(&group));
}

#[test]
fn with_no_card_backend_a_tensor_crosses_once_each_way() {
    on_threads(3, |group| {
        let card = SimulatedCard::new();
        check_packed(&group, &card);
        let input = own(&group, &card);
        let (sum, counted) = Counters::during(|| group.all_reduce(input, ReduceOp::Sum).unwrap());
        assert_eq!((counted.host_bytes, counted.blocking_reads, counted.rounds), (24, 1, 1));
        assert_eq!((sum.download(), group.card_backend()), ([6.0_f32; 3].into(), None));
    });
}

#[test]
fn the_suite_finds_a_wrong_value_when_any_one_safeguard_is_taken_out() {
    for &safeguard in Safeguard::ALL {
        let job = || {
            SimulatedCard::ranks(3)
                .on_threads(|group| check(&group, &SimulatedCard::without(safeguard)))
        };
        let panic =
            catch_unwind(AssertUnwindSafe(job)).expect_err(&format!("{safeguard:?} is not needed"));
        let text = panic.downcast_ref::<String>().unwrap();
        assert!(text.contains("is wrong"), "{safeguard:?}: {text}");
    }
}

#[test]
fn groups_that_overlap_in_a_ring_can_be_used_from_their_own_threads() {
    SimulatedCard::ranks(3).on_processes(|group| {
        let (card, lists): (_, [&[usize]; 4]) =
            (SimulatedCard::new(), [&[0, 1], &[1, 2], &[2, 0], &[2, 1, 0]]);
        std::thread::scope(|scope| {
            for members in lists.into_iter().filter(|list| list.contains(&group.rank())) {
                let (group, card) = (&group, &card);
                scope.spawn(move || {
                    let part = group.subgroup(members).unwrap();
                    let expected = members.iter().map(|rank| *rank as f32 + 1.0).sum::<f32>();
                    for _ in 0..60 {
                        assert_eq!(sum(&part, card).unwrap().download(), [expected; 3].into());
                    }
                });
            }
        });
        group.barrier().unwrap();
    });
}

/// Long enough to stay on the card in a message.
const LONG: usize = 20_000;

fn long(card: &SimulatedCard) -> SimulatedTensor {
    card.upload(TensorData::new(vec![3.0_f32; LONG], [LONG]))
}

#[test]
fn a_short_message_outlives_its_sender_and_a_long_one_fits_a_slice() {
    SimulatedCard::ranks(3).on_threads(|group| {
        let card = SimulatedCard::new();
        match group.rank() {
            1 => return group.send_to(own(&group, &card), 0, 0).unwrap(),
            2 => return group.send_to(long(&card), 0, 0).unwrap(),
            _ => assert_eq!(
                group.store().get_from(1, "never set").unwrap_err().kind(),
                ErrorKind::RankLost
            ),
        }
        let short: SimulatedTensor = group.recv_from_on(1, 0, &card).unwrap();
        assert_eq!(short.download(), [2.0_f32; 3].into());

        let mut values = vec![0.0_f32; LONG];
        assert_eq!(
            group.recv_slice(&mut values[1..], 2, 0).unwrap_err().kind(),
            ErrorKind::Mismatch
        );
        group.recv_slice(&mut values, 2, 0).unwrap();
        assert!(values.iter().all(|value| *value == 3.0));
    });
}

#[test]
fn with_no_card_backend_messages_keep_their_order_while_a_tensor_is_read() {
    on_threads(2, |group| {
        let card = SimulatedCard::new();
        if group.rank() == 0 {
            let first = own(&group, &card);
            let (sent, counted) = Counters::during(|| group.send_to_async(first, 1, 0));
            assert_eq!(counted, Counters::default());
            group.send_to(vec![7.0_f32], 1, 0).unwrap();
            assert_eq!(Counters::during(|| sent.wait().unwrap()).1.host_bytes, 12);
        } else {
            group.set_device(card.clone());
            let first: SimulatedTensor = group.recv_from(0, 0).unwrap();
            assert!(format!("{first:?}").ends_with(&card.id().to_string()));
            assert_eq!(first.download(), [1.0_f32; 3].into());
            assert_eq!(group.recv_from::<TensorData>(0, 0).unwrap(), [7.0_f32].into());
        }
    });
}

#[test]
fn an_abort_releases_a_send_that_waits_for_its_receiver() {
    SimulatedCard::ranks(3).on_threads(|group| {
        let sent =
            (group.rank() == 0).then(|| group.send_to_async(long(&SimulatedCard::new()), 2, 0));
        group.barrier().ok();
        if group.rank() == 1 {
            group.abort("it has had enough");
        }
        let error =
            sent.map_or_else(|| group.recv_from::<Vec<u8>>(0, 9).map(drop), |sent| sent.wait());
        assert!(error.unwrap_err().to_string().contains("it has had enough"));
    });
}

/// The victim's part of the last call is queued behind work that its card never gets to.
#[cfg(unix)]
fn lose_a_rank_with_work_queued(
    group: &ProcessGroup,
    signal: rustix::process::Signal,
) -> CommError {
    let (card, victim) = (SimulatedCard::new(), 1);
    assert_eq!(sum(group, &card).unwrap().download(), [6.0_f32; 3].into());
    let (stuck, other) = (burnring_testkit::card::Stream::new(&card), group.duplicate().unwrap());
    if group.rank() == victim {
        stuck.launch([&[], &[]], |_| {
            loop {
                std::thread::park()
            }
        });
        card.wait_event(stuck.record());
    }
    let queued = sum(group, &card).expect("the call returns before the card has run it");
    other.barrier().ok();
    if group.rank() == victim {
        rustix::process::kill_process(rustix::process::getpid(), signal).unwrap();
    }

    // Nobody is in a call, so only the watchdog can end this read.
    assert!(queued.download().iter::<f32>().all(f32::is_nan));
    let error = group.synchronize().unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[victim][..]), "{error}");
    assert_eq!(sum(group, &card).unwrap_err().ranks(), [victim]);
    assert_eq!(sum(&group.shrink().unwrap(), &card).unwrap().download(), [4.0_f32; 3].into());
    error
}

#[test]
#[cfg(unix)]
fn a_rank_that_is_killed_with_work_queued_is_named_and_the_others_go_on() {
    SimulatedCard::ranks(3).expect_loss_of(1).on_processes(|group| {
        let error = lose_a_rank_with_work_queued(&group, rustix::process::Signal::KILL);
        assert!(error.to_string().contains("rank 1 died"), "{error}");
    });
}

#[test]
#[cfg(unix)]
fn a_rank_that_freezes_with_work_queued_is_named_and_the_others_go_on() {
    let ranks = ranks_with(3, |settings| settings.heartbeat_timeout(Duration::from_secs(5)));
    ranks.expect_loss_of(1).on_processes(|group| {
        let error = lose_a_rank_with_work_queued(&group, rustix::process::Signal::STOP);
        assert!(error.to_string().contains("rank 1 was silent"), "{error}");
    });
}
