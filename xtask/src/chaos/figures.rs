//! How soon failures are reported and overcome, each on a fresh job over loopback.
//!
//! A time runs from just before the signal until the slowest rank has its error or its step, by the
//! machine's one clock.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::HEARTBEAT_TIMEOUT;
use super::job::{Job, Stage};
use super::protocol::Task;

const RANKS: usize = 4;
const BUSY_RANKS: usize = 16;
const BUSY_STEPS: u64 = 8;

pub(super) fn report(stage: Stage) -> Result<()> {
    let (quick, second) = (Duration::from_millis(250), Duration::from_secs(1));
    let trials = |count: usize, trial: &dyn Fn(usize) -> Result<Duration>| {
        (0..count).map(trial).collect::<Result<Vec<_>>>()
    };
    println!("{:<44}{:>7}{:>10}{:>10}{:>10}", "", "trials", "median", "worst", "target");
    let ranks = stage.mode.training(RANKS + 1).max(2 * stage.mode.size);
    let times = trials(20, &|trial| until_training(stage, ranks, trial % ranks))?;
    show(
        &format!("{} of {ranks} ranks train again after a kill", stage.mode.training(ranks - 1)),
        times,
        second,
    );
    if stage.mode.is_rebuilt() {
        // The other figures do not depend on the plan.
        return Ok(());
    }
    let times = trials(20, &|trial| until_named(stage, trial % RANKS, Signal::KILL))?;
    show("a kill is reported on every rank", times, quick);
    show("a mismatch is reported on every rank", mismatches(stage, 24)?, quick);
    let times = trials(8, &|trial| until_named(stage, trial % RANKS, Signal::STOP))?;
    let what = format!("a freeze is, with a heartbeat timeout of {HEARTBEAT_TIMEOUT:?}");
    show(&what, times, HEARTBEAT_TIMEOUT + second);

    // Processes inherit the cores of the thread that starts them.
    let busy = std::thread::scope(|scope| scope.spawn(|| toil(stage)).join());
    let (cores, took) = busy.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    println!("none of {BUSY_RANKS} busy ranks on {cores} cores was declared dead in {took:.0?}");
    Ok(())
}

fn show(what: &str, mut times: Vec<Duration>, target: Duration) {
    times.sort_unstable();
    let (count, median, worst) = (times.len(), times[times.len() / 2], times[times.len() - 1]);
    let [median, most, limit] = [median, worst, target].map(|time| time.as_secs_f64() * 1e3);
    let verdict = if worst <= target { "" } else { "  MISSED" };
    println!("{what:<44}{count:>7}{median:>7.1} ms{most:>7.1} ms{limit:>7.0} ms{verdict}");
}

/// Starts a job, and sends `signal` to one of its ranks once it trains. Returns the others too.
fn strike(
    stage: Stage,
    size: (usize, Option<usize>),
    victim: usize,
    signal: Signal,
) -> Result<(Job, Vec<usize>, SystemTime)> {
    let mut job = Job::start(stage, None, size, Task::Train)?;
    let mut ranks = job.running();
    job.wait("training to start", |job| Ok(job.is_training(&ranks, 30, SystemTime::UNIX_EPOCH)))?;
    ranks.remove(victim);
    let struck = SystemTime::now();
    job.signal(victim, signal)?;
    Ok((job, ranks, struck))
}

fn until_named(stage: Stage, victim: usize, signal: Signal) -> Result<Duration> {
    let (mut job, others, struck) = strike(stage, (RANKS, None), victim, signal)?;
    job.wait("errors", |job| Ok(others.iter().all(|&rank| job.processes[rank].exit.is_some())))?;
    others.into_iter().try_fold(Duration::ZERO, |slowest, rank| {
        let failure = job.processes[rank].failure.as_ref();
        let failure = failure.filter(|it| it.kind == "RankLost" && it.ranks == [victim]);
        let failure = failure
            .with_context(|| format!("rank {victim} was lost, but {}", job.describe(rank)))?;
        Ok(slowest.max(failure.at.duration_since(struck)?))
    })
}

/// Up to the survivors' second step, since the first may be a copy of one from before the kill.
fn until_training(stage: Stage, ranks: usize, victim: usize) -> Result<Duration> {
    let (mut job, others, struck) = strike(stage, (ranks, Some(1)), victim, Signal::KILL)?;
    job.wait("the survivors to train", |job| Ok(job.is_training(&others, 2, struck)))?;
    let last = others.iter().filter_map(|&rank| job.processes[rank].streak.1).max();
    Ok(last.context("no rank survived")?.duration_since(struck)?)
}

/// From the moment that the last rank makes its call.
fn mismatches(stage: Stage, rounds: u64) -> Result<Vec<Duration>> {
    let mut job = Job::start(stage, None, (RANKS, None), Task::Disagree(rounds))?;
    job.wait_for_exits()?;
    let time = |round: u64| {
        let all = job.processes.iter().flat_map(|process| &process.mismatches);
        let (called, returned): (Vec<_>, Vec<_>) =
            all.filter(|it| it.0 == round).map(|it| (it.1, it.2)).unzip();
        let last = called.into_iter().max().zip(returned.iter().max());
        let (called, returned) = last.filter(|_| returned.len() == RANKS).with_context(|| {
            format!("mismatch {round} was not reported on every rank; {}", job.describe(0))
        })?;
        Ok(returned.duration_since(called)?)
    };
    (0..rounds).map(time).collect()
}

/// Returns the number of cores, and how long the ranks were kept busy.
fn toil(stage: Stage) -> Result<(u32, Duration)> {
    let (allowed, mut cores) = (sched_getaffinity(None)?, CpuSet::new());
    (0..CpuSet::MAX_CPU)
        .filter(|&core| allowed.is_set(core))
        .take(2)
        .for_each(|core| cores.set(core));
    sched_setaffinity(None, &cores)?;

    let start = SystemTime::now();
    let mut job = Job::start(stage, None, (BUSY_RANKS, None), Task::Toil(BUSY_STEPS))?;
    job.wait_for_exits()?;
    for (rank, process) in job.processes.iter().enumerate() {
        let has_finished = process.exit.is_some_and(|status| status.success());
        ensure!(has_finished, "with {BUSY_RANKS} busy ranks, {}", job.describe(rank));
    }
    Ok((cores.count(), start.elapsed()?))
}
