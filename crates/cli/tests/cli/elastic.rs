//! Jobs that outlive their ranks, and jobs that are pre-empted.

use std::process::Command;
use std::time::Duration;

use burnring_core::ReduceOp;
use burnring_group::ProcessGroup;
use burnring_testkit::skip_unavailable;
use rustix::process::{Pid, Signal, kill_process};
use xtask::Hosts;

use crate::support::*;

/// For scripts: `await FILE` waits until another rank has made it.
const AWAIT: &str =
    r#"await() { for _ in $(seq 6000); do [ -e "$1" ] && return; sleep 0.02; done; exit 9; }"#;

fn elastic(flags: &str, body: &str) -> Command {
    script(flags, &format!("{AWAIT}\n{body}"))
}

/// Adds this test as the program. As a rank it works until its job has grown `times` times, and
/// notes each group in the file `groups`.
fn with_growing_ranks(mut launcher: Command, times: u64) -> Command {
    if std::env::var_os("BURNRING_LAUNCHER").is_none() {
        launcher.arg("--").arg(std::env::current_exe().unwrap());
        launcher.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        launcher.env("BURNRING_TRACE_DIR", "off").env("BURNRING_TOKEN", "secret");
        return launcher;
    }
    let (mut group, mut grown) = (ProcessGroup::from_env().unwrap(), 0);
    let note = |group: &ProcessGroup| {
        let line =
            format!("{} as {} of {}\n", group.local_rank(), group.rank(), group.world_size());
        let file = std::fs::File::options().append(true).create(true).open("groups");
        std::io::Write::write_all(&mut file.unwrap(), line.as_bytes()).unwrap();
    };
    note(&group);
    loop {
        match group.all_reduce(vec![grown, group.newcomers() as u64], ReduceOp::Max).as_deref() {
            Ok(&[all, _]) if all == times => std::process::exit(0),
            Ok(&[all, 0]) => {
                grown = all;
                std::thread::sleep(Duration::from_millis(10));
            }
            Ok(_) => {
                let before = group.world_size();
                group = group.grow().unwrap();
                if group.world_size() > before {
                    grown += 1;
                    note(&group);
                }
            }
            Err(_) => group = group.shrink().unwrap(),
        }
    }
}

/// Sends `signal` to the process of `rank`, of the `count` in the pid file.
fn signal_rank(job: &Running, count: usize, rank: usize, signal: Signal) {
    let lines = job.lines("pids", count);
    let pid = lines.iter().find_map(|line| line.strip_prefix(&format!("{rank} "))).unwrap();
    kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal).unwrap();
}

#[test]
fn killed_ranks_are_replaced_and_their_replacements_join() {
    let launcher = burnring("run -n 3 --min-ranks 2 --max_restarts=5 --pid-file pids");
    let job = Running::start(&mut with_growing_ranks(launcher, 4));
    for (round, victim) in [0, 1, 2, 0].into_iter().enumerate() {
        let groups = job.lines("groups", 3 * (round + 1));
        let replaced = format!("{} as 2 of 3", (victim + 2) % 3);
        assert!(groups[3 * round..].contains(&replaced), "{groups:?}");
        signal_rank(&job, 3, victim, Signal::KILL);
    }
    let stderr = job.finish().success().stderr;
    let line = |(index, rank)| {
        let restart = index + 1;
        format!(
            "burnring: rank {rank} died of SIGKILL (out of memory?); starting a replacement ({restart} of 5)\n"
        )
    };
    assert_eq!(stderr, [0, 1, 2, 0].iter().enumerate().map(line).collect::<String>());
}

#[test]
fn the_only_rank_of_the_masters_host_is_replaced() {
    drop(with_growing_ranks(burnring("run"), 2));
    let hosts = match Hosts::new(3) {
        Ok(hosts) => hosts,
        Err(why) => return skip_unavailable("replacing a host's rank", &why.to_string()),
    };
    let jobs = [0, 1, 2].map(|host| {
        let flags = format!(
            "run --nnodes 3 --node-rank {host} --master-addr {} --max-restarts 1 --pid-file pids",
            Hosts::address(0)
        );
        Running::start(&mut with_growing_ranks(
            with_words(hosts.command(host, BURNRING), &flags),
            2,
        ))
    });
    for victim in [0, 1] {
        jobs.iter().for_each(|job| drop(job.lines("groups", victim + 1)));
        signal_rank(&jobs[victim], 1, victim, Signal::KILL);
    }
    assert_eq!(jobs[0].lines("groups", 3), ["0 as 0 of 3", "0 as 2 of 3", "0 as 1 of 3"]);
    jobs.into_iter().for_each(|job| drop(job.finish().success()));
}

