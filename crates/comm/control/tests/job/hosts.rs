//! Several hosts, which are network namespaces.

use std::net::IpAddr;
use std::process::Command;

use burnring_testkit::{find_or_skip, skip_unavailable};
use rustix::process::Signal;
use xtask::Hosts;

use crate::harness::eventually;
use crate::worker::{Process, work_if_worker};

const TOKEN: &str = "BURNRING_TOKEN=secret";

fn hosts(count: usize) -> Option<Hosts> {
    work_if_worker();
    Hosts::new(count).inspect_err(|why| skip_unavailable("several hosts", &why.to_string())).ok()
}

/// Starts rank `i` on host `placement[i]`.
fn start(hosts: &Hosts, placement: &[usize], variables: impl Fn(usize) -> String) -> Vec<Process> {
    let start = |(rank, host)| {
        let variables = format!("RANK={rank} WORLD_SIZE={} {}", placement.len(), variables(rank));
        Process::start(&mut hosts.command(host, "env"), &variables)
    };
    placement.iter().copied().enumerate().map(start).collect()
}

fn ip(hosts: &Hosts, host: usize, arguments: &str) {
    assert!(hosts.command(host, "ip").args(arguments.split(' ')).status().unwrap().success());
}

/// A wrapper whose program sees `file` in place of /etc/hosts.
fn with_names(hosts: &Hosts, host: usize, file: &tempfile::NamedTempFile) -> Command {
    let mut command = hosts.command(host, "unshare");
    let script = r#"mount --bind "$0" /etc/hosts && exec "$@""#;
    command.args(["--mount", "sh", "-c", script]).arg(file.path()).env("RESOLV_MULTI", "on");
    command
}

#[test]
fn hosts_are_numbered_by_lowest_rank_and_each_listens_on_its_own_address() {
    let Some(hosts) = hosts(4) else { return };
    let placement = [2, 0, 2, 3, 0, 1, 1, 3];
    let mut ranks = start(&hosts, &placement, |_| format!("MASTER_ADDR=10.77.0.3 {TOKEN}"));
    for (process, host) in ranks.iter_mut().zip(placement) {
        let report = process.joined();
        assert_eq!(report["hosts"], "[0, 1, 0, 2, 1, 3, 3, 2]");
        assert_eq!(report["address"], Hosts::address(host).to_string());
        let listeners: Vec<_> = process.listeners().iter().map(|it| it.ip()).collect();
        assert_eq!(listeners, [IpAddr::from(Hosts::address(host))]);
    }
}

#[test]
fn several_hosts_need_a_token_or_leave_to_do_without() {
    let Some(hosts) = hosts(2) else { return };
    let mut ranks = start(&hosts, &[0, 1], |_| "MASTER_ADDR=10.77.0.1".to_owned());
    let error = ranks[1].next("error");
    assert!(error.contains("BURNRING_TOKEN") && error.contains("BURNRING_INSECURE=1"), "{error}");
    let listeners = eventually(|| Some(ranks[0].listeners()).filter(|all| !all.is_empty()));
    assert_eq!(listeners, ["127.0.0.1:29500".parse().unwrap()]);
    drop(ranks);

    let mut ranks = start(&hosts, &[0, 1], |_| "MASTER_ADDR=10.77.0.1 BURNRING_INSECURE=1".into());
    assert_eq!(ranks[1].joined()["hosts"], "[0, 1]");
}

#[test]
fn one_host_listens_on_loopback_whatever_its_master_address() {
    let Some(hosts) = hosts(1) else { return };
    for extra in ["", TOKEN, "BURNRING_INSECURE=1 BURNRING_IFNAME=eth0"] {
        for mut process in start(&hosts, &[0, 0], |_| format!("MASTER_ADDR=10.77.0.1 {extra}")) {
            assert_eq!(process.joined()["address"], "127.0.0.1");
            assert!(process.listeners().iter().all(|listener| listener.ip().is_loopback()));
        }
    }
}

#[test]
fn a_name_may_resolve_to_127_0_1_1_on_its_host_and_to_ipv6_loopback_first_elsewhere() {
    let Some(hosts) = hosts(2) else { return };
    let files = ["127.0.1.1 master\n", "::1 master\n10.77.0.1 master\n"].map(|names| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, names).unwrap();
        file
    });
    for extra in ["", "BURNRING_IFNAME=eth0"] {
        let mut ranks = [(0, 0), (1, 0), (2, 1)].map(|(rank, host)| {
            let variables = format!("RANK={rank} WORLD_SIZE=3 MASTER_ADDR=master {TOKEN} {extra}");
            Process::start(&mut with_names(&hosts, host, &files[host]), &variables)
        });
        let addresses = ranks.each_mut().map(|process| process.joined()["address"].clone());
        assert_eq!(addresses, ["10.77.0.1", "10.77.0.1", "10.77.0.2"]);
    }
}

#[test]
fn the_interface_and_the_port_range_apply_to_every_listener() {
    let Some(hosts) = hosts(2) else { return };
    (0..2).for_each(|host| {
        ip(&hosts, host, &format!("address add 10.88.0.{}/24 dev eth0", host + 1))
    });
    let shared = "MASTER_ADDR=10.88.0.1 BURNRING_IFNAME=10.88.0.0/16 BURNRING_PORT_RANGE=4000-4001";
    let mut listeners = Vec::new();
    let mut ranks = start(&hosts, &[0, 1, 0, 1], |_| format!("{shared} {TOKEN}"));
    for process in &mut ranks {
        process.joined();
        listeners.extend(process.listeners().iter().map(ToString::to_string));
    }
    listeners.sort();
    assert_eq!(listeners, ["10.88.0.1:4000", "10.88.0.1:4001", "10.88.0.2:4000", "10.88.0.2:4001"]);
}

