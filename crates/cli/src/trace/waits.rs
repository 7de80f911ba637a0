//! Who was waiting for whom, and at which call.
//!
//! For each rank and group, that is the first collective, and the first message with each peer,
//! that was under way at the dump or when the group failed. A message waits for its peer, and
//! `recv_from_any` for all other members.

use std::collections::{BTreeMap, BTreeSet};

use burnring_core::Rank;
use burnring_trace::dump::Dump;
use serde::Serialize;

use super::job::{Job, Record, group_in, seconds};
use super::words;

/// Ranks that one call held up.
#[derive(Serialize)]
pub(super) struct Wait {
    pub(super) ranks: Vec<Rank>,
    /// Empty if all members were in the call.
    pub(super) awaited: Vec<Rank>,
    pub(super) group: String,
    pub(super) number: u64,
    pub(super) call: String,
    /// The longest of the ranks' waits.
    pub(super) seconds: f64,
    /// Whether they were still waiting when they dumped, or had failed.
    pub(super) ongoing: bool,
    /// The most calls that any of them had queued behind this one.
    pub(super) queued: usize,
}

/// Those still going on come first, and then the longest.
pub(super) fn find(job: &Job) -> Vec<Wait> {
    let collectives = job.collectives();
    let lost: BTreeSet<Rank> = job.dumps.values().flat_map(|dump| lost_by(dump, None)).collect();
    let (mut seen, mut waits) = (BTreeSet::new(), BTreeMap::new());
    let mut culprits = BTreeMap::new();
    for record in job.records().filter(is_held_up) {
        let Record { dump, call } = record;
        let over = call.ended_ns.or(record.group().failed_ns);
        // What a lost rank had under way is old news, and a rank's later calls only follow its first.
        let is_stale = over.is_none() && lost.contains(&dump.rank);
        if is_stale || !seen.insert((dump.rank, &call.group, record.peers())) {
            continue;
        }
        let awaited = match call.message {
            Some(_) => record.peers(),
            None => {
                let key = (&*call.group, call.number);
                let all = culprits.entry(key).or_insert_with(|| absent(job, &collectives[&key]));
                let seen_lost = lost_members(dump, &call.group);
                // Across a partition all are lost to someone, and each side has its own view.
                let is_split = all.iter().all(|rank| saw_failure(job, *rank, &call.group));
                let awaited =
                    if is_split && !seen_lost.is_empty() { seen_lost } else { all.clone() };
                let went_on = || collectives[&key].iter().any(|other| other.span().is_some());
                if awaited.contains(&dump.rank) || awaited.is_empty() && went_on() {
                    continue;
                }
                awaited
            }
        };
        let (text, ongoing) = (words::call(record), over.is_none());
        let key = (&call.group, text.clone(), awaited.clone(), ongoing);
        let wait = waits.entry(key).or_insert_with(|| Wait {
            ranks: Vec::new(),
            awaited,
            group: call.group.clone(),
            number: call.number,
            call: text,
            seconds: 0.0,
            ongoing,
            queued: 0,
        });
        let end = over.unwrap_or(dump.taken_ns);
        let queued = dump.calls.iter().filter(|other| {
            other.group == call.group && other.began_ns.or(other.ended_ns).is_none()
        });
        wait.ranks.push(dump.rank);
        wait.seconds = wait.seconds.max(seconds(end.saturating_sub(call.began_ns.unwrap_or(end))));
        wait.queued = wait.queued.max(if call.message.is_none() { queued.count() } else { 0 });
    }
    let mut waits: Vec<_> = waits.into_values().collect();
    waits.sort_by(|a, b| b.ongoing.cmp(&a.ongoing).then(b.seconds.total_cmp(&a.seconds)));
    waits
}

/// Whether the call was under way at the dump, or until its group failed.
fn is_held_up(record: &Record) -> bool {
    let failed_with_group = || record.call.error.is_some() && !ended_before_failure(record);
    took_part(record) && (record.call.ended_ns.is_none() || failed_with_group())
}

fn ended_before_failure(record: &Record) -> bool {
    record.group().failed_ns.is_none_or(|failed| record.call.ended_ns < Some(failed))
}

