//! All findings about a job, as JSON or as a few lines.
//!
//! This program has no rustdoc, so the fields of the JSON are documented for users on
//! `ProcessGroup::dump_trace`.

use std::collections::{BTreeMap, BTreeSet};

use burnring_core::{Rank, RankList};
use serde::Serialize;

use super::job::Job;
use super::mismatches::{self, Mismatch};
use super::stragglers::{self, Lateness};
use super::waits::{self, Wait};
use super::words::{duration, group_name};

/// The most lines about findings of one kind.
const MAX_LINES: usize = 6;

#[derive(Serialize)]
pub(super) struct Report {
    job: String,
    world_size: usize,
    dumped: Vec<Rank>,
    missing: Vec<Rank>,
    failures: Vec<Failure>,
    waits: Vec<Wait>,
    /// What is known of the ranks that were waited for, and were not waiting themselves.
    awaited: Vec<Awaited>,
    circle: Vec<Rank>,
    mismatches: Vec<Mismatch>,
    lateness: Vec<Lateness>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Failure {
    group: String,
    members: Vec<Rank>,
    cause: String,
}

#[derive(Serialize)]
struct Awaited {
    rank: Rank,
    host_name: Option<String>,
    pid: Option<u32>,
    state: String,
}

impl Report {
    pub(super) fn new(job: &Job, notes: Vec<String>) -> Self {
        let (dumped, missing) = (0..job.world_size).partition(|rank| job.dumps.contains_key(rank));
        let waits = waits::find(job);
        Self {
            job: job.id.clone(),
            world_size: job.world_size,
            dumped,
            missing,
            failures: failures(job),
            awaited: awaited(job, &waits),
            circle: waits::circle(&waits),
            waits,
            mismatches: mismatches::find(job),
            lateness: stragglers::find(job),
            notes,
        }
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let Self { job, world_size, .. } = self;
        let mut lines =
            vec![format!("job {job} of {world_size}: dumps of {}", RankList(&self.dumped))];
        if !self.missing.is_empty() {
            lines.push(format!("{} left no dump", RankList(&self.missing)));
        }
        lines.extend(few("failures", self.failures.iter().map(Failure::line)));
        lines.extend(few("waits", self.waits.iter().map(wait_line)));
        lines.extend(few("ranks that were waited for", self.awaited.iter().map(Awaited::line)));
        if !self.circle.is_empty() {
            lines
                .push(format!("a likely deadlock: {} wait for each other", RankList(&self.circle)));
        }
        if self.waits.is_empty() {
            lines.push("no rank with a dump was waiting in a call".to_owned());
        }
        lines.extend(few("mismatches", self.mismatches.iter().map(mismatch_line)));
        let stragglers = self.lateness.iter().filter(|lateness| lateness.is_straggler);
        match few("stragglers", stragglers.map(straggler_line)) {
            none if none.is_empty() && !self.lateness.is_empty() => {
                lines.push("no straggler in the collectives that finished".to_owned());
            }
            some => lines.extend(some),
        }
        lines
    }
}

fn few(what: &str, mut lines: impl Iterator<Item = String>) -> Vec<String> {
    let mut shown: Vec<_> = lines.by_ref().take(MAX_LINES).collect();
    let more = lines.count();
    shown.extend((more > 0).then(|| format!("and {more} more {what}, which --json lists")));
    shown
}

/// Each group that failed, with the cause that was seen first, and in that order.
fn failures(job: &Job) -> Vec<Failure> {
    let groups = job.dumps.values().flat_map(|dump| dump.groups.iter().map(|it| (dump.rank, it)));
    let mut failed: Vec<_> =
        groups.filter_map(|(rank, it)| Some((job.time(rank, it.failed_ns?), it))).collect();
    failed.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut seen = BTreeSet::new();
    let first = failed.into_iter().map(|(_, group)| group).filter(|group| seen.insert(&group.id));
    first
        .map(|group| Failure {
            group: group.id.clone(),
            members: group.members.clone(),
            cause: group.cause.clone().unwrap_or_default(),
        })
        .collect()
}

fn awaited(job: &Job, waits: &[Wait]) -> Vec<Awaited> {
    let mut gone = BTreeMap::new();
    for departure in job.dumps.values().flat_map(|dump| &dump.departures) {
        gone.entry(departure.rank).or_insert(departure);
    }
    let ranks: BTreeSet<_> = waits.iter().flat_map(|wait| wait.awaited.clone()).collect();
    let is_waiting = |rank: &Rank| waits.iter().any(|it| it.ongoing && it.ranks.contains(rank));
    let describe = |rank: Rank| {
        let dump = job.dumps.get(&rank);
        let state = match (dump.map(waits::whereabouts), gone.get(&rank)) {
            (None, None) => "may be frozen, or its dump is on another host".to_owned(),
            (None, Some(departure)) => departure.how.clone(),
            (Some(doing), Some(departure)) if departure.lost => {
                format!("{}; at its last dump it {doing}", departure.how)
            }
            (Some(doing), _) => doing,
        };
        let (host_name, pid) = dump.map(|dump| (dump.host_name.clone(), dump.pid)).unzip();
        Awaited { rank, host_name, pid, state }
    };
    ranks.into_iter().filter(|rank| !is_waiting(rank)).map(describe).collect()
}

impl Failure {
    fn line(&self) -> String {
        match &*self.group {
            "0" => format!("the job's group failed: {}", self.cause),
            id => format!("{} failed: {}", group_name(id, &self.members), self.cause),
        }
    }
}

impl Awaited {
    fn line(&self) -> String {
        let process = self.host_name.as_ref().zip(self.pid);
        let process = process.map(|(host, pid)| format!(" (process {pid} on {host})"));
        format!("rank {}{} {}", self.rank, process.unwrap_or_default(), self.state)
    }
}

fn wait_line(wait: &Wait) -> String {
    let (ranks, time, call) = (RankList(&wait.ranks), duration(wait.seconds), &wait.call);
    let verb = if wait.ongoing { "had been waiting" } else { "waited" };
    let queued = match wait.queued {
        0 => String::new(),
        count => format!(", with {count} more queued"),
    };
    match &wait.awaited[..] {
        [] => format!("{ranks} {verb} {time} in {call}, which all members had begun{queued}"),
        awaited => format!("{ranks} {verb} {time} for {} in {call}{queued}", RankList(awaited)),
    }
}

fn mismatch_line(Mismatch { title, variants, cause, .. }: &Mismatch) -> String {
    let variant = |it: &mismatches::Variant| format!("{} called {}", RankList(&it.ranks), it.call);
    let calls = few("calls", variants.iter().map(variant)).join("; ");
    match cause {
        // They differ in what the recorder does not keep, or from a rank that left no dump.
        Some(cause) if variants.len() == 1 => format!("{title} differed: {calls}: {cause}"),
        _ => format!("{title} differed: {calls}"),
    }
}

fn straggler_line(lateness: &Lateness) -> String {
    let Lateness { rank, last, collectives, mostly_at, .. } = lateness;
    let total = duration(lateness.seconds);
    format!(
        "rank {rank} is a straggler: last to {last} of {collectives} collectives, and late by {total} \
         in all ({:.0}% of the time), mostly to {mostly_at}",
        lateness.share * 100.0
    )
}
