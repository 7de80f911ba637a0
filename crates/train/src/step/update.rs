use burn::module::Module;

use super::StepState;
use crate::gradients::Gradients;
use crate::outcome::{StepError, StepResult, ends_group};
use crate::parameters::Role;
use crate::strategy::Strategy;

/// Clips `gradients`, whose global norm is `norm`, and takes one step of the optimizer.
pub(super) fn update<M: Module>(
    state: &mut StepState<M>,
    mut gradients: Gradients,
    norm: Option<f64>,
) -> StepResult<()> {
    if let Some((norm, limit)) =
        norm.zip(state.options.clip_norm).filter(|(norm, limit)| norm > limit)
    {
        let means = gradients.means.iter_mut().zip(&state.replica.parameters.slots);
        for (mean, _) in means.filter(|(_, slot)| slot.role == Role::Weight) {
            *mean = mean.take().map(|mean| mean.mul_scalar(limit / norm));
        }
    }
    let outcome =
        state.parallelism.strategies.update(state.replica, gradients, &mut |replica, it| {
            replica.update(it.means);
            Ok(())
        });
    // Only some of the weights may be updated, and must not be trained on or saved.
    if let Err(StepError::Failed(error)) = &outcome
        && !ends_group(error)
    {
        state.parallelism.abort(error);
    }
    outcome.map(|()| state.replica.update_ema())
}