#[test]
fn an_advertised_address_is_used_and_a_bad_one_is_named_with_both_ranks() {
    let Some(hosts) = hosts(3) else { return };
    ip(&hosts, 1, "address add 10.77.0.200/24 dev eth0");
    let advertising = |address: &str| {
        start(&hosts, &[0, 1, 2], |rank| {
            let address = if rank == 1 { address } else { "" };
            format!("MASTER_ADDR=10.77.0.1 BURNRING_ADVERTISE_ADDR={address} {TOKEN}")
        })
    };
    assert_eq!(advertising("10.77.0.200")[1].joined()["address"], "10.77.0.200");
    for mut process in advertising("10.99.0.1") {
        let error = process.next("error");
        assert!(error.starts_with("rank 2 could not connect to rank 1 at 10.99.0.1:"), "{error}");
    }
}

/// Each site is a router, and a host behind it that has only a private address. The routers forward
/// nothing that comes from the inside.
#[test]
fn two_sites_meet_through_forwarded_ports() {
    let Some(hosts) = hosts(4) else { return };
    let Some(nft) = find_or_skip("nft", "apt-get install nftables") else { return };
    hosts.set_ipv4_option("ip_forward", "1").unwrap();
    for (router, inner) in [(0, 2), (1, 3)] {
        let (public, net) = (Hosts::address(router), format!("192.168.{router}"));
        ip(&hosts, router, &format!("address add {net}.1/24 dev eth0"));
        ip(&hosts, inner, "address flush dev eth0");
        ip(&hosts, inner, &format!("address add {net}.2/24 dev eth0"));
        ip(&hosts, inner, &format!("route add default via {net}.1"));
        let rules = format!(
            "add table nat; \
             add chain nat in {{ type nat hook prerouting priority -100; }}; \
             add chain nat out {{ type nat hook postrouting priority 100; }}; \
             add rule nat in ip saddr != {net}.0/24 ip daddr {public} tcp dport 50000-50002 dnat to {net}.2; \
             add rule nat out ip saddr {net}.0/24 snat to {public}"
        );
        assert!(hosts.command(router, &nft).arg(rules).status().unwrap().success());
    }
    let mut ranks = start(&hosts, &[2, 2, 3, 3], |rank| {
        let (master, public) = (["192.168.0.2", "10.77.0.1"][rank / 2], Hosts::address(rank / 2));
        format!(
            "MASTER_ADDR={master} MASTER_PORT=50000 BURNRING_PORT_RANGE=50001-50002 \
             BURNRING_ADVERTISE_ADDR={public} {TOKEN}"
        )
    });
    ranks.iter_mut().for_each(|process| assert_eq!(process.joined()["hosts"], "[0, 0, 1, 1]"));
    assert!(
        hosts.command(3, "ss").args(["-Kt", "dst", "10.77.0.1"]).output().unwrap().status.success()
    );
    assert_eq!(ranks[0].roll_call(), "[1, 2, 3]");
    ranks[3].signal(Signal::KILL);
    assert!(ranks[0].next("departed").starts_with("rank 3 died"));
}

#[test]
fn a_cut_link_is_named_on_both_sides() {
    let Some(hosts) = hosts(2) else { return };
    let shared = format!("MASTER_ADDR=10.77.0.1 BURNRING_HEARTBEAT_TIMEOUT=3 {TOKEN}");
    let mut ranks = start(&hosts, &[0, 0, 1], |_| shared.clone());
    ranks.iter_mut().for_each(|process| drop(process.joined()));
    ip(&hosts, 1, "link set eth0 down");
    for process in &mut ranks[..2] {
        assert!(process.next("departed").starts_with("rank 2 was silent"));
    }
    assert!(ranks[2].next("departed").contains("was silent"));
    assert_eq!(ranks[0].roll_call(), "[1]");
}

#[test]
fn given_addresses_follow_the_same_rules() {
    let Some(hosts) = hosts(2) else { return };
    let among = |addresses: &str, placement: [usize; 2], extra: &str| {
        [0, 1].map(|rank| {
            let mut wrapper = hosts.command(placement[rank], "env");
            wrapper.env("ADDRESSES", addresses);
            Process::start(&mut wrapper, &format!("RANK={rank} WORLD_SIZE=2 {extra}"))
        })
    };
    let apart = "10.77.0.1:4000 10.77.0.2:4000";
    for mut process in among(apart, [0, 1], "") {
        assert!(process.next("error").contains("needs a token"));
    }
    for (addresses, placement, expected) in [
        (apart, [0, 1], apart),
        ("10.77.0.1:4000 10.77.0.1:4001", [0, 0], "127.0.0.1:4000 127.0.0.1:4001"),
    ] {
        let mut ranks = among(addresses, placement, TOKEN);
        for (process, expected) in ranks.iter_mut().zip(expected.split(' ')) {
            process.joined();
            assert_eq!(process.listeners(), [expected.parse().unwrap()]);
        }
    }
}
