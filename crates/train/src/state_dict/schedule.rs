//! Resumes a schedule with the program's settings and the checkpoint's progress.
//!
//! A scheduler's record may mix the two: a linear one holds the steps that remain, and an exponential
//! one its last rate. Such a scheduler is replayed from its start instead. One that the user wrote
//! may depend on more than the number of steps, so it gets its record back.

use std::collections::BTreeSet;

use burn::lr_scheduler::LrSchedulerRecord;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burnring_core::CommResult;
use burnring_ir::TensorError;

use super::manifest::{Manifest, Numbers};
use super::notation::Number;
use super::snapshot::numbers_of;
use super::{RESET_ADVICE, misfit};

/// The fields of Burn's own schedulers, whose state follows from their settings and steps.
const BURNS_FIELDS: [&str; 5] =
    ["current_iter", "iter_idx", "previous_lr", "remaining_iters", "step"];

/// The schedule that started as `first`, after the checkpoint's `updates`.
pub(crate) fn resumed(
    manifest: &Manifest,
    first: &ModuleLrScheduler,
    updates: usize,
) -> CommResult<ModuleLrScheduler> {
    let (saved, own_first) = (&manifest.schedule, numbers_of(first.to_record())?);
    let is_replayed = |group: &&str| {
        let has_other_start = |theirs| !fields(theirs, group).eq(fields(&own_first, group));
        is_burns(saved, group) || manifest.first_schedule.as_ref().is_some_and(has_other_start)
    };
    let groups: BTreeSet<_> = saved.keys().map(|key| group_of(key)).collect();
    let kept: BTreeSet<_> = groups.iter().copied().filter(|group| !is_replayed(group)).collect();
    // A scheduler with no state in the record may still count its steps.
    let needs_replay = groups.is_empty() || kept != groups;
    let schedule = replayed(first, if needs_replay { updates } else { 0 })?;

    let mut numbers = numbers_of(schedule.to_record())?;
    numbers.retain(|key, _| !kept.contains(group_of(key)));
    let loaded = saved.iter().filter(|(key, _)| kept.contains(group_of(key)));
    let add = |record: LrSchedulerRecord, (key, number): (&String, &Number)| {
        record.with_scalar(key, number.0)
    };
    let record = numbers.iter().chain(loaded).fold(LrSchedulerRecord::new(), add);
    // A scheduler has no other way to refuse a record than to panic.
    let resumed = TensorError::catching(|| Ok(schedule.clone().load_record(record)));
    let own = numbers_of(resumed.as_ref().unwrap_or(&schedule).to_record())?;
    if !own.keys().eq(saved.keys()) {
        let (saved, own) = (Vec::from_iter(saved.keys()), Vec::from_iter(own.keys()));
        return Err(misfit(format_args!(
            "its schedule's state is {saved:?}, but this schedule's is {own:?}. {RESET_ADVICE}"
        )));
    }
    resumed.map_err(|error| {
        misfit(format_args!("the schedule refuses its state: {error}. {RESET_ADVICE}"))
    })
}

/// `first` after as many steps as there were `updates`.
pub(crate) fn replayed(first: &ModuleLrScheduler, updates: usize) -> CommResult<ModuleLrScheduler> {
    let mut schedule = first.clone();
    let replay = TensorError::catching(|| {
        (0..updates).for_each(|_| drop(schedule.step()));
        Ok(schedule)
    });
    replay.map_err(|error| misfit(format_args!("the schedule fails in {updates} steps: {error}")))
}

fn is_burns(numbers: &Numbers, group: &str) -> bool {
    let keys = Vec::from_iter(fields(numbers, group).map(|(key, _)| key));
    let is_known = |key: &&str| key.rsplit('.').next().is_some_and(|it| BURNS_FIELDS.contains(&it));
    // Anyone's scheduler may have a `step`. Where Burn's has only that, it is a plain count.
    keys != ["step"] && keys.iter().all(is_known)
}

/// Each parameter group has its own scheduler, whose keys start with the group's index.
fn group_of(key: &str) -> &str {
    key.split_once('.').map_or(key, |(group, _)| group)
}

fn fields<'a>(numbers: &'a Numbers, group: &str) -> impl Iterator<Item = (&'a str, &'a Number)> {
    numbers.iter().filter_map(move |(key, number)| {
        Some((key.strip_prefix(group)?.strip_prefix('.')?, number))
    })
}
