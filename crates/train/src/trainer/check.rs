//! The one point in a step at which the host waits for its GPU, just before the update.
//!
//! Until here the gradients may be work that is only queued, and that fails if a rank is lost. So each
//! rank reads its losses and the norm in one tensor, makes sure that its card has finished, and tells
//! the others. No rank updates its weights before it has heard that from all.

use std::time::Duration;

use burn::Tensor;
use burn::module::Module;
use burn::tensor::DType;
use burnring_core::{CommResult, ReduceOp};
use burnring_group::Payload;
use burnring_ir::{Handle, TensorError};

use super::Trainer;
use crate::parameters::Role;
use crate::reducer::{Weighted, timed};

/// What the ranks have read, summed over them.
pub(super) struct Checked {
    /// That of the losses that were left unread.
    pub(super) loss: f64,
    /// The global norm of the gradients, if clipping is on.
    pub(super) norm: Option<f64>,
}

impl<M: Module> Trainer<M> {
    pub(super) fn check(
        &self,
        means: &[Option<Tensor<1>>],
        unread: Vec<Weighted>,
        waited: &mut Duration,
    ) -> CommResult<Result<Checked, TensorError>> {
        let clips = self.options.clip_norm.is_some();
        let (weights, mut scalars): (Vec<_>, Vec<_>) =
            unread.into_iter().map(|it| (it.weight, it.tensor)).unzip();
        scalars.extend(clips.then(|| self.sum_of_squares(means)).flatten());
        let own = read_all(scalars).map(|values| {
            let (losses, squares) = values.split_at(weights.len());
            let loss = losses.iter().zip(&weights).map(|(loss, weight)| loss * weight).sum();
            // Where each rank has all gradients, the last bits still depend on its device and threads.
            let counts = self.counted.is_some() || self.teams.whole.rank() == 0;
            vec![loss, if counts { squares.iter().sum() } else { 0.0 }]
        });
        let sums = timed(waited, || {
            self.synchronize().inspect_err(|error| self.release_others(error))?;
            self.teams.whole.all_reduce(Handle::from(own), ReduceOp::Sum)
        })?;
        Ok(sums
            .into_result()
            .map(|sums| Checked { loss: sums[0], norm: clips.then(|| sums[1].sqrt()) }))
    }

    /// Waits for every group whose results the gradients may depend on.
    fn synchronize(&self) -> CommResult<()> {
        self.teams.synchronize()?;
        self.ties.synchronize()?;
        self.forward_groups.lock().iter().try_for_each(|group| group.synchronize())
    }

    /// Scales the gradients, whose global norm is `norm`, down to the limit.
    pub(super) fn clip(&self, means: &mut [Option<Tensor<1>>], norm: f64) {
        let Some(limit) = self.options.clip_norm.filter(|limit| norm > *limit) else { return };
        for (_, mean) in means.iter_mut().enumerate().filter(|(slot, _)| self.is_weight(*slot)) {
            *mean = mean.take().map(|whole| whole.mul_scalar(limit / norm));
        }
    }

    /// Of the gradients that count on this rank, however the ranks divide them.
    fn sum_of_squares(&self, means: &[Option<Tensor<1>>]) -> Option<Tensor<1>> {
        let counts = |slot: usize| self.counted.as_ref().is_none_or(|counted| counted[slot]);
        let own = (0..means.len()).filter(|&slot| self.is_weight(slot) && counts(slot));
        let squares =
            own.filter_map(|slot| Some(means[slot].clone()?.square().sum().cast(DType::F32)));
        squares.reduce(|total, next| next.to_device(&total.device()) + total)
    }

    fn is_weight(&self, slot: usize) -> bool {
        self.replica.parameters.slots[slot].role == Role::Weight
    }
}

/// Reads the device once.
fn read_all(scalars: Vec<Tensor<1>>) -> Result<Vec<f64>, TensorError> {
    let Some(device) = scalars.first().map(Tensor::device) else { return Ok(Vec::new()) };
    let is_wide = scalars.iter().any(|scalar| scalar.dtype() == DType::F64);
    let alike =
        |it: Tensor<1>| it.to_device(&device).cast(if is_wide { DType::F64 } else { DType::F32 });
    let (data, _) = TensorError::catching(|| {
        Tensor::cat(scalars.into_iter().map(alike).collect(), 0).into_host()
    })?;
    Ok(data.iter().collect())
}
