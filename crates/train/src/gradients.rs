use burn::Tensor;
use burnring_ir::TensorError;

use crate::checks::Check;
use crate::flat::plus;

/// The mean gradients of one step, on their way to the optimizer.
pub(crate) struct Gradients {
    /// How many they are the means of.
    pub(crate) samples: f64,
    /// By slot, the mean for the values that this rank updates: a weight's gradient, or the change of a
    /// running statistic. A slot has none if there are no such values, or if it is not `used`.
    pub(crate) means: Vec<Option<Tensor<1>>>,
    /// By slot, whether any rank contributed.
    pub(crate) used: Vec<bool>,
    /// What must hold for the update to be made.
    pub(crate) checks: Vec<Check>,
    /// An errored tensor that some ranks do not know of yet. This one goes on, so that none waits for it.
    pub(crate) failure: Option<TensorError>,
}

impl Gradients {
    /// Adds `term` to the mean of a slot, unless that is not used.
    pub(crate) fn add(&mut self, slot: usize, term: Tensor<1>) {
        self.means[slot] = plus(self.means[slot].take(), self.used[slot].then_some(term));
    }

    /// Returns the tensors of `outcome`, or none once its error is noted.
    pub(crate) fn unless_failed<T>(&mut self, outcome: Result<Vec<T>, TensorError>) -> Vec<T> {
        outcome.unwrap_or_else(|cause| {
            self.failure.get_or_insert(cause);
            Vec::new()
        })
    }
}
