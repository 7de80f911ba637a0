//! One training step, under every strategy. Until its last collective has passed, it changes nothing for good.

mod check;
mod handshake;
mod passes;
mod record;
mod review;
mod state;
mod synchronize;
mod update;

use burn::module::Module;
use burnring_core::CommResult;
use burnring_ir::Handle;

use crate::Step;
use crate::accumulator::Accumulator;
use crate::outcome::StepResult;
use check::{Checked, check};
use handshake::load;
use passes::forward_backward;
use record::record;
use review::review;
pub(crate) use state::{Needs, StepState, streams};
use synchronize::synchronize;
use update::update;

/// Learns from this rank's `batches`, and returns `None` if no rank has any.
///
/// `schedule` runs forward and backward on a batch, and returns its number of samples. An errored tensor from
/// it skips the step, and any other error ends it, on all ranks.
pub(crate) fn step<M: Module, B>(
    state: &mut StepState<M>,
    batches: impl Iterator<Item = Handle<B>>,
    schedule: impl FnMut(&M, B, &mut Accumulator) -> CommResult<f64>,
) -> CommResult<Option<Step>> {
    let outcome = learn(state, batches, schedule);
    record(state, outcome)
}

fn learn<M: Module, B>(
    state: &mut StepState<M>,
    batches: impl Iterator<Item = Handle<B>>,
    schedule: impl FnMut(&M, B, &mut Accumulator) -> CommResult<f64>,
) -> StepResult<Option<Checked>> {
    let streams = streams(state.replica, &state.parallelism.all);
    let Some(loaded) = load(state, streams.loading(batches))? else { return Ok(None) };
    let passes = forward_backward(state, loaded, &streams, schedule)?;
    let mut totals = synchronize(state, passes)?;
    let mut checked = check(state, &mut totals)?;
    review(state, &mut totals.gradients, &mut checked)?;
    update(state, totals.gradients, checked.norm)?;
    Ok(Some(checked))
}
