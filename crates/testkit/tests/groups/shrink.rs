//! Survivors on one host.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use burnring_core::{CommError, ErrorKind, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_testkit::{Ranks, on_threads};
use rustix::process::{Pid, Signal, getpid, kill_process};
use rustix::time::{ClockId, clock_gettime};

use crate::{TRANSPORTS, over};

/// Checks that `group` is these ranks of the job, in order, and that it works.
#[track_caller]
pub(crate) fn assert_works(group: &ProcessGroup, job_ranks: &[usize]) {
    assert_eq!(group.job_ranks(), job_ranks);
    let own = job_ranks[group.rank()];
    let sum = group.all_reduce(vec![1_u32 << own; 1 << 18], ReduceOp::Sum).unwrap();
    assert!(sum == vec![job_ranks.iter().map(|rank| 1 << rank).sum::<u32>(); 1 << 18]);
    group.barrier().unwrap();
}

pub(crate) fn work_until_it_fails(group: &ProcessGroup) -> CommError {
    let mut values = vec![0.0_f32; 1 << 19];
    let mut results = (0..1_000_000).map(|_| group.all_reduce_in_place(&mut values, ReduceOp::Sum));
    results.find_map(Result::err).expect("a failure")
}

#[track_caller]
pub(crate) fn assert_no_quorum(group: &ProcessGroup, words: &str) {
    let error = group.shrink().unwrap_err();
    assert!(error.kind() == ErrorKind::NoQuorum && error.to_string().contains(words), "{error:?}");
}

fn die_after(delay: Duration) {
    std::thread::spawn(move || {
        sleep(delay);
        kill_process(getpid(), Signal::KILL).unwrap();
    });
}

fn pid_of(group: &ProcessGroup, rank: usize) -> i32 {
    group.all_gather_object(&getpid().as_raw_pid()).unwrap()[rank]
}

fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

#[test]
fn the_survivors_of_rank_0_go_on() {
    for transport in TRANSPORTS {
        over(transport, 4).expect_loss_of(0).on_processes(|group| {
            if group.rank() == 0 {
                die_after(Duration::from_millis(100));
            }
            assert_eq!(work_until_it_fails(&group).ranks(), [0]);
            assert_works(&group.shrink().unwrap(), &[1, 2, 3]);
        });
    }
}

#[test]
fn ranks_are_killed_in_turn_until_one_is_left() {
    let ranks = Ranks::new(4).expect_loss_of(0).expect_loss_of(1).expect_loss_of(3);
    ranks.on_processes(|mut group| {
        let (own, mut living) = (group.rank(), vec![0, 1, 2, 3]);
        for victim in [1, 0, 3] {
            if own == victim {
                die_after(Duration::from_millis(50));
            }
            work_until_it_fails(&group);
            living.retain(|rank| *rank != victim);
            group = group.shrink().unwrap();
            assert_works(&group, &living);
        }
    });
}

#[test]
fn a_second_rank_is_killed_at_any_moment_of_the_shrink() {
    for delay in [0, 100, 200, 400, 800, 1600, 3200].map(Duration::from_micros) {
        Ranks::new(5).expect_loss_of(0).expect_loss_of(3).on_processes(|mut group| {
            let own = group.rank();
            if own == 3 {
                die_after(Duration::from_millis(20));
            }
            while group.world_size() > 3 {
                work_until_it_fails(&group);
                if own == 0 {
                    die_after(delay);
                }
                group = group.shrink().unwrap();
            }
            assert_works(&group, &[1, 2, 4]);
        });
    }
}

#[test]
fn a_frozen_rank_loses_when_it_wakes_even_if_the_others_have_exited() {
    let ranks = Ranks::new(3).configure(|_, it| it.heartbeat_timeout(Duration::from_secs(3)));
    ranks.on_processes(|group| {
        let frozen = pid_of(&group, 0);
        if group.rank() == 0 {
            signal(frozen, Signal::STOP);
        }
        let error = work_until_it_fails(&group);
        assert_eq!(error.ranks(), [0], "{error}");
        if group.rank() == 0 {
            return assert_no_quorum(&group, "it was stopped for 3s");
        }
        assert_works(&group.shrink().unwrap(), &[1, 2]);
        if group.rank() == 1 {
            let wake = ["-c", "sleep 1; kill -CONT $0", &frozen.to_string()];
            std::mem::forget(Command::new("sh").args(wake).spawn().unwrap());
        }
    });
}

#[test]
fn a_short_stall_costs_no_rank() {
    Ranks::new(3).on_processes(|group| {
        let stalled = pid_of(&group, 2);
        if group.rank() == 0 {
            signal(stalled, Signal::STOP);
            std::thread::spawn(move || {
                sleep(Duration::from_millis(700));
                signal(stalled, Signal::CONT);
            });
        }
        assert_works(&group.shrink().unwrap(), &[0, 1, 2]);
    });
}

#[test]
fn a_slow_survivor_is_waited_for_with_no_busy_loop() {
    let busy = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let ranks = Ranks::new(4).configure(|_, it| it.heartbeat_timeout(Duration::from_secs(3)));
    ranks.on_processes(|group| {
        match group.rank() {
            1 => return,
            2 => sleep(Duration::from_secs(5)),
            _ => {}
        }
        let (start, before) = (Instant::now(), busy());
        let survivors = group.shrink().unwrap();
        let (waited, used) = (start.elapsed(), busy() - before);
        assert!(group.rank() == 2 || used < waited / 10, "{used:?} of CPU in {waited:?}");
        assert_works(&survivors, &[0, 2, 3]);
    });
}

#[test]
fn a_rank_that_never_calls_is_left_behind_at_the_timeout() {
    let gone_on = std::sync::Barrier::new(3);
    Ranks::new(3).configure(|_, it| it.timeout(Duration::from_secs(3))).on_threads(|group| {
        if group.rank() != 0 {
            assert_works(&group.shrink().unwrap(), &[1, 2]);
        }
        gone_on.wait();
        if group.rank() == 0 {
            assert_no_quorum(&group, "ranks 1-2 went on without it");
        }
    });
}

#[test]
fn a_whole_group_ends_when_one_rank_shrinks_it_and_is_shrunk_only_once() {
    on_threads(3, |group| {
        let other = group.duplicate().unwrap();
        if group.rank() != 1 {
            let error = group.barrier().unwrap_err();
            assert!(error.to_string().contains("rank 1 began to shrink"), "{error}");
        }
        assert_works(&group.shrink().unwrap(), &[0, 1, 2]);
        assert_eq!(group.shrink().unwrap_err().kind(), ErrorKind::InvalidCall);
        assert_works(&other, &[0, 1, 2]);
    });
}

#[test]
fn a_subgroup_shrinks_in_its_own_order() {
    on_threads(4, |group| {
        let reversed = group.subgroup(&[3, 2, 1, 0]).unwrap();
        if group.rank() != 2 {
            assert_works(&reversed.shrink().unwrap(), &[3, 1, 0]);
        }
    });
}
