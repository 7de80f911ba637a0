//! How a report puts things.

use std::time::Duration;

use burnring_core::{Rank, RankList};
use burnring_trace::dump::Call;

use super::job::Record;

/// Such as `all_reduce #41 (f32 [2, 3], sum) at src/main.rs:88`.
pub(super) fn call(record: Record) -> String {
    let Record { call, .. } = record;
    let number = if call.message.is_none() { format!(" #{}", call.number) } else { String::new() };
    format!("{}{number}{} at {}{}", call.name, arguments(call), call.location, on_group(record))
}

/// In brackets and after a space, if there are any.
pub(super) fn arguments(call: &Call) -> String {
    let arguments = [
        call.tensor.as_ref().map(|tensor| format!("{} {:?}", tensor.dtype, tensor.shape)),
        call.op.clone(),
        call.root.map(|root| format!("root {root}")),
        call.message.and_then(|message| message.tag).map(|tag| format!("tag {tag}")),
    ];
    let arguments: Vec<_> = arguments.into_iter().flatten().collect();
    if arguments.is_empty() { String::new() } else { format!(" ({})", arguments.join(", ")) }
}

/// Nothing for the group of the whole job.
pub(super) fn on_group(record: Record) -> String {
    match record.group() {
        group if group.id == "0" => String::new(),
        group => format!(" on {}", group_name(&group.id, &group.members)),
    }
}

pub(super) fn group_name(id: &str, members: &[Rank]) -> String {
    format!("group {id:.4} of {}", RankList(members))
}

pub(super) fn duration(seconds: f64) -> String {
    format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

/// Keeps text from a dump on its line, and from steering the terminal.
pub(super) fn printable(text: &str) -> String {
    let escape = |character: char| match character {
        '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => character.escape_default().to_string(),
        _ if character.is_control() => character.escape_default().to_string(),
        _ => character.to_string(),
    };
    text.chars().map(escape).collect()
}
