//! A frozen rank is named, and not the healthy one that gave up on it first.

use std::process::Command;
use std::time::Duration;

use burnring_control::{Note, Notes};
use burnring_group::ProcessGroup;
use rustix::process::{Signal, getpid, kill_process};
use tempfile::TempDir;

use crate::support::*;

/// `burnring run` on this test, behind a shell, so that the launcher cannot see a rank stop. As a
/// rank, `victim` freezes after the first barrier, and the others exit with what `survive` returns.
fn freezing(flags: &str, victim: usize, survive: fn(ProcessGroup) -> i32) -> Command {
    if std::env::var_os("BURNRING_LAUNCHER").is_none() {
        let mut launcher = script(flags, r#""$0" "$@"; exit"#);
        launcher.arg(std::env::current_exe().unwrap());
        launcher.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        launcher.env("BURNRING_HEARTBEAT_TIMEOUT", "4").env("BURNRING_TOKEN", "secret");
        return launcher;
    }
    let group = ProcessGroup::from_env().unwrap();
    group.barrier().unwrap();
    if group.rank() == victim {
        kill_process(getpid(), Signal::STOP).unwrap();
        std::thread::sleep(Duration::from_secs(600));
    }
    group.barrier().unwrap_err();
    std::process::exit(survive(group));
}

#[track_caller]
fn assert_blames(job: Finished, expected: &str) {
    let last = job.stderr.lines().last().unwrap_or_default();
    assert!(last.starts_with(&format!("burnring: {expected}; then rank")), "{}", job.stderr);
    assert_eq!(job.code, Some(3));
}

#[test]
fn the_rank_that_fell_silent_failed_first() {
    let job = finish(&mut freezing("-n 3 --no-summary", 1, |_| 3));
    assert_blames(job, "rank 1 failed first: it was frozen");
}

#[test]
fn so_it_did_if_it_has_another_launcher() {
    drop(freezing("-n 1", 2, |_| 3));
    let meeting = format!("--nnodes 3 --master-addr 127.0.0.1 --master-port {}", free_port());
    let start = |node| {
        let mut launcher = freezing(&format!("{meeting} --node-rank {node}"), 2, |_| 3);
        // This one can only hear of it from rank 0.
        if node == 1 {
            launcher.env("BURNRING_HEARTBEAT_TIMEOUT", "3600");
        }
        Running::start(&mut launcher)
    };
    let [first, second, _frozen] = [0, 1, 2].map(start);
    for job in [first, second] {
        assert_blames(job.finish(), "rank 2 failed first: it was frozen or cut off");
    }
}

#[test]
fn a_stopped_rank_is_named_though_no_rank_says_so() {
    let ranks = "[ $RANK = 2 ] && echo $$ >pid && kill -STOP $$
        until [ -s pid ] && grep -q 'T (stopped)' /proc/$(cat pid)/status; do sleep 0.05; done
        sleep 1; exit 3";
    assert_blames(finish(&mut script("-n 3", ranks)), "rank 2 failed first: it was frozen");
}

#[test]
fn an_elastic_job_ends_when_only_a_frozen_rank_is_left() {
    let job = finish(&mut freezing("-n 2 --min-ranks 1", 0, |_| 3));
    assert_blames(job, "rank 0 failed first: it was frozen");
}

#[test]
fn an_elastic_job_that_finishes_does_not_wait_for_a_frozen_rank() {
    let go_on = |group: ProcessGroup| group.shrink().map_or(3, |_| 0);
    assert_eq!(finish(&mut freezing("-n 3 --min-ranks 2", 1, go_on)).success().stderr, "");
}

/// Rank 2 of the job fails once the others have shrunk, and then they do.
fn fail_after_shrinking(group: ProcessGroup) -> i32 {
    let rest = group.shrink().unwrap();
    rest.barrier().unwrap();
    if group.rank() != 2 {
        rest.barrier().unwrap_err();
        std::thread::sleep(Duration::from_secs(1));
    }
    3
}

#[test]
fn a_freeze_that_the_job_got_over_is_not_blamed_for_a_later_failure() {
    let job = finish(&mut freezing("-n 3", 1, fail_after_shrinking));
    assert!(job.stderr.contains("burnring: rank 2 failed first: it exited"), "{}", job.stderr);
}

#[test]
fn one_that_left_too_few_ranks_is() {
    let job = finish(&mut freezing("-n 3 --min-ranks 3", 1, fail_after_shrinking));
    assert_blames(job, "rank 1 failed first: it was frozen");
}

/// The ranks of an elastic job write these notes. Then all but rank 0 exit with `code`.
fn assert_rank_0_finishes(notes_of: impl Fn(usize) -> Vec<Note>, code: u8) {
    let folder = TempDir::new().unwrap();
    for rank in 0..3 {
        let notes = Notes(folder.path().join(rank.to_string()));
        notes.add(Note::Joined(JOB, rank));
        notes_of(rank).into_iter().for_each(|note| notes.add(note));
    }
    let ranks = format!(
        r#"cat "$NOTES/$RANK" >"$BURNRING_LAUNCHER_NOTES"; touch ready-$RANK
        until [ -e ready-0 -a -e ready-1 -a -e ready-2 ]; do sleep 0.05; done
        [ $RANK = 0 ] || exit {code}
        sleep 5; echo saved"#
    );
    let mut launcher = script("-n 3 --min-ranks 1 --no-prefix", &ranks);
    assert_eq!(finish(launcher.env("NOTES", folder.path())).success().sorted_lines(), ["saved"]);
}

#[test]
fn spares_that_were_not_needed_fail_a_job_only_if_no_rank_finishes() {
    let folder = TempDir::new().unwrap();
    let notes = folder.path().join("notes");
    Notes(notes.clone()).add(Note::Unneeded);
    let job = |finisher: usize| {
        let ranks = format!(
            r#"[ $RANK = {finisher} ] && exit 0; cat "$NOTES" >"$BURNRING_LAUNCHER_NOTES"; exit 1"#
        );
        finish(script("-n 3 --min-ranks 3", &ranks).env("NOTES", &notes))
    };
    assert_eq!(job(1).success().stderr, "");
    assert_eq!(job(3).code, Some(1));
}

const JOB: [u8; 16] = [7; 16];

fn silent(rank: usize, witness: usize) -> Note {
    Note::Silent { job: JOB, rank, witness }
}

#[test]
fn an_end_of_a_cut_link_is_not_taken_for_frozen() {
    let notes_of = |rank| match rank {
        2 => vec![silent(0, 1), silent(1, 0)],
        end => vec![silent(1 - end, end)],
    };
    assert_rank_0_finishes(notes_of, 0);
    assert_rank_0_finishes(notes_of, 3);
}

#[test]
fn nor_is_a_rank_that_only_a_dropped_one_gave_up_on() {
    // Rank 3 would be on another host.
    let shrunk = Note::Shrunk { job: JOB, dropped: vec![3], size: 3 };
    let notes_of = |_| vec![silent(0, 3), shrunk.clone()];
    assert_rank_0_finishes(notes_of, 0);
    assert_rank_0_finishes(notes_of, 3);
}
