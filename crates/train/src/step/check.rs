//! The check that all ranks make together just before the update.
//!
//! It is the one point in a step at which the host waits for its GPU. Until here the gradients may be
//! work that is only queued, and that fails if a rank is lost. So each rank reads all that it needs in
//! one tensor, makes sure that its card has finished, and tells the others. No rank updates its
//! weights before it has heard that from all.

use std::collections::BTreeMap;

use burn::Tensor;
use burn::module::Module;
use burnring_core::ReduceOp;
use burnring_ir::{Handle, TensorError};

use super::StepState;
use crate::checks::{count_failures, first_failure};
use crate::flat::{joined, read_together};
use crate::metrics::MetricSums;
use crate::non_finite::NonFinite;
use crate::outcome::{StepError, StepResult, agreed};
use crate::parameters::Role;
use crate::reducer::Totals;
use crate::waits::timed;

/// What the ranks have found, if the step may update the weights.
pub(super) struct Checked {
    /// The mean over all ranks' samples.
    pub(super) loss: f64,
    pub(super) samples: f64,
    /// The global norm of the gradients, if it is needed.
    pub(super) norm: Option<f64>,
    pub(super) metrics: BTreeMap<String, f64>,
}

/// What this rank has read of its device.
struct Read {
    /// Its terms of the sums that [`check`] judges.
    terms: [f64; 7],
    non_finite: Option<NonFinite>,
    metrics: MetricSums,
}

pub(super) fn check<M: Module>(state: &StepState<M>, totals: &mut Totals) -> StepResult<Checked> {
    let StepState { replica, parallelism, needs, .. } = state;
    let whole = &parallelism.groups.whole;
    let compares = whole.world_size() > 1 && is_comparison_due(replica.progress.updates());
    let drift = if compares { replica.sample_drift(&parallelism.copies)? } else { Ok(None) };
    let own =
        totals.gradients.failure.take().map_or(drift, Err).and_then(|it| read(state, totals, it));

    timed(|| {
        parallelism.synchronize().inspect_err(|error| parallelism.release_others(error))?;
        let terms =
            |own: &Read| [&own.terms[..], &parallelism.metric_names.terms(&own.metrics)].concat();
        let terms = own.as_ref().map(terms).map_err(Clone::clone);
        let sums = whole.all_reduce(Handle::from(terms), ReduceOp::Sum)?.into_result();
        let (sums, own) = (sums.map_err(StepError::Skipped)?, own.map_err(StepError::Skipped)?);
        let [loss, samples, squares, with_gradient, non_finite, failed, drifted] =
            std::array::from_fn(|index| sums[index]);
        let is_pipeline = parallelism.groups.pipeline.is_some();
        if non_finite > 0.0
            && let Some(cause) = NonFinite::blame(whole, own.non_finite, is_pipeline)?
        {
            return Err(match loss.is_finite() {
                true => StepError::Overflowed(cause, totals.gradients.samples),
                false => StepError::Skipped(cause),
            });
        }
        if failed > 0.0 {
            agreed(whole, first_failure(std::mem::take(&mut totals.gradients.checks)))?;
        }
        if compares {
            replica.compare_replicas(whole, drifted > 0.0)?;
        }
        if with_gradient == 0.0 {
            return Err(StepError::Skipped(TensorError::new(NO_GRADIENT)));
        } else if !squares.is_finite() {
            return Err(StepError::Skipped(TensorError::new(INFINITE_NORM)));
        }
        // Ranks that repeat a loss repeat its count too, which leaves the mean as it is.
        let (loss, norm) = (loss / samples, needs.norm.then(|| squares.sqrt()));
        let metrics =
            parallelism.metric_names.means(whole, &own.metrics, &sums[own.terms.len()..])?;
        Ok(Checked { loss, samples: totals.gradients.samples, norm, metrics })
    })
}

/// The step's one read.
fn read<M: Module>(
    state: &StepState<M>,
    Totals { losses, metrics, own_sums, gradients, .. }: &Totals,
    drift: Option<Tensor<1>>,
) -> Result<Read, TensorError> {
    let parameters = &state.replica.parameters;
    let mut means = gradients.means.clone();
    for (mean, slot) in means.iter_mut().zip(&parameters.slots) {
        mean.take_if(|_| slot.role != Role::Weight);
    }
    let has_gradient = means.iter().any(Option::is_some);
    // Of the copies of a gradient one counts, since their last bits depend on device and threads.
    state.parallelism.copies.repeated().for_each(|slot| means[slot] = None);
    let counted = means.into_iter().flatten().filter(|_| state.needs.norm);
    let total = |parts: Vec<Tensor<1>>| joined(parts).map(Tensor::sum);
    let read = read_together(|| {
        [
            losses.iter().map(|loss| loss.tensor.clone()).collect(),
            metrics.iter().map(|(_, metric)| metric.tensor.clone()).collect(),
            Vec::from_iter(total(own_sums.iter().map(|(_, sum)| sum.clone()).collect())),
            Vec::from_iter(total(counted.map(|mean| mean.square().sum()).collect())),
            Vec::from_iter(count_failures(&gradients.checks)),
            Vec::from_iter(drift),
        ]
    })?;
    let loss = read[0].iter().zip(losses).map(|(mean, it)| mean * it.weight).sum();
    let mut sums = MetricSums::default();
    for ((name, metric), mean) in metrics.iter().zip(&read[1]) {
        sums.add(name, [mean * metric.weight, metric.weight]);
    }
    let [_, _, own_sum, squares, failed, drifted] = read.map(|values| values.iter().sum::<f64>());
    let non_finite =
        NonFinite::find(loss, if own_sum.is_finite() { &[] } else { own_sums }, parameters)?;
    let samples = losses.iter().map(|loss| loss.weight).sum();
    let [has_gradient, is_not_finite] = [has_gradient, non_finite.is_some()].map(f64::from);
    let terms = [loss, samples, squares, has_gradient, is_not_finite, failed, drifted];
    Ok(Read { terms, non_finite, metrics: sums })
}

/// Most causes of drift are there from the start, so the first comparisons come sooner.
fn is_comparison_due(updates: u64) -> bool {
    updates.is_power_of_two() || (updates > 0 && updates.is_multiple_of(32))
}

const NO_GRADIENT: &str = "the loss depends on no trainable parameter on any rank. Look for a \
                           `detach`, a `valid` or a copy through the host between the model and the loss";
const INFINITE_NORM: &str = "the gradients are so large that their norm is infinite";
