//! Names what differs between a checkpoint and the run that is to resume it. Burn itself skips
//! what it cannot load, and training would go on with some of its state reset.

use std::collections::BTreeSet;

use burn::lr_scheduler::LrSchedulerRecord;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::tensor::DType;
use burnring_core::{CommResult, ReduceOp, dtype_name};
use burnring_group::ProcessGroup;
use burnring_ir::TensorError;

use super::fields::Field;
use super::manifest::{MODEL, Manifest};
use super::misfit;
use super::notation::Number;
use super::snapshot::numbers_of;
use super::tensor_file::burn_type;
use crate::data::DataOrder;
use crate::verdict::agreed;

/// Checks that the ranks together hold the checkpoint's model.
pub(super) fn check_model(
    group: &ProcessGroup,
    manifest: &Manifest,
    fields: &[&Field],
) -> CommResult<()> {
    agreed(group, fields.iter().try_for_each(|field| check_field(manifest, field)))?;
    let own: BTreeSet<_> = fields.iter().map(|field| field.name.as_str()).collect();
    let saved: Vec<_> = manifest.tensors.keys().filter_map(|it| it.strip_prefix(MODEL)).collect();
    let mut is_held: Vec<_> = saved.iter().map(|name| u8::from(own.contains(name))).collect();
    group.all_reduce_in_place(&mut is_held, ReduceOp::Max)?;
    match saved.iter().zip(is_held).find(|(_, is_held)| *is_held == 0) {
        Some((name, _)) => Err(misfit(format_args!("it has `{name}`, and the model does not"))),
        None => Ok(()),
    }
}

fn check_field(manifest: &Manifest, field: &Field) -> CommResult<()> {
    let Field { name, region, dtype, .. } = field;
    let Some(entry) = manifest.tensors.get(&format!("{MODEL}{name}")) else {
        return Err(misfit(format_args!("the model has `{name}`, and the checkpoint does not")));
    };
    // Each kind of device has its own width of integers and bools.
    let fits = |saved: DType| match saved.is_float() {
        true => saved == *dtype || *dtype == DType::Flex32 || field.is_quantized(),
        false => !dtype.is_float() && saved.is_bool() == dtype.is_bool(),
    };
    if entry.shape == region.whole && burn_type(entry.dtype).is_some_and(fits) {
        return Ok(());
    }
    Err(misfit(format_args!(
        "`{name}` is {} {:?} in the checkpoint but {} {:?} in the model",
        entry.dtype.to_string().to_lowercase(),
        entry.shape,
        dtype_name(*dtype),
        region.whole
    )))
}

/// Checks that the position means the same samples as it did.
pub(super) fn check_data(manifest: &Manifest, own: DataOrder) -> CommResult<()> {
    let Some(saved) = manifest.data else {
        let message = "it was not saved after a step on `Batches`. Use `resume_without_batches`";
        return if manifest.position == 0 { Ok(()) } else { Err(misfit(message)) };
    };
    let facts = [
        ("the dataset's length", saved.samples, own.samples),
        ("the global batch size", saved.global_batch, own.global_batch),
        ("the number of batches in a step", saved.batches_per_step, own.batches_per_step),
        ("the shuffling seed", saved.seed, own.seed),
    ];
    match facts.into_iter().find(|(_, saved, own)| saved != own) {
        Some((subject, saved, own)) => Err(misfit(format_args!(
            "{subject} was {saved} and is now {own}. To go on with other data, use \
             `resume_without_batches`"
        ))),
        None => Ok(()),
    }
}

/// `schedule` in the state that was saved, if it has room for just that.
pub(super) fn resumed_schedule(
    manifest: &Manifest,
    schedule: &ModuleLrScheduler,
) -> CommResult<ModuleLrScheduler> {
    let add = |record: LrSchedulerRecord, (name, number): (&String, &Number)| {
        record.with_scalar(name, number.0)
    };
    let record = manifest.schedule.iter().fold(LrSchedulerRecord::new(), add);
    // A scheduler has no other way to refuse a record than to panic.
    let resumed = TensorError::catching(|| Ok(schedule.clone().load_record(record)));
    let own = numbers_of(resumed.as_ref().unwrap_or(schedule).to_record())?;
    if !own.keys().eq(manifest.schedule.keys()) {
        let (saved, own) = (Vec::from_iter(manifest.schedule.keys()), Vec::from_iter(own.keys()));
        let message = format!("its schedule's state is {saved:?}, but this schedule's is {own:?}");
        return Err(misfit(message));
    }
    resumed.map_err(|error| misfit(format_args!("the schedule refuses its state: {error}")))
}
