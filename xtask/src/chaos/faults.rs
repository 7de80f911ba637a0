//! One elastic job, and one random fault after another.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use rand::prelude::*;
use rustix::process::Signal;
use xtask::Hosts;

use super::job::{Job, Stage};
use super::mode::Mode;
use super::protocol::{Failure, Sabotage, Task};
use super::{HEARTBEAT_TIMEOUT, Options};

const MIN_RANKS: usize = 3;
/// With this many at the start of a fault, two can be lost and leave a majority.
const RANKS: usize = 5;
/// How many more there may be.
const EXTRA_RANKS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    KillRank0,
    KillDuringRecovery,
    KillDuringJoin,
    Join,
    ShortStop,
    /// About as long as the heartbeat timeout, so that the process may or may not be given up.
    BorderlineStop,
    LongStop,
    ShortPartition,
    LongPartition,
}

const ON_ONE_HOST: [Fault; 8] = {
    use Fault::*;
    [Kill, KillRank0, KillDuringRecovery, KillDuringJoin, Join, ShortStop, BorderlineStop, LongStop]
};

/// What is to become of a process.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Killed,
    /// It must exit for want of a quorum.
    Outvoted,
    /// It may.
    AtRisk,
}

struct Storm<'a> {
    job: Job<'a>,
    /// How many the job has at least before each fault.
    ranks: usize,
    hosts: Option<&'a Hosts>,
    random: StdRng,
    sabotage: Option<Sabotage>,
    /// A process that has none must train on.
    fates: BTreeMap<usize, Fate>,
}

pub(super) fn run(stage: Stage, options: &Options, seed: u64) -> Result<()> {
    let hosts = if options.one_host { Err(anyhow::anyhow!("--one-host")) } else { Hosts::new(3) };
    let hosts = hosts.inspect_err(|why| println!("SKIPPED partitions: {why:#}")).ok();
    let mut kinds = ON_ONE_HOST.to_vec();
    kinds.extend(hosts.iter().flat_map(|_| [Fault::ShortPartition, Fault::LongPartition]));
    let seconds = options.seconds.unwrap_or(if options.faults.is_some() { u64::MAX } else { 60 });
    println!("seed {seed}, heartbeat timeout {HEARTBEAT_TIMEOUT:?}");

    let ranks = RANKS.max(2 * stage.mode.size + 1);
    let mut storm = Storm {
        job: Job::start(stage, hosts.as_ref(), (ranks, Some(MIN_RANKS)), Task::Train)?,
        ranks,
        hosts: hosts.as_ref(),
        random: StdRng::seed_from_u64(seed),
        sabotage: options.sabotage,
        fates: BTreeMap::new(),
    };
    storm.await_calm().context("at the start")?;
    let (start, mut counts) = (Instant::now(), BTreeMap::<Fault, usize>::new());
    for number in 1..=options.faults.unwrap_or(usize::MAX) {
        if start.elapsed().as_secs() >= seconds {
            break;
        }
        let (fault, began) = (storm.pick(&kinds), Instant::now());
        storm.strike(fault).with_context(|| format!("fault {number}, {fault:?}"))?;
        *counts.entry(fault).or_default() += 1;
        let (step, took) = (storm.job.audit.last_step(), began.elapsed());
        println!(
            "fault {number:>4}  {:<18}  over in {took:>8.1?}, at step {step}",
            format!("{fault:?}")
        );
    }
    let (faults, took) = (counts.values().sum::<usize>(), start.elapsed());
    storm.stop().context("stopping the job with SIGTERM")?;

    let (steps, processes) = (storm.job.audit.last_step(), storm.job.processes.len());
    let difference = storm
        .job
        .audit
        .compare(&replay(Stage { mode: &Mode::data_parallel(), ..stage }, steps)?.audit)?;
    println!("\n{faults} faults in {took:.0?}, {processes} processes, {steps} steps: {counts:?}");
    println!(
        "No hang, one group at a time, equal weights, and no step or sample lost or repeated."
    );
    if stage.mode.is_rebuilt() {
        println!("The job went back to a checkpoint {} times.", storm.job.audit.rewinds.len());
    }
    println!("Losses are within {difference:.1e} of an undisturbed process's, relatively.\n");
    Ok(())
}

