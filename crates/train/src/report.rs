//! What goes into a step and what comes out.

use std::collections::BTreeMap;
use std::time::Duration;

use burn::Tensor;
use burnring_core::{CommResult, Counters};
use burnring_ir::TensorError;
use serde::{Deserialize, Serialize};

use crate::flat::Weighted;
use crate::floats::widened;

/// What happened in one call of [`Trainer::step`](crate::Trainer::step). All fields but `waited`
/// and `counters` are the same on every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Step {
    /// The step's place in its [`Batches`](crate::Batches), from 1. Skipped steps count.
    pub number: u64,
    /// The mean loss over the samples of all ranks, or NaN if the step was skipped.
    pub loss: f64,
    /// How many samples all ranks learned from, as their [`Loss`]es count them.
    pub samples: u64,
    /// The means over all ranks of what the losses have [named](Loss::with_metric).
    pub metrics: BTreeMap<String, f64>,
    /// The L2 norm of the averaged gradients before clipping. It is taken only for clipping, a
    /// [`Logger`](crate::Logger) or a [hook](crate::Trainer::before_update).
    pub gradient_norm: Option<f64>,
    /// The rate of the weights that are in no parameter group, or NaN if the step was skipped.
    pub learning_rate: f64,
    /// What backward multiplied the loss by, under [`Precision::F16`](crate::Precision::F16).
    pub loss_scale: Option<f64>,
    /// Why all ranks skipped the step, if they did. Weights, running statistics, optimizer,
    /// schedule and step count are then as they were before.
    pub skipped: Option<TensorError>,
    /// How long this rank waited on communication, which includes waiting for slower ranks.
    pub waited: Duration,
    /// What burnring has caused on this rank in the step: bytes between the host and a GPU, waits for
    /// a GPU, and native rounds. Loading the batch is not counted.
    pub counters: Counters,
}

/// The loss of one batch, with the count that weighs it against other batches and ranks.
#[derive(Clone, Debug)]
pub struct Loss {
    pub(crate) mean: Tensor<1>,
    pub(crate) samples: usize,
    pub(crate) metrics: Vec<(String, Weighted)>,
}

/// Lets a step's `forward` return either a [`Loss`] or, if it communicates, a result.
impl From<Loss> for CommResult<Loss> {
    fn from(loss: Loss) -> Self {
        Ok(loss)
    }
}

impl Loss {
    /// A loss that is a mean over `samples` terms: examples, or tokens that are not padding. If
    /// `loss` holds the terms themselves, their mean is taken.
    ///
    /// A loss over no samples is left out of the step, whatever its value.
    pub fn mean(loss: Tensor<1>, samples: usize) -> Self {
        Self { mean: mean_of(loss, samples), samples, metrics: Vec::new() }
    }

    /// Names a value for [`Step::metrics`], such as an accuracy, that is a mean over the same samples as the
    /// loss or holds their terms. It stays on its device until the one read that a step makes anyway.
    ///
    /// Ranks and batches may name different values, up to 1,024 in a run.
    ///
    /// A metric is averaged over batches and ranks by its count. It travels with the loss, so only
    /// a step with a new name takes one more round between the ranks.
    #[must_use]
    pub fn with_metric(self, name: impl Into<String>, value: Tensor<1>) -> Self {
        let samples = self.samples;
        self.with_metric_over(name, value, samples)
    }

    /// Like [`with_metric`](Self::with_metric), for a mean over another `count` of things.
    #[must_use]
    pub fn with_metric_over(
        mut self,
        name: impl Into<String>,
        value: Tensor<1>,
        count: usize,
    ) -> Self {
        if count > 0 {
            let tensor = mean_of(value.without_autodiff(), count);
            self.metrics.push((name.into(), Weighted { tensor, weight: count as f64 }));
        }
        self
    }
}

fn mean_of(terms: Tensor<1>, count: usize) -> Tensor<1> {
    match (count, terms.dims()) {
        (0, _) => terms,
        (_, [1]) => widened(terms),
        _ => widened(terms).mean(),
    }
}