#[test]
fn a_replacement_has_the_same_slot_and_is_ended_quietly_if_it_still_waits() {
    let body = r#"[ $RANK = 0 ] && { await replaced; exit; }
        echo "$LOCAL_RANK $BURNRING_MIN_RANKS $(grep Cpus_allowed_list /proc/self/status)"
        [ -z "$BURNRING_JOIN" ] && exit 3
        touch replaced; exec sleep 600"#;
    let finished = finish(&mut elastic("-n 2 --max-restarts 1", body)).success();
    let lines = finished.sorted_lines();
    assert!(matches!(lines[..], [a, b] if a == b && a.starts_with("[1] 1 2 Cpus")), "{lines:?}");
    let expected = "burnring: rank 1 exited with code 3; starting a replacement (1 of 1)\n";
    assert_eq!(finished.stderr, expected);
}

#[test]
fn a_job_goes_on_with_the_fewest_ranks_and_ends_below_them() {
    let job = Running::start(&mut script("-n 3 --min-ranks 2 --pid-file pids", "exec sleep 600"));
    signal_rank(&job, 3, 0, Signal::TERM);
    assert_eq!(
        job.lines("stderr", 1),
        ["burnring: rank 0 died of SIGTERM; the job goes on with 2"]
    );
    signal_rank(&job, 2, 2, Signal::TERM);
    let last =
        "burnring: rank 2 died of SIGTERM, and that leaves 1 of the 2 that --min-ranks asks for";
    assert_eq!(job.lines("stderr", 2)[1], last);
    assert_eq!(job.finish().code, Some(143));
}

#[test]
fn restarts_run_out_and_need_a_rank_to_join() {
    let body = "[ $RANK = 0 ] && exec sleep 600; exit 3";
    let Finished { code, stderr, .. } = finish(&mut script("-n 2 --max-restarts 2", body));
    assert_eq!((code, stderr.matches("starting a replacement").count()), (Some(3), 2), "{stderr}");
    assert!(stderr.ends_with("leaves 1 of the 2 that --min-ranks asks for\n"), "{stderr}");

    let Finished { code, stderr, .. } = finish(&mut script("--max-restarts 2", "exit 3"));
    assert_eq!((code, stderr.lines().count()), (Some(3), 1), "{stderr}");
    assert!(stderr.contains("no rank is left"), "{stderr}");
}

#[test]
fn a_stopped_rank_that_was_left_behind_is_ended_quietly() {
    let body = "[ $RANK = 1 ] && kill -STOP $$; exit 0";
    assert_eq!(finish(&mut script("-n 3 --min-ranks 2", body)).success().stderr, "");
}

#[test]
fn preempted_ranks_are_not_replaced_and_their_code_is_passed_on() {
    let body = r#"trap 'sleep 0.$((RANK * 3)); echo saved; exit 75' TERM USR1
        echo >>ready; await nothing"#;
    for flags in ["-n 2 --grace 100", "-n 2 --grace 100 --max-restarts 3"] {
        for signal in [Signal::TERM, Signal::USR1] {
            let job = Running::start(&mut elastic(flags, body));
            job.lines("ready", 2);
            job.signal(signal);
            let finished = job.finish();
            assert_eq!(finished.code, Some(75), "{}", finished.stderr);
            assert_eq!(finished.sorted_lines(), ["[0] saved", "[1] saved"]);
            assert!(!finished.stderr.contains("replacement"), "{}", finished.stderr);
        }
    }
}

#[test]
fn quiet_leaves_the_word_to_ranks_that_could_speak() {
    let Finished { code, stderr, .. } = finish(&mut script("-n 2 --no-summary", "exit 2"));
    assert_eq!((code, &*stderr), (Some(2), ""));
    assert!(
        finish(&mut script("--no-summary", "kill -KILL $$")).stderr.contains("died of SIGKILL")
    );
}

#[test]
fn a_pid_file_that_cannot_be_written_is_refused_before_any_rank_starts() {
    for file in ["missing/pids", "."] {
        assert_refused(&mut script(&format!("--pid-file {file}"), "echo >&2"), "the pid file");
    }
}

#[test]
fn a_pid_file_replaces_only_an_earlier_one() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    let mut command = script(&format!("--pid-file {}", file.display()), "true");

    std::fs::write(&file, "#!/bin/sh\n").unwrap();
    assert_refused(&mut command, "holds something else");
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "#!/bin/sh\n");

    std::fs::write(&file, "0 40517\n1 40518\n").unwrap();
    assert_eq!(finish(&mut command).code, Some(0));
    assert_eq!(std::fs::read_to_string(&file).unwrap(), "");
}
