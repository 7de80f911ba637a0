//! Connections between hosts that drop and come back, and hosts that are far apart.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use burnring_core::{ErrorKind, ReduceOp};
use burnring_group::ProcessGroup;
use rustix::process::{Signal, getpid, kill_process};
use xtask::Hosts;

use crate::hosts::{OnHosts, THREE_HOSTS, connections_to, reset_connections, run};
use crate::shrink::{assert_works, work_until_it_fails};

/// Uses the data links and the control connections, with values that no other place or round has.
fn check_round(group: &ProcessGroup, round: usize, len: usize) {
    let (rank, size) = (group.rank(), group.world_size());
    let of = |rank: usize| (0..len).map(move |at| (at * 7 + round) as u32 + (1 << (24 + rank)));
    let sum = group.all_reduce(Vec::from_iter(of(rank)), ReduceOp::Sum).unwrap();
    let ranks = (0..size).map(|rank| 1 << (24 + rank)).sum::<u32>();
    assert!(sum.into_iter().eq((0..len).map(|at| (size * (at * 7 + round)) as u32 + ranks)));

    let entry = |rank| Vec::from_iter(of(rank).take(2000).flat_map(u32::to_le_bytes));
    let (store, next) = (group.store(), (rank + 1) % size);
    store.set(&format!("{round} {rank}"), entry(rank)).unwrap();
    assert!(store.get(&format!("{round} {next}")).unwrap() == entry(next));
}

/// All ranks work while `culprit` makes `trouble`, and a little longer.
fn work_through(group: &ProcessGroup, culprit: usize, trouble: impl FnOnce() + Send) {
    let is_over = AtomicBool::new(group.rank() != culprit);
    thread::scope(|scope| {
        if group.rank() == culprit {
            scope.spawn(|| {
                trouble();
                is_over.store(true, Ordering::SeqCst);
            });
        }
        let last = (0..2000).find(|round| {
            check_round(group, *round, [1 << 19, 100, 50_000][round % 3]);
            let is_over = vec![u8::from(is_over.load(Ordering::SeqCst))];
            group.all_reduce(is_over, ReduceOp::Min).unwrap() == [1]
        });
        check_round(group, last.expect("the trouble ends") + 1, 1 << 20);
    });
    group.barrier().unwrap();
}

/// Rank 1 calls one of its peers, and is called by the other.
fn survive_resets(group: ProcessGroup) {
    work_through(&group, 1, || {
        let resets = (0..12).map(|_| {
            sleep(Duration::from_millis(250));
            reset_connections()
        });
        assert!(resets.sum::<usize>() > 4, "no connection was reset twice");
    });
}

#[test]
fn resets_in_the_middle_of_calls_lose_nothing() {
    THREE_HOSTS.run(survive_resets);
}

#[test]
fn nor_do_they_in_the_clear() {
    OnHosts { variables: "BURNRING_ENCRYPTION=off", ..THREE_HOSTS }.run(survive_resets);
}

#[test]
fn an_outage_that_ends_every_connection_loses_nothing() {
    THREE_HOSTS.run(|group| {
        work_through(&group, 1, || {
            run("ip rule add to 10.77.0.0/24 blackhole");
            assert_eq!(reset_connections(), 4);
            sleep(Duration::from_secs(4));
            run("ip rule del to 10.77.0.0/24 blackhole");
        });
    });
}

/// As when a router forgets a connection. No end is told.
#[test]
fn connections_that_fall_silent_for_good_are_replaced() {
    OnHosts { variables: "BURNRING_HEARTBEAT_TIMEOUT=15", ..THREE_HOSTS }.run(|group| {
        work_through(&group, 1, || {
            let ([control, _], [_, data]) = (connections_to(0), connections_to(2));
            for connection in [control, data] {
                run(&format!("ip rule add {connection} blackhole"));
            }
        });
    });
}

#[test]
fn a_rank_that_makes_no_call_sends_again_what_was_lost() {
    THREE_HOSTS.run(|group| {
        let values = Vec::from_iter(0..1000_u32);
        let store = group.store();
        match group.rank() {
            1 => {
                let links = [0, 2].map(|host| connections_to(host)[1].clone());
                links.iter().for_each(|link| drop(run(&format!("ip rule add {link} blackhole"))));
                [0, 2].into_iter().for_each(|to| group.send_to(values.clone(), to, 0).unwrap());
                reset_connections();
                ["0", "2"].into_iter().for_each(|key| drop(store.get(key).unwrap()));
            }
            rank => {
                assert!(group.recv_from::<Vec<u32>>(1, 0).unwrap() == values);
                store.set(&rank.to_string(), "received").unwrap();
            }
        }
        group.barrier().unwrap();
    });
}

/// The test would end before the heartbeat timeout does.
#[test]
fn a_killed_rank_is_not_waited_for() {
    let variables = "BURNRING_HEARTBEAT_TIMEOUT=1000";
    OnHosts { variables, casualty: Some(1), ..THREE_HOSTS }.run(|group| {
        if group.rank() == 1 {
            let ready = ["0", "2"].map(|key| group.store().get(key).is_ok());
            assert_eq!(ready, [true; 2]);
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        group.store().set(&group.rank().to_string(), "ready").unwrap();
        let error = work_until_it_fails(&group);
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]), "{error}");
        assert!(error.to_string().contains("rank 1 died"), "{error}");
        assert_works(&group.shrink().unwrap(), &[0, 2]);
    });
}

/// Its last bytes are then in its kernel, which discards them if anything arrives on that connection.
#[test]
fn a_rank_that_has_done_its_part_may_exit_at_once_on_a_slow_link() {
    let slow = |count| Hosts::new(count).inspect(|hosts| hosts.limit_rate(20_000_000).unwrap());
    OnHosts { casualty: Some(0), ..THREE_HOSTS }.run_on(slow, |group| {
        let sent = Vec::from_iter(0..400_000_u32);
        let mut values = if group.rank() == 0 { sent.clone() } else { vec![0; sent.len()] };
        group.broadcast_in_place(&mut values, 0).unwrap();
        if group.rank() == 0 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        assert!(values == sent);
    });
}

#[test]
fn distant_hosts_get_the_right_values_through_a_reset() {
    let distant = |count| Hosts::with_round_trip(count, Duration::from_millis(40));
    OnHosts { placement: &[0, 0, 1, 2], ..THREE_HOSTS }.run_on(distant, |group| {
        check_round(&group, 5000, 9_000_001);
        work_through(&group, 2, || {
            sleep(Duration::from_millis(300));
            assert_eq!(reset_connections(), 6);
        });
    });
}
