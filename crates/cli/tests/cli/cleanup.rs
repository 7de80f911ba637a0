//! Failures and signals: what is reported, and that no process is left.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::support::*;

/// A rank that ignores polite signals, with a child and a daemon that do too. Each notes its id.
const STUBBORN: &str = r#"trap "" INT TERM HUP QUIT
    sh -c 'echo $$ >>pids; exec sleep 600' &
    (setsid sh -c 'echo $$ >>pids; exec sleep 600' &)
    echo $PPID >>supervisor; echo $$ >>pids"#;

/// Starts three stubborn ranks that go on to `then`, and returns their nine processes.
fn start_stubborn(grace: &str, then: &str) -> (Running, Vec<String>) {
    let mut command = script(&format!("-n 3 --grace {grace}"), &format!("{STUBBORN}\n{then}"));
    let job = Running::start(command.process_group(0));
    let pids = job.lines("pids", 9);
    (job, pids)
}

/// The letter that `ps` shows for a process, if it exists.
fn state(pid: &str) -> Option<char> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

fn all_gone(pids: &[String]) -> bool {
    pids.iter().all(|pid| matches!(state(pid), None | Some('Z')))
}

fn supervisor(job: &Running) -> Pid {
    Pid::from_raw(job.lines("supervisor", 1)[0].parse().unwrap()).unwrap()
}

#[test]
fn a_signal_to_stop_leaves_no_process() {
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143), (Signal::QUIT, 131)] {
        let (job, pids) = start_stubborn("0.2", "wait");
        job.signal(signal);
        let job = job.finish();
        assert!(all_gone(&pids));
        assert_eq!(job.code, Some(code));
        assert!(job.stderr.ends_with("; ranks 0-2 had to be killed\n"), "{}", job.stderr);
    }
}

#[test]
fn ctrl_c_again_does_not_wait_for_the_grace_period() {
    let (job, pids) = start_stubborn("3600", "wait");
    wait_until("the ranks are gone", || {
        let _ = kill_process_group(job.pid(), Signal::INT);
        all_gone(&pids)
    });
    assert_eq!(job.finish().code, Some(130));
}

#[test]
fn killing_the_launcher_or_its_whole_group_leaves_no_process() {
    for kill in [kill_process, kill_process_group] {
        let (job, mut pids) = start_stubborn("3600", "wait");
        pids.push(supervisor(&job).to_string());
        kill(job.pid(), Signal::KILL).unwrap();
        wait_until("all are gone", || all_gone(&pids));
    }
}

#[test]
fn killing_the_supervisor_leaves_no_process() {
    let (job, pids) = start_stubborn("3600", "wait");
    kill_process(supervisor(&job), Signal::KILL).unwrap();
    assert_eq!(job.finish().code, Some(1));
    assert!(all_gone(&pids));
}

#[test]
fn a_job_that_succeeds_leaves_no_process() {
    let (job, pids) = start_stubborn("0.2", "while [ $(wc -l <pids) != 9 ]; do sleep 0.1; done");
    job.finish().success();
    assert!(all_gone(&pids));
}

#[test]
fn the_first_failure_is_named_and_the_others_may_speak_before_they_are_ended() {
    // Rank 0 fails once rank 2 has been waited for, and rank 1 would go on for ever.
    let ranks = "case $RANK in
        2) echo $$ >first; exit 7;;
        1) exec sleep 600;;
        0) until [ -s first ] && [ ! -e /proc/$(cat first) ]; do sleep 0.01; done
           echo lost rank 2 >&2; exit 1;;
    esac";
    let job = finish(&mut script("-n 3", ranks));
    let verdict = "rank 2 failed first: it exited with code 7; then rank 0 exited with code 1";
    assert_eq!(job.stderr, format!("[0] lost rank 2\nburnring: {verdict}\n"));
    assert_eq!(job.code, Some(7));
}

#[test]
fn a_crash_is_named_by_its_signal() {
    let job = finish(&mut script("-n 3", "[ $RANK != 1 ] || kill -SEGV $$"));
    assert_eq!(job.stderr, "burnring: rank 1 failed first: it died of SIGSEGV\n");
    assert_eq!(job.code, Some(139));
}

#[test]
fn signals_are_forwarded_and_a_rank_has_time_to_act_on_them() {
    let rank = "trap 'echo usr1' USR1; trap 'sleep 0.3; echo saved; exit 0' TERM
        echo >>ready; while :; do sleep 0.05; done 2>/dev/null";
    let job = Running::start(&mut script("-n 3 --no-prefix --grace 3600", rank));
    job.lines("ready", 3);
    job.signal(Signal::USR1);
    job.lines("stdout", 3);
    job.signal(Signal::TERM);
    let job = job.finish();
    assert_eq!(job.sorted_lines(), ["saved", "saved", "saved", "usr1", "usr1", "usr1"]);
    assert_eq!((job.code, job.stderr.as_str()), (Some(143), "burnring: stopped by SIGTERM\n"));
}

#[test]
fn ctrl_z_suspends_the_whole_job() {
    let (job, mut pids) = start_stubborn("0", "wait");
    pids.push(job.pid().to_string());
    job.signal(Signal::TSTP);
    wait_until("all are suspended", || pids.iter().all(|pid| state(pid) == Some('T')));
    job.signal(Signal::CONT);
    wait_until("all go on", || pids.iter().all(|pid| state(pid) == Some('S')));
}

#[test]
fn a_job_under_nohup_survives_a_hang_up() {
    let rank = "trap 'exit 0' USR1; echo >ready; while :; do sleep 0.05; done";
    let job = Running::start(Command::new("nohup").args([BURNRING, "run", "sh", "-c", rank]));
    job.lines("ready", 1);
    job.signal(Signal::HUP);
    job.signal(Signal::USR1);
    job.finish().success();
}
