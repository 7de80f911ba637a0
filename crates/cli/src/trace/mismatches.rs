//! Where the ranks' calls differed.

use burnring_core::Rank;
use serde::Serialize;

use super::job::{Job, Record};
use super::words;

#[derive(Serialize)]
pub(super) struct Mismatch {
    pub(super) group: String,
    pub(super) number: u64,
    /// Such as `call #3 on group 1f2e of ranks 0-1`.
    #[serde(skip)]
    pub(super) title: String,
    pub(super) variants: Vec<Variant>,
    /// What the ranks were told, if they have found out.
    pub(super) cause: Option<String>,
}

#[derive(Serialize)]
pub(super) struct Variant {
    pub(super) ranks: Vec<Rank>,
    pub(super) call: String,
}

/// The earliest comes first, since later ones often follow from it.
pub(super) fn find(job: &Job) -> Vec<Mismatch> {
    let refused = job.records().filter(|it| it.call.message.is_some() && cause(it).is_some());
    let mut all: Vec<_> = job.collectives().into_values().filter(|it| differ(it)).collect();
    all.extend(refused.map(|record| vec![record]));
    let time = |it: &[Record]| job.time(it[0].dump.rank, it[0].call.submitted_ns);
    all.sort_by(|a, b| time(a).total_cmp(&time(b)));
    all.iter().map(|records| describe(records)).collect()
}

fn cause<'a>(record: &Record<'a>) -> Option<&'a String> {
    record.call.error.as_ref().filter(|error| error.kind == "Mismatch").map(|error| &error.cause)
}

/// Ranks find a mismatch only once all have called, but dumps show other names before that.
fn differ(records: &[Record]) -> bool {
    let other_name = |record: &Record| record.call.name != records[0].call.name;
    records.iter().any(|record| cause(record).is_some())
        || records.iter().any(other_name) && records.iter().all(|record| record.span().is_none())
}

fn describe(records: &[Record]) -> Mismatch {
    let mut variants: Vec<Variant> = Vec::new();
    for Record { dump, call } in records {
        let call = format!("{}{} at {}", call.name, words::arguments(call), call.location);
        match variants.iter_mut().find(|variant| variant.call == call) {
            Some(variant) => variant.ranks.push(dump.rank),
            None => variants.push(Variant { ranks: vec![dump.rank], call }),
        }
    }
    let Record { call, .. } = records[0];
    let kind = if call.message.is_some() { "message" } else { "call" };
    Mismatch {
        group: call.group.clone(),
        number: call.number,
        title: format!("{kind} #{}{}", call.number, words::on_group(records[0])),
        variants,
        cause: records.iter().find_map(cause).cloned(),
    }
}
