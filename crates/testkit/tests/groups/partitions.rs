//! Survivors on hosts that are network namespaces. Each rank cuts or resets its own host's links.

use burnring_core::ErrorKind;
use burnring_group::ProcessGroup;
use xtask::Hosts;

use crate::hosts::{OnHosts, connections_to, reset_connections, run};
use crate::shrink::{assert_no_quorum, assert_works, work_until_it_fails};

fn on_four_hosts(test: impl FnOnce(ProcessGroup)) {
    on_hosts(&[0, 1, 2, 3], "auto", test);
}

fn on_hosts(placement: &[usize], transport: &str, test: impl FnOnce(ProcessGroup)) {
    let variables = &format!("BURNRING_HEARTBEAT_TIMEOUT=3 BURNRING_TRANSPORT={transport}");
    OnHosts { placement, variables, casualty: None }.run(test);
}

/// Drops all that this host sends to `hosts`, once the others are out of their last call.
fn cut_off(hosts: impl IntoIterator<Item = usize>) {
    std::thread::sleep(std::time::Duration::from_millis(500));
    for host in hosts {
        run(&format!("ip route add blackhole {}", Hosts::address(host)));
    }
}

/// Drops all that this host sends on one of its two connections to `host`, and on any new one.
fn cut_connection(host: usize, data: bool) {
    std::thread::sleep(std::time::Duration::from_millis(500));
    let spared = &connections_to(host)[usize::from(!data)];
    run(&format!("ip rule add pref 1 {spared} lookup main"));
    run(&format!("ip rule add pref 2 to {} blackhole", Hosts::address(host)));
}

fn partition(group: &ProcessGroup, winners: &[usize], words: &str) {
    let wins = |rank: usize| winners.contains(&rank);
    cut_off((0..4).filter(|rank| wins(*rank) != wins(group.rank())));
    assert_eq!(work_until_it_fails(group).kind(), ErrorKind::RankLost);
    match wins(group.rank()) {
        true => assert_works(&group.shrink().unwrap(), winners),
        false => assert_no_quorum(group, words),
    }
}

#[test]
fn of_two_halves_the_one_with_the_lowest_rank_goes_on() {
    on_four_hosts(|group| partition(&group, &[0, 3], "of the 4 ranks that may still be running"));
}

#[test]
fn three_go_on_without_rank_0() {
    on_four_hosts(|group| partition(&group, &[1, 2, 3], "ranks 1-3 cannot be reached"));
}

/// The link between ranks 0 and 1 is cut.
fn lose_one_end(group: &ProcessGroup) {
    let error = work_until_it_fails(group);
    let text = error.to_string();
    assert!(["rank 0", "rank 1", "cut off"].iter().all(|words| text.contains(words)), "{text}");
    match group.rank() {
        1 => assert_no_quorum(group, "rank 1 cannot go on"),
        _ => {
            let survivors = group.shrink().unwrap();
            assert_works(&survivors, &[0, 2, 3]);
            // That rank 1 once gave up on rank 0 has no bearing on a later failure.
            if group.rank() != 3 {
                assert_eq!(survivors.barrier().unwrap_err().ranks(), [2]);
                assert_works(&survivors.shrink().unwrap(), &[0, 2]);
            }
        }
    }
}

#[test]
fn a_cut_link_is_named_everywhere_and_costs_one_of_its_ends() {
    on_four_hosts(|group| {
        cut_off((0..2).filter(|other| group.rank() + other == 1));
        lose_one_end(&group);
    });
}

#[test]
fn so_is_a_cut_data_connection() {
    on_four_hosts(|group| {
        if group.rank() == 0 {
            cut_connection(1, true);
        }
        lose_one_end(&group);
    });
}

#[test]
fn so_is_a_control_connection_that_is_cut_in_one_direction() {
    on_four_hosts(|group| {
        if group.rank() == 0 {
            cut_connection(1, false);
        }
        lose_one_end(&group);
    });
}

/// Once all ranks are out of their last call, rank 0 resets every TCP connection of its host.
fn reset_first_host(group: &ProcessGroup) {
    group.store().set(&group.rank().to_string(), "ready").unwrap();
    if group.rank() == 0 {
        (0..group.world_size())
            .for_each(|rank| drop(group.store().get(&rank.to_string()).unwrap()));
        reset_connections();
    }
}

#[test]
fn resets_on_loopback_do_not_disturb_a_job_in_shared_memory() {
    on_hosts(&[0, 0, 0], "auto", |group| {
        reset_first_host(&group);
        assert_works(&group, &[0, 1, 2]);
        assert_works(&group.shrink().unwrap(), &[0, 1, 2]);
    });
}

#[test]
fn a_reset_on_loopback_is_no_exit() {
    on_hosts(&[0, 0], "tcp", |group| {
        reset_first_host(&group);
        let error = work_until_it_fails(&group).to_string();
        assert!(error.contains("cut off") && !error.contains("died"), "{error}");
        match group.rank() {
            0 => assert_works(&group.shrink().unwrap(), &[0]),
            _ => assert_no_quorum(&group, "rank 1 cannot go on"),
        }
    });
}

#[test]
fn of_two_hosts_whose_connections_are_reset_and_refused_one_goes_on() {
    OnHosts { placement: &[0, 0, 1, 1, 1], variables: "", casualty: None }.run(|group| {
        group.store().set(&group.rank().to_string(), "ready").unwrap();
        if let Some(host) = [0, 2].iter().position(|first| *first == group.rank()) {
            (0..5).for_each(|rank| drop(group.store().get(&rank.to_string()).unwrap()));
            // Time for the other host to have all five entries too.
            std::thread::sleep(std::time::Duration::from_secs(2));
            // Calls to the other host then end on this one, where nobody listens at that address.
            run(&format!("ip address add {} dev lo", Hosts::address(1 - host)));
            reset_connections();
        }
        let error = work_until_it_fails(&group).to_string();
        assert!(error.contains("was reset"), "{error}");
        match group.rank() {
            0 | 1 => assert_no_quorum(&group, "hung up, and no survivor saw an exit"),
            _ => assert_works(&group.shrink().unwrap(), &[2, 3, 4]),
        }
    });
}