/// A call on a group that has failed returns at once, and the others never hear of it.
fn took_part(record: &Record) -> bool {
    let failed = record.group().failed_ns.unwrap_or(u64::MAX);
    record.call.began_ns.is_some_and(|began| began <= failed)
}

/// The members that were lost, and else those that had not begun the collective of `records`.
fn absent(job: &Job, records: &[Record]) -> Vec<Rank> {
    let Record { call, .. } = records[0];
    let lost: BTreeSet<_> =
        job.dumps.values().flat_map(|dump| lost_members(dump, &call.group)).collect();
    if !lost.is_empty() {
        // One that lived to dump the failure may have exited over it before its notice got out.
        let (later, first): (Vec<_>, Vec<_>) =
            lost.into_iter().partition(|rank| saw_failure(job, *rank, &call.group));
        return if first.is_empty() { later } else { first };
    }
    let has_begun = |rank: &Rank| match records.iter().find(|it| it.dump.rank == *rank) {
        Some(record) => took_part(record),
        // The call may have dropped out of its ring.
        None => (job.dumps.get(rank).and_then(|dump| group_in(dump, &call.group)))
            .is_some_and(|group| group.collectives >= call.number),
    };
    let members: BTreeSet<_> = records[0].group().members.iter().copied().collect();
    members.into_iter().filter(|rank| !has_begun(rank)).collect()
}

fn saw_failure(job: &Job, rank: Rank, id: &str) -> bool {
    let group = job.dumps.get(&rank).and_then(|dump| group_in(dump, id));
    group.is_some_and(|group| group.failed_ns.is_some())
}

/// Ranks that exit over a group's failure are not its cause, so later losses do not count.
fn lost_members(dump: &Dump, id: &str) -> Vec<Rank> {
    let Some(group) = group_in(dump, id) else { return Vec::new() };
    let lost: BTreeSet<_> = lost_by(dump, group.failed_ns).collect();
    lost.into_iter().filter(|rank| group.members.contains(rank)).collect()
}

fn lost_by(dump: &Dump, time: Option<u64>) -> impl Iterator<Item = Rank> {
    let lost = dump.departures.iter().filter(|departure| departure.lost);
    lost.filter(move |it| time.is_none_or(|time| it.seen_ns <= time)).map(|it| it.rank)
}

/// The ranks whose waits, still going on, lead in a circle.
pub(super) fn circle(waits: &[Wait]) -> Vec<Rank> {
    let ongoing = || waits.iter().filter(|wait| wait.ongoing);
    let mut ranks: BTreeSet<Rank> = ongoing().flat_map(|wait| wait.ranks.clone()).collect();
    loop {
        let within = |some: &[Rank]| some.iter().any(|rank| ranks.contains(rank));
        let live: Vec<_> =
            ongoing().filter(|it| within(&it.ranks) && within(&it.awaited)).collect();
        let waiting: BTreeSet<_> = live.iter().flat_map(|wait| &wait.ranks).collect();
        let awaited: BTreeSet<_> = live.iter().flat_map(|wait| &wait.awaited).collect();
        let before = ranks.len();
        ranks.retain(|rank| waiting.contains(rank) && awaited.contains(rank));
        if ranks.len() == before {
            return ranks.into_iter().collect();
        }
    }
}

/// What a rank that others waited for was doing instead, if it was not itself waiting.
pub(super) fn whereabouts(dump: &Dump) -> String {
    let records = || dump.calls.iter().map(|call| Record { dump, call });
    let since = |time: u64| words::duration(seconds(dump.taken_ns.saturating_sub(time)));
    if let Some(record) = records().find(|record| record.call.ended_ns.is_none()) {
        let (call, time) = (words::call(record), since(record.call.submitted_ns));
        return match record.call.began_ns {
            None => {
                format!("had submitted {call} {time} before its dump, but not yet read its input")
            }
            Some(_) => format!("had been in {call} for {time}"),
        };
    }
    let Some(last) = records().max_by_key(|record| record.call.ended_ns) else {
        return "had made no call".to_owned();
    };
    let (call, time) = (words::call(last), since(last.call.ended_ns.unwrap_or_default()));
    match took_part(&last) || ended_before_failure(&last) {
        true => format!("had been in no call for {time}, since {call}"),
        false => format!("came to {call} only after the group had failed"),
    }
}
