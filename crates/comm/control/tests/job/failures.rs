//! Real processes that are killed, stopped or numerous.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::free_ports;
use crate::worker::{Process, work_if_worker};

/// Rank 0 starts last.
fn start(world_size: usize, variables: &str) -> Vec<Process> {
    work_if_worker();
    let shared = format!("WORLD_SIZE={world_size} MASTER_PORT={} {variables}", free_ports(1));
    let start = |rank| Process::plain(&format!("RANK={rank} {shared}"));
    let mut ranks: Vec<_> = (0..world_size).rev().map(start).collect();
    ranks.reverse();
    for (rank, process) in ranks.iter_mut().enumerate() {
        assert_eq!(process.joined()["rank"], rank.to_string());
    }
    ranks
}

#[test]
fn sixty_four_processes_form_a_job_on_loopback() {
    let mut ranks = start(64, "BURNRING_TOKEN=secret");
    for process in [&ranks[0], &ranks[63]] {
        let listeners = process.listeners();
        assert!(matches!(listeners[..], [only] if only.ip().is_loopback()), "{listeners:?}");
    }
    assert!(ranks.iter_mut().all(Process::succeeds));
}

#[test]
fn survivors_name_a_killed_rank_0_and_go_on() {
    let mut ranks = start(3, "");
    ranks[0].signal(Signal::KILL);
    for (survivor, other) in [(1, 2), (2, 1)] {
        assert_eq!(ranks[survivor].next("departed"), "rank 0 died");
        assert_eq!(ranks[survivor].roll_call(), format!("[{other}]"));
    }
}

#[test]
fn a_short_stall_passes() {
    let mut ranks = start(3, "");
    ranks[1].signal(Signal::STOP);
    sleep(Duration::from_millis(500));
    ranks[1].signal(Signal::CONT);
    assert_eq!(ranks[0].roll_call(), "[1, 2]");
}

#[test]
fn a_frozen_rank_is_named_and_blames_itself_on_waking() {
    let mut ranks = start(3, "BURNRING_HEARTBEAT_TIMEOUT=3");
    ranks[1].signal(Signal::STOP);
    for survivor in [0, 2] {
        assert!(ranks[survivor].next("departed").starts_with("rank 1 was silent for 3s"));
    }
    assert_eq!(ranks[0].roll_call(), "[2]");
    // Long enough for the survivors to have closed their ends.
    sleep(Duration::from_secs(1));
    ranks[1].signal(Signal::CONT);
    for _ in 0..2 {
        assert!(ranks[1].next("departed").ends_with("gave up on this stopped rank"));
    }
    assert_eq!(ranks[1].roll_call(), "[]");
}

#[test]
fn a_job_that_is_suspended_as_a_whole_goes_on() {
    let mut ranks = start(3, "BURNRING_HEARTBEAT_TIMEOUT=3");
    ranks.iter().for_each(|process| process.signal(Signal::STOP));
    sleep(Duration::from_secs(4));
    for process in &ranks {
        process.signal(Signal::CONT);
        sleep(Duration::from_millis(100));
    }
    assert_eq!(ranks[0].roll_call(), "[1, 2]");
}

#[test]
fn a_low_limit_on_open_files_is_raised_or_reported() {
    work_if_worker();
    let shared = format!("WORLD_SIZE=8 MASTER_PORT={}", free_ports(1));
    let limited = |limit: &str, rank: usize| {
        let script = format!("ulimit {limit} && exec \"$@\"");
        Process::start(
            Command::new("sh").args(["-c", &script, "sh"]),
            &format!("RANK={rank} {shared}"),
        )
    };
    assert!(limited("-n 16", 0).next("error").contains("raise it with `ulimit -n"));
    let mut ranks: Vec<_> = (0..8).map(|rank| limited("-S -n 16", rank)).collect();
    assert!(ranks.iter_mut().all(Process::succeeds));
}

#[test]
fn a_rank_that_is_killed_while_the_others_gather_can_be_started_again() {
    work_if_worker();
    let port = free_ports(1);
    let start = |rank| Process::plain(&format!("RANK={rank} WORLD_SIZE=3 MASTER_PORT={port}"));
    let (rank_0, killed) = (start(0), start(1));
    sleep(Duration::from_millis(500));
    drop(killed);
    assert!([start(1), start(2), rank_0].iter_mut().all(Process::succeeds));
}
