//! A signal to one rank stops all of them after the same step.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use burnring_group::ProcessGroup;
use burnring_train::TrainerOptions;
use signal_hook::consts::{SIGTERM, SIGUSR1};

use super::job::{Job, die, raise};
use super::run::{Moment, STEPS, report, train};
use crate::fixture::*;

const LONG: Duration = Duration::from_secs(600);

fn job(
    min_ranks: Option<usize>,
    grace: Option<Duration>,
    mut interfere: impl FnMut(usize, Moment),
) -> Job {
    Job::start(3, min_ranks, |name, settings| {
        let options = grace.into_iter().fold(Default::default(), TrainerOptions::stop_on_signal);
        let group = ProcessGroup::with_settings(&settings).unwrap();
        report(name, train(&group, Net::new(name), options, |moment| interfere(name, moment)));
    })
}

fn assert_stopped_after(mut job: Job, names: &[usize], steps: usize) {
    for &name in names {
        let record = job.outcome(name).unwrap();
        assert_eq!((record.steps.len(), record.is_preempted), (steps, steps < STEPS as usize));
        assert_eq!(record.digests, vec![record.digests[0]; names.len()]);
    }
}

fn signal_before_step(signal: i32, number: u64) {
    let job = job(None, Some(LONG), |name, moment| match (name, moment) {
        (2, Moment::After(step, _)) if step == number - 1 => raise(signal),
        _ => {}
    });
    assert_stopped_after(job, &[0, 1, 2], number as usize);
}

#[test]
fn sigterm_on_one_rank_stops_all() {
    signal_before_step(SIGTERM, 7);
}

#[test]
fn sigusr1_stops_all_even_in_a_step_that_is_skipped() {
    signal_before_step(SIGUSR1, super::run::SKIPPED);
}

#[test]
fn a_signal_in_the_last_step_leaves_the_run_complete() {
    signal_before_step(SIGTERM, STEPS);
}

#[test]
fn a_signal_stops_ranks_that_wait_for_newcomers() {
    let job = job(Some(3), Some(LONG), |name, moment| match (name, moment) {
        (0, Moment::During(3)) => die(),
        (1, Moment::After(2, _)) => raise(SIGTERM),
        _ => {}
    });
    assert_stopped_after(job, &[1, 2], 2);
}

fn assert_ended_by_sigterm(grace: Option<Duration>) {
    let mut job = job(None, grace, |name, moment| {
        if let (1, Moment::During(2)) = (name, moment) {
            raise(SIGTERM);
            std::thread::sleep(LONG);
        }
    });

    assert_eq!(job.wait(1).signal(), Some(SIGTERM));
    let error = job.outcome(0).unwrap_err();
    assert!(error.starts_with("RankLost") && error.contains("rank 1"), "{error}");
}

#[test]
fn a_rank_that_is_stuck_ends_after_the_grace_period() {
    assert_ended_by_sigterm(Some(Duration::from_millis(200)));
}

#[test]
fn signals_are_left_alone_unless_the_program_asks() {
    assert_ended_by_sigterm(None);
}
