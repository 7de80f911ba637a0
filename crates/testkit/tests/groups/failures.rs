use std::time::Duration;

use burnring_core::{CommError, ErrorKind, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_testkit::{Ranks, on_threads};

use crate::{TRANSPORTS, over};

#[track_caller]
fn assert_names(error: &CommError, kind: ErrorKind, rank: usize, words: &str) {
    assert_eq!((error.kind(), error.ranks()), (kind, &[rank][..]), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

fn reduce_until_it_fails(group: &ProcessGroup) -> CommError {
    let mut values = vec![0.0_f32; 3 << 20];
    let mut results = (0..1_000_000).map(|_| group.all_reduce_in_place(&mut values, ReduceOp::Sum));
    results.find_map(Result::err).expect("a failure")
}

#[cfg(unix)]
fn signal_self_soon(signal: rustix::process::Signal) {
    std::thread::spawn(move || {
        std::thread::sleep(Duration::from_millis(100));
        rustix::process::kill_process(rustix::process::getpid(), signal).unwrap();
    });
}

#[test]
#[cfg(unix)]
fn a_rank_killed_in_mid_collective_is_named_on_every_survivor() {
    for (transport, victim) in TRANSPORTS.iter().zip([0, 3]) {
        over(transport, 5).expect_loss_of(victim).on_processes(|group| {
            if group.rank() == victim {
                signal_self_soon(rustix::process::Signal::KILL);
            }
            let words = format!("rank {victim} died");
            assert_names(&reduce_until_it_fails(&group), ErrorKind::RankLost, victim, &words);
            assert_names(
                &group.barrier_async().wait().unwrap_err(),
                ErrorKind::RankLost,
                victim,
                &words,
            );
        });
    }
}

#[test]
#[cfg(unix)]
fn a_frozen_rank_is_named_and_the_survivors_can_still_talk() {
    for transport in TRANSPORTS {
        let ranks = Ranks::new(4).expect_loss_of(1).configure(|_, settings| {
            settings.transport(*transport).heartbeat_timeout(Duration::from_secs(4))
        });
        ranks.on_processes(|group| {
            if group.rank() == 1 {
                signal_self_soon(rustix::process::Signal::STOP);
            }
            assert_names(
                &reduce_until_it_fails(&group),
                ErrorKind::RankLost,
                1,
                "frozen or cut off",
            );

            // Frames that were half sent when the call failed must not spoil the links.
            let survivors = group.subgroup(&[0, 2, 3]).unwrap();
            let sum =
                survivors.all_reduce(vec![group.rank() as u32; 1 << 20], ReduceOp::Sum).unwrap();
            assert!(sum == vec![5; 1 << 20]);
        });
    }
}

#[test]
fn a_rank_that_leaves_is_named_even_while_another_is_busy() {
    // With 9 ranks, some wait for the busy rank and never for the one that left.
    let done = std::sync::Barrier::new(8);
    on_threads(9, |group| {
        if group.rank() == 5 {
            return std::thread::sleep(Duration::from_millis(200));
        }
        if group.rank() != 0 {
            let queued = [group.barrier_async(), group.barrier_async()];
            for call in queued {
                assert_names(
                    &call.wait().unwrap_err(),
                    ErrorKind::RankLost,
                    5,
                    "rank 5 left the job",
                );
            }
        }
        done.wait();
    });
}

#[test]
fn a_rank_that_is_done_may_exit_while_the_others_finish() {
    for transport in TRANSPORTS {
        over(transport, 5).expect_loss_of(0).on_processes(|group| {
            let gathered = group.gather(vec![group.rank() as u8; 3 << 20], 4).unwrap();
            if group.rank() == 0 {
                std::process::exit(0);
            }
            assert!(
                gathered
                    .is_none_or(|all| (0..5).all(|rank| all[rank] == vec![rank as u8; 3 << 20]))
            );
        });
    }
}

#[test]
fn a_timeout_names_the_rank_that_never_called() {
    let done = std::sync::Barrier::new(3);
    Ranks::new(3).configure(|_, settings| settings.timeout(Duration::from_secs(1))).on_threads(
        |group| {
            if group.rank() != 1 {
                assert_names(
                    &group.barrier().unwrap_err(),
                    ErrorKind::Timeout,
                    1,
                    "BURNRING_TIMEOUT",
                );
            }
            done.wait();
        },
    );
}

#[test]
fn the_others_outwait_the_timeout_for_the_main_rank() {
    let order = std::sync::Mutex::new(Vec::new());
    Ranks::new(3).configure(|_, settings| settings.timeout(Duration::from_secs(2))).on_threads(
        |group| {
            let slowly = || {
                std::thread::sleep(Duration::from_millis(2500 * u64::from(group.rank() == 0)));
                order.lock().unwrap().push(group.rank().min(1));
            };
            assert_eq!(group.on_main(slowly).unwrap().is_some(), group.rank() == 0);
            assert_eq!(group.on_local_main(|| 7).unwrap(), (group.rank() == 0).then_some(7));
            group.main_first(slowly).unwrap();
        },
    );
    assert_eq!(order.into_inner().unwrap(), [0, 0, 1, 1]);
}

#[test]
fn the_wait_for_the_main_rank_ends_when_it_panics() {
    Ranks::new(3).expect_loss_of(0).on_processes(|group| {
        let error = group.on_main(|| panic!("the download failed")).unwrap_err();
        assert_names(&error, ErrorKind::RankLost, 0, "on_main");
    });
}

#[test]
fn an_abort_reaches_every_rank_and_spares_other_groups() {
    on_threads(3, |group| {
        let doomed = group.duplicate().unwrap();
        let waiting = doomed.recv_from_async::<Vec<u8>>(0, 0);
        group.barrier().unwrap();
        if group.rank() == 2 {
            doomed.abort("the loss is NaN");
        }
        assert_names(&doomed.barrier().unwrap_err(), ErrorKind::Aborted, 2, "the loss is NaN");
        assert_names(&waiting.wait().unwrap_err(), ErrorKind::Aborted, 2, "the loss is NaN");
        group.barrier().unwrap();
    });
}

#[test]
fn a_subgroup_numbers_a_lost_rank_both_ways_and_outlives_a_stranger() {
    on_threads(4, |group| {
        if group.rank() == 0 {
            return;
        }
        let three = group.subgroup(&[3, 2, 1]).unwrap();
        assert_names(&group.barrier().unwrap_err(), ErrorKind::RankLost, 0, "rank 0 left");
        three.barrier().unwrap();
        if group.rank() != 3 {
            assert_names(
                &three.barrier().unwrap_err(),
                ErrorKind::RankLost,
                0,
                "rank 0 (rank 3 of the job)",
            );
        }
    });
}

#[test]
fn a_program_may_end_with_long_work_on_the_main_rank() {
    for transport in TRANSPORTS {
        over(transport, 9).on_threads(|group| {
            group.on_main(|| std::thread::sleep(Duration::from_millis(3200))).unwrap();
        });
    }
}

#[test]
fn the_main_rank_does_not_wait_for_ever_for_a_rank_that_never_calls() {
    let done = std::sync::Barrier::new(3);
    Ranks::new(3).configure(|_, settings| settings.timeout(Duration::from_secs(1))).on_threads(
        |group| {
            if group.rank() != 2 {
                assert_names(&group.on_main(|| ()).unwrap_err(), ErrorKind::Timeout, 2, "on_main");
            }
            done.wait();
        },
    );
}

#[test]
fn other_traffic_does_not_put_a_timeout_off() {
    Ranks::new(2).configure(|_, settings| settings.timeout(Duration::from_secs(1))).on_threads(
        |group| {
            let side = group.duplicate().unwrap();
            if group.rank() == 0 {
                return assert_names(
                    &group.recv_from::<Vec<u8>>(1, 0).unwrap_err(),
                    ErrorKind::Timeout,
                    1,
                    "rank 1 did not",
                );
            }
            let chatter = (0..6000).find(|_| {
                std::thread::sleep(Duration::from_millis(10));
                side.send_to(vec![0_u8], 0, 0).is_err()
            });
            assert!(chatter.is_some(), "rank 0 waited for as long as anything arrived");
        },
    );
}

#[test]
fn an_abort_frees_the_call_that_is_under_way_on_its_own_rank() {
    let done = std::sync::Barrier::new(2);
    on_threads(2, |group| {
        if group.rank() == 0 {
            let stuck = group.barrier_async();
            assert!(!stuck.wait_for(Duration::from_millis(200)));
            group.abort("the watchdog barked");
            assert!(stuck.wait_for(Duration::from_secs(60)));
            assert_names(&stuck.wait().unwrap_err(), ErrorKind::Aborted, 0, "the watchdog barked");
        }
        done.wait();
    });
}
