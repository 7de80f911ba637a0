//! Who comes late to collectives, and by how much.

use std::collections::BTreeMap;

use burnring_core::Rank;
use serde::Serialize;

use super::job::{Job, Record, median, seconds};

/// A straggler is late by at least this share of the time that its calls cover, and by this much.
const LEAST_SHARE: f64 = 0.05;
const LEAST_SECONDS: f64 = 0.01;
/// And by this many times as much as the rank that is least late.
const LEAST_FACTOR: f64 = 3.0;

/// How one rank came to the collectives that could be compared.
#[derive(Serialize)]
pub(super) struct Lateness {
    pub(super) rank: Rank,
    pub(super) is_straggler: bool,
    pub(super) collectives: usize,
    /// How many of them it was the last to begin.
    pub(super) last: usize,
    /// The sum of how long after the first rank it began each.
    pub(super) seconds: f64,
    /// The median of the same.
    pub(super) median_seconds: f64,
    /// `seconds` as a share of the time that those collectives cover.
    pub(super) share: f64,
    /// The line of the program to which it was latest in all.
    pub(super) mostly_at: String,
}

struct Arrival<'a> {
    record: Record<'a>,
    late: f64,
    last: bool,
}

/// The latest rank comes first.
pub(super) fn find(job: &Job) -> Vec<Lateness> {
    let mut by_rank = BTreeMap::<Rank, Vec<Arrival>>::new();
    // How far apart the ranks started says nothing about their speed.
    for records in job.collectives().values().filter(|it| it[0].call.name != "join") {
        for arrival in arrivals(job, records).unwrap_or_default() {
            by_rank.entry(arrival.record.dump.rank).or_default().push(arrival);
        }
    }
    let mut all: Vec<_> = by_rank.iter().map(|(rank, it)| sum_up(*rank, it)).collect();
    all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    if let [most, .., least] = &all[..] {
        let bar = (most.seconds / 2.0).max(least.seconds * LEAST_FACTOR).max(LEAST_SECONDS);
        all.iter_mut()
            .for_each(|it| it.is_straggler = it.seconds >= bar && it.share >= LEAST_SHARE);
    }
    all
}

/// No two hosts' clocks are compared: each rank's start is measured back from the moment when the
/// collective first ended on its own host.
fn arrivals<'a>(job: &Job, records: &[Record<'a>]) -> Option<Vec<Arrival<'a>>> {
    let done: Vec<_> = records.iter().filter_map(|it| Some((*it, it.span()?))).collect();
    let mut ends = BTreeMap::new();
    for (Record { dump, .. }, (_, ended)) in &done {
        let end = ends.entry(dump.host).or_insert(f64::INFINITY);
        *end = job.time(dump.rank, *ended).min(*end);
    }
    let start = |(record, (began, _)): &(Record<'a>, (u64, u64))| {
        (*record, job.time(record.dump.rank, *began) - ends[&record.dump.host])
    };
    let mut starts: Vec<_> = done.iter().map(start).collect();
    starts.sort_by(|a, b| a.1.total_cmp(&b.1));
    let [(_, first), .., (_, last)] = starts[..] else { return None };
    let arrival = |(record, start)| Arrival { record, late: start - first, last: start == last };
    Some(starts.into_iter().map(arrival).collect())
}

fn sum_up(rank: Rank, arrivals: &[Arrival]) -> Lateness {
    let mut by_line = BTreeMap::<_, f64>::new();
    for Arrival { record: Record { call, .. }, late, .. } in arrivals {
        *by_line.entry((&call.name, &call.location)).or_default() += late;
    }
    let worst = by_line.iter().max_by(|a, b| a.1.total_cmp(b.1));
    let spans = || arrivals.iter().filter_map(|it| Some((it.late, it.record.span()?)));
    let from = spans().map(|(late, (began, _))| seconds(began) - late).fold(f64::MAX, f64::min);
    let until = spans().map(|(_, (_, ended))| seconds(ended)).fold(from, f64::max);
    let total: f64 = by_line.values().sum();
    Lateness {
        rank,
        is_straggler: false,
        collectives: arrivals.len(),
        last: arrivals.iter().filter(|arrival| arrival.last).count(),
        seconds: total,
        median_seconds: median(&mut Vec::from_iter(arrivals.iter().map(|arrival| arrival.late))),
        // Waits on several groups may overlap.
        share: if until > from { (total / (until - from)).min(1.0) } else { 0.0 },
        mostly_at: worst.map(|((name, place), _)| format!("{name} at {place}")).unwrap_or_default(),
    }
}
