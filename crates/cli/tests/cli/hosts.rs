//! Jobs that span several network namespaces.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use xtask::Hosts;

use crate::support::*;

fn hosts(count: usize) -> Option<Hosts> {
    let skip =
        |error| burnring_testkit::skip_unavailable("jobs on several hosts", &format!("{error:#}"));
    Hosts::new(count).map_err(skip).ok()
}

/// `burnring run FLAGS -- burnring COMMAND` on one host.
fn node(hosts: &Hosts, node: usize, flags: &str, token_file: &Path, command: &str) -> Command {
    let words = format!("run --no-prefix --node-rank {node} {flags} --token-file");
    let mut launcher = with_words(hosts.command(node, BURNRING), &words);
    launcher.arg(token_file).args(["--", BURNRING]).args(command.split(' '));
    launcher
}

/// Runs a command on 4 hosts with 2 ranks each, the last host first, and returns rank 0's report.
fn on_four_hosts(hosts: &Hosts, command: &str) -> Value {
    let token = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token, "four hosts\n").unwrap();
    let flags = format!(
        "-n 2 --nnodes 4 --master-addr {} --ifname {} --port-range 50000-50002",
        Hosts::address(0),
        Hosts::SUBNET
    );
    let start = |index| Running::start(&mut node(hosts, index, &flags, token.path(), command));
    let nodes: Vec<Running> = (0..4).rev().map(start).collect();
    let mut finished: Vec<Finished> =
        nodes.into_iter().map(|node| node.finish().success()).collect();
    finished.pop().unwrap().json()
}

#[test]
fn a_second_host_joins_with_the_command_that_the_first_prints() {
    let Some(hosts) = hosts(2) else { return };
    let folder = tempfile::tempdir().unwrap();
    let bench = format!("bench -c all --sizes 8,2M {QUICK} --json");
    let first =
        Running::start(&mut node(&hosts, 0, "--nnodes 2", &folder.path().join("t"), &bench));

    let join = first.lines("stderr", 2)[1].replacen("burnring", "\"$0\"", 1);
    assert!(join.contains(&format!("--master-addr {} ", Hosts::address(0))), "{join}");
    finish(with_words(hosts.command(1, "sh"), "-c").args([&join, BURNRING])).success();

    let report = first.finish().success().json();
    assert_eq!((&report["hosts"], &report["transports"]), (&json!(2), &json!(["tcp"])));
}

#[test]
fn four_hosts_of_two_ranks_run_every_collective() {
    let Some(hosts) = hosts(4) else { return };
    let report =
        on_four_hosts(&hosts, &format!("bench -c all --sizes 8,64K,700K,5M {QUICK} --json"));
    assert_eq!((&report["world_size"], &report["hosts"]), (&json!(8), &json!(4)));
    assert_eq!(report["results"].as_array().unwrap().len(), 9 * 4 + 1);
}

#[test]
fn ranks_use_shared_memory_within_a_host_and_tcp_between_hosts() {
    let Some(hosts) = hosts(4) else { return };
    let report = on_four_hosts(&hosts, "doctor --json");
    assert_eq!(report["host_of_rank"], json!([0, 0, 1, 1, 2, 2, 3, 3]));
    assert_eq!(report["machines"][3]["addresses"][1]["ip"], Hosts::address(3).to_string());
    let pairs = report["pairs"].as_array().unwrap();
    assert_eq!(pairs.len(), 28);
    for pair in pairs {
        let host = |end: usize| pair["ranks"][end].as_u64().unwrap() / 2;
        assert_eq!(pair["transport"], if host(0) == host(1) { "shm" } else { "tcp" }, "{pair}");
    }
}

#[test]
fn a_host_with_another_token_is_told_so() {
    let Some(hosts) = hosts(2) else { return };
    let folder = tempfile::tempdir().unwrap();
    let (right, wrong) = (folder.path().join("right"), folder.path().join("wrong"));
    std::fs::write(&wrong, "another job").unwrap();
    let flags = format!("--nnodes 2 --master-addr {}", Hosts::address(0));
    let first = Running::start(&mut node(&hosts, 0, &flags, &right, "doctor"));

    let stranger = finish(&mut node(&hosts, 1, &flags, &wrong, "doctor"));
    assert_eq!(stranger.code, Some(1));
    assert!(stranger.stderr.to_lowercase().contains("token"), "{}", stranger.stderr);

    finish(&mut node(&hosts, 1, &flags, &right, "doctor")).success();
    first.finish().success();
}
