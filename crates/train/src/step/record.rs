//! Enters what became of a step in the progress of training.

use std::collections::BTreeMap;
use std::time::Duration;

use burn::module::Module;
use burnring_core::{CommError, CommResult, Counters, device_memory_for, warn};
use burnring_ir::TensorError;

use super::StepState;
use super::check::Checked;
use super::passes::FIRST_UNIT;
use crate::Step;
use crate::data::READING_A_SHARD;
use crate::outcome::{StepError, StepResult, ends_group};
use crate::parallelism::Parallelism;
use crate::precision::LossScale;

pub(super) fn record<M: Module>(
    state: &mut StepState<M>,
    outcome: StepResult<Option<Checked>>,
) -> CommResult<Option<Step>> {
    // Whatever became of the step, no rank keeps statistics of its own.
    state.replica.restore_statistics();
    let (parallelism, number) = (state.parallelism, state.replica.progress.position + 1);
    let loss_scale = state.replica.progress.loss_scale;
    let step = Step {
        number,
        loss: f64::NAN,
        samples: 0,
        metrics: BTreeMap::new(),
        gradient_norm: None,
        learning_rate: f64::NAN,
        loss_scale: loss_scale.map(|scale| scale.factor),
        skipped: None,
        waited: Duration::ZERO,
        counters: Counters::default(),
    };
    let step = match outcome {
        Ok(Some(checked)) => Ok(Some(updated(state, checked, step))),
        Ok(None) => ended(state).map(|()| None),
        // It is how the scale is found, and so no fault.
        Err(StepError::Overflowed(cause, samples))
            if let Some(lower) = loss_scale.and_then(LossScale::after_overflow) =>
        {
            let (unit, progress) = (unit_for(samples, parallelism), &mut state.replica.progress);
            // With too small a unit, as the first may be, the losses were scaled further than was meant.
            if progress.loss_unit.replace(unit).unwrap_or(FIRST_UNIT) >= unit {
                progress.loss_scale = Some(lower);
            }
            Ok(Some(Step { skipped: Some(cause), ..step }))
        }
        Err(StepError::Skipped(cause) | StepError::Overflowed(cause, _)) => {
            skip(state, &cause).map(|()| Some(Step { skipped: Some(cause), ..step }))
        }
        Err(StepError::Failed(error)) => Err(error),
    };
    // Ranks in other groups of a mesh may be waiting for this one.
    let is_on_mesh = parallelism.groups.batch.is_some() || parallelism.groups.replicas.is_some();
    if let Err(error) = &step
        && is_on_mesh
        && ends_group(error)
    {
        parallelism.abort(error);
    }
    let progress = &mut state.replica.progress;
    if let Ok(Some(_)) = step {
        (progress.position, progress.empty_in_a_row) = (number, 0);
    }
    step
}

fn updated<M>(
    state: &mut StepState<M>,
    Checked { loss, samples, norm, metrics }: Checked,
    step: Step,
) -> Step {
    state.parallelism.forward_collectives.lock().is_known = true;
    let progress = &mut state.replica.progress;
    progress.loss_unit = Some(unit_for(samples, state.parallelism));
    progress.losses.push(loss);
    progress.skipped_in_a_row = 0;
    progress.loss_scale = progress.loss_scale.map(LossScale::after_update);
    let learning_rate = state.replica.last_rate;
    Step { loss, samples: samples as u64, metrics, gradient_norm: norm, learning_rate, ..step }
}

fn unit_for<M>(samples: f64, parallelism: &Parallelism<M>) -> f64 {
    (samples / parallelism.groups.averaging.world_size() as f64).log2().round().exp2()
}

fn ended<M: Module>(StepState { replica, parallelism, .. }: &mut StepState<M>) -> CommResult<()> {
    if replica.progress.updates() > 0 {
        replica.check_at_end(&parallelism.groups.whole, &parallelism.copies)?;
    }
    replica.progress.empty_in_a_row += 1;
    Ok(())
}

fn skip<M: Module>(state: &mut StepState<M>, cause: &TensorError) -> CommResult<()> {
    // Such a device would fail every step. An elastic job goes on once this rank has left.
    let devices = state.replica.parameters.devices.iter();
    if let Some(failure) = devices.filter_map(|it| device_memory_for(it)?.failure()).next() {
        let error = CommError::from(failure).context("this rank's device has failed for good");
        state.parallelism.abort(&error);
        return Err(error);
    }
    if cause.operation() == Some(READING_A_SHARD) {
        return Err(cause.clone().into());
    }
    let (progress, allowed) = (&mut state.replica.progress, state.options.max_skipped_steps);
    progress.skipped_in_a_row += 1;
    if progress.skipped_in_a_row > allowed {
        let limit = format!("more than {allowed} steps in a row were skipped");
        return Err(CommError::from(cause.clone()).context(limit));
    }
    if state.parallelism.groups.whole.rank() == 0 {
        warn(format_args!("all ranks skip a training step: {cause}"));
    }
    Ok(())
}
