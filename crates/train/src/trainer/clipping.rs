//! Limits the norm of the whole model's gradient, however the ranks divide it.

use std::time::Duration;

use burn::Tensor;
use burn::module::Module;
use burn::tensor::DType;
use burnring_core::{CommResult, ReduceOp};
use burnring_ir::{Handle, TensorError};

use super::{Trainer, read};
use crate::parameters::Role;
use crate::reducer::timed;

impl<M: Module> Trainer<M> {
    /// Scales the gradients down to a global norm of at most `limit`, and returns the norm before.
    pub(super) fn clip(
        &self,
        means: &mut [Option<Tensor<1>>],
        limit: f64,
        waited: &mut Duration,
    ) -> CommResult<f64> {
        let is_weight = |slot: usize| self.replica.parameters.slots[slot].role == Role::Weight;
        let counts = |slot: usize| self.counted.as_ref().is_none_or(|counted| counted[slot]);
        let own = (0..means.len()).filter(|&slot| is_weight(slot) && counts(slot));
        let own = sum_of_squares(own.filter_map(|slot| means[slot].as_ref()));
        // Even where each rank has all gradients, the last bits depend on its device and threads.
        let op = if self.counted.is_some() { ReduceOp::Sum } else { ReduceOp::Max };
        let own = Handle::from(own).map(|squares| vec![squares]);
        let norm = timed(waited, || self.teams.whole.all_reduce(own, op))?.into_result()?[0].sqrt();
        if norm > limit {
            for (_, mean) in means.iter_mut().enumerate().filter(|(slot, _)| is_weight(*slot)) {
                *mean = mean.take().map(|whole| whole.mul_scalar(limit / norm));
            }
        }
        Ok(norm)
    }
}

/// Reads the device once.
fn sum_of_squares<'a>(tensors: impl Iterator<Item = &'a Tensor<1>>) -> Result<f64, TensorError> {
    let squares = tensors.map(|t| t.clone().square().sum().cast(DType::F32));
    let total = squares.reduce(|total, next| next.to_device(&total.device()) + total);
    total.map_or(Ok(0.0), read)
}
