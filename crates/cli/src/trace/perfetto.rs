//! A timeline in Chrome's trace event format: a process for each rank, and a slice for each call.

use std::collections::BTreeMap;

use burnring_core::Rank;
use burnring_trace::dump::Dump;
use serde_json::{Value, json};

use super::job::{Job, Record};
use super::words::group_name;

pub(super) fn timeline(job: &Job) -> Value {
    let starts = job.records().map(|it| job.time(it.dump.rank, it.call.submitted_ns));
    let ends = job.dumps.values().map(|dump| job.time(dump.rank, dump.taken_ns));
    let origin = starts.chain(ends).fold(f64::MAX, f64::min);
    let mut events = Vec::new();
    for dump in job.dumps.values() {
        let nanos = |ns| ((job.time(dump.rank, ns) - origin) * 1e9).round().max(0.0);
        Process { dump, events: &mut events, lanes: BTreeMap::new() }.draw(nanos);
    }
    json!({ "displayTimeUnit": "ns", "traceEvents": events })
}

struct Process<'a> {
    dump: &'a Dump,
    events: &'a mut Vec<Value>,
    /// By title, the id of each lane and the end of its last slice. Slices of one lane must not overlap.
    lanes: BTreeMap<String, Vec<(usize, f64)>>,
}

impl Process<'_> {
    fn draw(mut self, nanos: impl Fn(u64) -> f64) {
        let dump = self.dump;
        let (pid, title) = (pid(dump.rank), format!("rank {} on {}", dump.rank, dump.host_name));
        self.events.push(
            json!({ "ph": "M", "pid": pid, "name": "process_name", "args": { "name": title } }),
        );

        let mut calls: Vec<_> = dump.calls.iter().collect();
        calls.sort_by_key(|call| call.began_ns.unwrap_or(call.submitted_ns));
        for call in calls {
            let group = Record { dump, call }.group();
            let (kind, state) = match (call.message, call.began_ns, call.ended_ns, &call.error) {
                (_, None, None, _) => ("queued", " (queued)"),
                (message, _, ended, error) => (
                    if message.is_some() { "messages" } else { "collectives" },
                    match (ended, error) {
                        (None, _) => " (unfinished)",
                        (_, Some(_)) => " (failed)",
                        _ => "",
                    },
                ),
            };
            let start = nanos(call.began_ns.unwrap_or(call.submitted_ns));
            let end = nanos(call.ended_ns.unwrap_or(dump.taken_ns)).max(start);
            let lane = format!("{kind}, {}", group_name(&group.id, &group.members));
            let tid = self.lane(lane, start, end);
            self.events.push(json!({
                "ph": "X", "pid": pid, "tid": tid, "cat": kind, "name": format!("{}{state}", call.name),
                "ts": start / 1e3, "dur": (end - start) / 1e3, "args": call,
            }));
        }
        let taken = nanos(dump.taken_ns);
        let tid = self.lane("dump".to_owned(), taken, taken);
        self.events.push(json!({
            "ph": "i", "s": "t", "pid": pid, "tid": tid, "name": "dump", "ts": taken / 1e3,
            "args": { "reason": dump.reason },
        }));
    }

    fn lane(&mut self, title: String, start: f64, end: f64) -> usize {
        let lanes = self.lanes.entry(title.clone()).or_default();
        if let Some((tid, free_from)) = lanes.iter_mut().find(|(_, free_from)| *free_from < start) {
            *free_from = end;
            return *tid;
        }
        // Perfetto wants thread ids that no other process has, as a thread or as itself.
        let (pid, tid) = (pid(self.dump.rank), self.events.len() + (1 << 17));
        lanes.push((tid, end));
        self.events.push(json!({
            "ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": { "name": title },
        }));
        tid
    }
}

/// Perfetto takes process 0 for the kernel's idle task.
fn pid(rank: Rank) -> usize {
    rank + 1
}
