//! Turns this rank's gradients into those of the mean loss of all ranks.

use burn::module::Module;
use burnring_core::{CommError, ErrorKind};
use burnring_ir::TensorError;

use super::StepState;
use super::passes::Passes;
use crate::groups::MeshGroups;
use crate::outcome::{StepError, StepResult};
use crate::reducer::{StepRequests, Totals};
use crate::strategy::Strategy;
use crate::waits::timed;

pub(super) fn synchronize<M: Module>(
    state: &mut StepState<M>,
    Passes { samples, checks }: Passes,
) -> StepResult<Totals> {
    let (replica, parallelism) = (&*state.replica, state.parallelism);
    let mut reducer = parallelism.reducer.lock();
    if let Some(&samples) = samples.as_ref().ok().filter(|samples| **samples > 0.0) {
        let statistics = replica.parameters.statistics(replica.model());
        // Averaging the change, and not the value, leaves a frozen layer's statistics exactly as they are.
        for ((slot, own), (_, agreed)) in statistics.into_iter().zip(&replica.statistics) {
            reducer.add(slot, own - agreed.clone(), samples);
        }
    }
    let totals = reducer.finish(samples, (state.own_requests)());
    let mut totals = timed(|| across_mesh(&parallelism.groups, totals))?;
    state.requests = totals.requests;
    if totals.gradients.samples == 0.0 {
        return Err(StepError::Skipped(TensorError::new("no rank's loss counts any samples")));
    }
    totals.gradients.checks = checks;
    parallelism.strategies.reduce(&replica.parameters, &mut totals.gradients)?;
    Ok(totals)
}

/// Gives all ranks a cause to skip or a request that only some groups of a mesh know of.
fn across_mesh(groups: &MeshGroups, totals: StepResult<Totals>) -> StepResult<Totals> {
    let own = match &totals {
        Ok(Totals { gradients, requests, .. }) => Ok(vec![
            gradients.samples,
            -gradients.samples,
            requests.stop.into(),
            requests.admit.into(),
        ]),
        Err(StepError::Skipped(cause)) => Err(cause.clone()),
        Err(_) => return totals,
    };
    let (highest, mut totals) = (groups.highest(own)?.map_err(StepError::Skipped)?, totals?);
    let (most, least) = (highest[0], -highest[1]);
    if most != least {
        let message = format!(
            "ranks along the tensor and pipeline axes must have the same loss, but they count from \
             {least} to {most} samples"
        );
        return Err(CommError::new(ErrorKind::Mismatch, message).into());
    }
    totals.requests = StepRequests { stop: highest[2] > 0.0, admit: highest[3] > 0.0 };
    Ok(totals)
}
