//! Runs forward and backward on this rank's batches.

use std::iter::Peekable;

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_ir::{Handle, TensorError};

use super::StepState;
use super::handshake::Loaded;
use crate::accumulator::Accumulator;
use crate::autograd::pass;
use crate::checks::{self, Check};
use crate::outcome::apart;
use crate::random::Streams;
use crate::strategy::Strategy;
use crate::waits::timed;

/// The [unit](Accumulator::unit) until a step has counted its samples.
pub(super) const FIRST_UNIT: f64 = 64.0;

/// What the passes leave, besides the gradients in the reducer.
pub(super) struct Passes {
    /// How many samples they learned from, or why the step must be skipped. Other ranks know neither yet.
    pub(super) samples: Result<f64, TensorError>,
    pub(super) checks: Vec<Check>,
}

pub(super) fn forward_backward<M: Module, B>(
    state: &mut StepState<M>,
    Loaded { mut batches, sits_out, handshake }: Loaded<impl Iterator<Item = Handle<B>>>,
    streams: &Streams,
    mut schedule: impl FnMut(&M, B, &mut Accumulator) -> CommResult<f64>,
) -> CommResult<Passes> {
    let (parallelism, mut samples, mut index) = (state.parallelism, 0.0, 0);
    parallelism.reducer.lock().begin_step();
    let mut taken = batches.by_ref().take(if sits_out { 0 } else { usize::MAX }).peekable();
    let mut all_batches = |model: &M| {
        samples = accumulate(state, model, &mut taken, |batch, accumulator| {
            index += 1;
            streams.running(index - 1, || schedule(model, batch, accumulator))
        })?;
        check_shards(state)
    };
    let passes = || parallelism.strategies.passes(state.replica.model(), &mut all_batches);
    let ((outcome, checks), has_communicated) = pass::watching(|| checks::collect(passes));
    parallelism.forward_collectives.lock().has_made_any |= has_communicated;
    let outcome = apart(outcome).inspect_err(|error| parallelism.release_others(error))?;
    if outcome.is_err() || sits_out {
        // The next step must start where the other ranks' does. Burn's loaders can repeat an
        // error for ever, so only a known number of batches is dropped.
        let rest = batches.size_hint().1.unwrap_or(0);
        batches.take(rest).for_each(drop);
    }
    handshake.map(|handshake| handshake.wait(state)).transpose()?;
    Ok(Passes { samples: outcome.map(|()| samples), checks })
}

/// Calls `run` on each batch, and adds up the numbers of samples that it returns.
fn accumulate<M: Module, B>(
    StepState { replica, parallelism, outlives_groups, .. }: &StepState<M>,
    model: &M,
    batches: &mut Peekable<impl Iterator<Item = Handle<B>>>,
    mut run: impl FnMut(B, &mut Accumulator) -> CommResult<f64>,
) -> CommResult<f64> {
    let groups = &parallelism.groups;
    let loss_scale = replica.progress.loss_scale.map(|scale| scale.factor);
    let mut accumulator = Accumulator {
        reducer: &parallelism.reducer,
        weights: replica.parameters.leaves(model),
        unit: replica.progress.loss_unit.unwrap_or(FIRST_UNIT) / loss_scale.unwrap_or(1.0),
        loss_scale,
        is_last_batch: false,
        outlives_groups: *outlives_groups,
        replica: parallelism.outer.as_ref().map(|_| groups.whole.job_ranks()),
        shares_layers: !groups.of_layers.is_empty(),
        forward_groups: &mut parallelism.forward_collectives.lock().groups,
    };
    let mut outcome = Ok(0.0);
    loop {
        let own = outcome.clone().and_then(|_| batches.next().map(Handle::into_result).transpose());
        let next = timed(|| agree_on(groups.batch.as_ref(), own))?;
        let samples = outcome?;
        let Some(batch) = next else { return Ok(samples) };
        accumulator.is_last_batch = batches.peek().is_none();
        outcome = apart(run(batch, &mut accumulator))?.map(|more| samples + more);
    }
}

/// A shard's gradient counts only if it comes through its block.
fn check_shards<M>(state: &StepState<M>) -> CommResult<()> {
    let Some(slot) = state.parallelism.reducer.lock().used_shard() else { return Ok(()) };
    let message = format!(
        "the loss uses this rank's rows of `{}` directly. Use a sharded weight only inside its \
         block's `forward`",
        state.replica.parameters.stepped[slot].name
    );
    Err(CommError::new(ErrorKind::InvalidCall, message))
}

/// Makes sure that all ranks that work on one batch have it, or they would wait for each other.
fn agree_on<B>(
    group: Option<&ProcessGroup>,
    own: Result<Option<B>, TensorError>,
) -> CommResult<Option<B>> {
    let Some(group) = group else { return Ok(own?) };
    let flags =
        own.as_ref().map(|batch| vec![u8::from(batch.is_some()), u8::from(batch.is_none())]);
    if group.all_reduce(Handle::from(flags.map_err(Clone::clone)), ReduceOp::Max)?.into_result()?
        == [1, 1]
    {
        let message = "ranks that differ only on the sequence, tensor or pipeline axis work on the same \
                       batches, but some of them have more than others";
        return Err(CommError::new(ErrorKind::Mismatch, message));
    }
    Ok(own?)
}