/// Takes the same steps on one process.
fn replay(stage: Stage, steps: u64) -> Result<Job> {
    let mut job = Job::start(stage, None, (1, None), Task::Replay(steps + 1))?;
    while !job.running().is_empty() {
        let done = job.audit.last_step();
        job.wait("the replay", |job| Ok(job.audit.last_step() > done || job.running().is_empty()))?;
    }
    ensure!(job.audit.last_step() == steps, "in the replay, {}", job.describe(0));
    Ok(job)
}

impl Storm<'_> {
    /// Makes one fault, sees the job through it, and replaces the processes that it has cost.
    fn strike(&mut self, fault: Fault) -> Result<()> {
        let (members, rewinds) = (self.members(), self.job.audit.rewinds.len());
        let victim = self.pick(&members);
        match fault {
            Fault::Kill => self.kill(victim)?,
            Fault::KillRank0 => self.kill(members[0])?,
            Fault::KillDuringRecovery => {
                self.kill(victim)?;
                self.pause(0.0..0.02)?;
                let second = self.pick(&self.members());
                self.kill(second)?;
            }
            Fault::KillDuringJoin => {
                let newcomer = self.join(Some(victim))?;
                self.pause(0.0..0.08)?;
                let victim = self.pick(&[victim, newcomer]);
                self.kill(victim)?;
            }
            Fault::Join => {
                if members.len() == self.ranks + EXTRA_RANKS {
                    self.kill(victim)?;
                }
                self.join(None)?;
            }
            Fault::ShortStop => self.stop_for(victim, 0.01..0.4)?,
            Fault::BorderlineStop => {
                self.fates.insert(victim, Fate::AtRisk);
                self.stop_for(victim, 0.85..1.15)?;
            }
            Fault::LongStop => {
                self.fates.insert(victim, Fate::Outvoted);
                self.job.signal(victim, Signal::STOP)?;
                self.await_training()?;
                self.job.signal(victim, Signal::CONT)?;
            }
            Fault::ShortPartition | Fault::LongPartition => {
                self.partition(self.job.processes[victim].host, fault == Fault::LongPartition)?;
            }
        }
        self.await_calm()?;
        let may_cost_more = matches!(fault, Fault::KillDuringRecovery | Fault::LongPartition);
        let has_rewound = self.job.audit.rewinds.len() > rewinds;
        ensure!(
            !has_rewound || may_cost_more || !self.job.mode.has_replicas,
            "it cost steps, though a replica was left"
        );
        while self.members().len() < self.ranks {
            self.join(None)?;
        }
        self.await_calm()
    }

    fn kill(&mut self, name: usize) -> Result<()> {
        self.fates.insert(name, Fate::Killed);
        self.job.signal(name, Signal::KILL)
    }

    fn stop_for(&mut self, name: usize, time: Range<f64>) -> Result<()> {
        self.job.signal(name, Signal::STOP)?;
        self.pause(time)?;
        self.job.signal(name, Signal::CONT)
    }

    /// Starts a newcomer on any host. It asks where a member is, other than the `doomed` one.
    fn join(&mut self, doomed: Option<usize>) -> Result<usize> {
        let mut members = self.members();
        members
            .retain(|&name| Some(name) != doomed && self.job.processes[name].last_step.is_some());
        let member = self.pick(&members);
        let host = self.random.random_range(0..self.hosts.map_or(1, Hosts::count));
        self.job.join(host, self.job.processes[member].host, self.sabotage)
    }

    /// Cuts `host` off from the other two.
    fn partition(&mut self, host: usize, outlasts_timeout: bool) -> Result<()> {
        let (hosts, members) = (self.hosts.context("there is only one host")?, self.members());
        let (inside, outside): (Vec<usize>, Vec<usize>) =
            members.iter().partition(|&&name| self.job.processes[name].host == host);
        if inside.len() == outside.len() && self.job.mode.size > 1 {
            // The job's lowest rank would decide, and a spare does not tell its own.
            return self.partition((host + 1) % hosts.count(), outlasts_timeout);
        }
        let weight = |side: &Vec<usize>| (side.len(), side.contains(&members[0]));
        let losers = std::cmp::min_by_key(inside, outside, weight);

        hosts.set_connected(host, false)?;
        if outlasts_timeout {
            self.fates.extend(losers.into_iter().map(|name| (name, Fate::Outvoted)));
            self.await_training()?;
            // Half of the time, the losers must find out with no word from the winners.
            if self.random.random() {
                self.await_calm()?;
            }
        } else {
            // TCP backs off, so the silence lasts up to twice as long as the cut.
            self.pause(0.01..0.15)?;
        }
        hosts.set_connected(host, true)
    }

    /// Ends the job by agreement, which leaves all its processes with the same last step.
    fn stop(&mut self) -> Result<()> {
        let mut members = self.members();
        let (chosen, training) = (self.pick(&members), self.job.mode.training(members.len()));
        self.job.signal(chosen, Signal::TERM)?;
        self.job.wait_for_exits()?;
        let was_spare =
            |it: &Failure| it.kind == "TooFewRanks" && it.message.ends_with("was a spare");
        members.retain(|&name| !self.job.processes[name].failure.as_ref().is_some_and(was_spare));
        ensure!(
            members.len() == training,
            "{} of {training} processes trained to the end",
            members.len()
        );
        let (last, first) = (|job: &Job, name: usize| job.processes[name].last_step, members[0]);
        for name in members {
            let is_preempted = self.job.processes[name].exit.and_then(|it| it.code()) == Some(75);
            ensure!(is_preempted, "{}", self.job.describe(name));
            let (step, first) =
                last(&self.job, name).zip(last(&self.job, first)).context("no step")?;
            ensure!(step.number == first.number, "the processes stopped at different steps");
            self.job.audit.count(name, step)?;
        }
        Ok(())
    }

    /// Waits until all that should have gone have, and the others train.
    fn await_calm(&mut self) -> Result<()> {
        let fates = &self.fates;
        self.job.wait("the losers to exit", |job| {
            let may_run = |name| fates.get(name).is_none_or(|fate| *fate == Fate::AtRisk);
            Ok(members(job, fates)?.len() == job.running().len()
                && job.running().iter().all(may_run))
        })?;
        let since = SystemTime::now();
        self.await_training()?;
        // Only a step shows that the job has kept a process, and a spare takes none.
        let trains =
            |name: &usize| self.job.processes[*name].last_step.is_some_and(|it| it.at > since);
        let running = self.job.running();
        self.fates.retain(|name, _| !(running.contains(name) && trains(name)));
        Ok(())
    }

    /// Waits until all that should train have taken some steps as one group.
    fn await_training(&mut self) -> Result<()> {
        // Twice, since the first step may have been under way before the fault.
        for _ in 0..2 {
            let (since, fates) = (SystemTime::now() + Duration::from_millis(10), &self.fates);
            let is_training = |job: &Job| Ok(job.is_training(&members(job, fates)?, 3, since));
            self.job.wait("the survivors to train", is_training)?;
        }
        Ok(())
    }

    /// The processes that are meant to train, in order of rank and with newcomers last.
    fn members(&self) -> Vec<usize> {
        let mut members = self.job.running();
        members.retain(|name| self.fates.get(name).is_none_or(|fate| *fate == Fate::AtRisk));
        members.sort_by_key(|&name| {
            self.job.processes[name].last_step.map_or(usize::MAX, |it| it.rank)
        });
        members
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).expect("there is always a choice")
    }

    /// Lets a random share of the heartbeat timeout pass.
    fn pause(&mut self, share: Range<f64>) -> Result<()> {
        self.job.pause(HEARTBEAT_TIMEOUT.mul_f64(self.random.random_range(share)))
    }
}

/// The processes that are meant to train. It is an error if any has ended against its fate.
fn members(job: &Job, fates: &BTreeMap<usize, Fate>) -> Result<Vec<usize>> {
    let mut members = Vec::new();
    for (name, process) in job.processes.iter().enumerate() {
        let lacks_quorum = process.failure.as_ref().is_some_and(|it| it.kind == "NoQuorum");
        match (fates.get(&name), process.exit) {
            (None | Some(Fate::AtRisk), None) => members.push(name),
            (Some(Fate::Killed), _) | (Some(Fate::Outvoted), None) => {}
            (Some(_), Some(_)) if lacks_quorum => {}
            _ => anyhow::bail!("unexpectedly, {}", job.describe(name)),
        }
    }
    Ok(members)
}
