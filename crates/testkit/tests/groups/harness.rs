//! The harness must fail when a rank does.

use std::time::Duration;

use burnring_testkit::{Ranks, on_processes, on_threads};

#[test]
#[should_panic(expected = "rank 2 panicked: the first to go wrong")]
fn the_panic_of_a_thread_fails_the_test_and_is_not_hidden_by_those_that_follow() {
    on_threads(3, |group| {
        assert!(group.rank() != 2, "the first to go wrong");
        group.barrier().unwrap();
    });
}

#[test]
#[should_panic(expected = "rank 1 failed")]
fn a_process_that_exits_early_fails_the_test() {
    on_processes(2, |group| {
        if group.rank() == 1 {
            std::process::exit(0);
        }
    });
}

#[test]
#[should_panic(expected = "hung for 2s")]
fn a_process_that_hangs_fails_the_test() {
    Ranks::new(1)
        .deadline(Duration::from_secs(2))
        .on_processes(|_| std::thread::sleep(Duration::from_secs(600)));
}
