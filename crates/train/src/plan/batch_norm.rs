use burn::Tensor;
use burn::nn::BatchNorm;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use super::Plan;
use super::transparent::transparent;
use crate::parallel::{Losses, all_gather};
use crate::precision::in_f32;
use crate::unwinding::or_unwind;

/// Burn's `BatchNorm` with the mean and variance of all ranks' samples, as one process would have them. It
/// computes in at least `f32`.
///
/// In training every rank must call it equally often, and may have any number of samples. An elastic job refuses
/// it. Evaluation and a frozen layer use the running statistics, and involve no other rank.
#[derive(Clone, Debug)]
pub struct SyncBatchNorm {
    module: BatchNorm,
    group: ProcessGroup,
}

transparent!(SyncBatchNorm);

impl Plan {
    /// Has `layer` normalise over the ranks whose gradients are averaged.
    pub fn batch_norm(&self, layer: BatchNorm) -> SyncBatchNorm {
        SyncBatchNorm::new(layer, self.averaging_group())
    }
}

impl SyncBatchNorm {
    /// Has `layer` normalise over the ranks of `group`.
    pub fn new(layer: BatchNorm, group: &ProcessGroup) -> Self {
        Self { module: layer, group: group.clone() }
    }

    /// Maps `[samples, channels, ..]` to the same shape.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let _line = crate::user_line::here().enter();
        // An elastic job of one rank may grow.
        let is_alone = self.group.world_size() == 1 && self.group.min_ranks().is_none();
        let is_training = input.device().is_autodiff() && self.module.training.is_enabled();
        in_f32(&self.module, input, |layer, input| match is_training && !is_alone {
            true => or_unwind(normalize(layer, &self.group, input)),
            false => layer.forward(input),
        })
    }
}

fn normalize<const D: usize>(
    layer: &BatchNorm,
    group: &ProcessGroup,
    input: Tensor<D>,
) -> CommResult<Tensor<D>> {
    let channels = input.dims()[1];
    let count = input.shape().num_elements() / channels;
    let zeros = Tensor::<2>::zeros([channels, 1], (&input.device(), input.dtype()));
    let [own_mean, own_variance] = match count {
        0 => [zeros.clone(), zeros.clone()],
        _ => {
            let values = input.clone().swap_dims(0, 1).reshape([channels, count]);
            let mean = values.clone().mean_dim(1);
            [mean.clone(), (values - mean).square().mean_dim(1)]
        }
    };
    // Sums of squares would lose the variance of values that are far from zero.
    let own = Tensor::stack::<3>(vec![zeros + count as f64, own_mean, own_variance], 0);
    let all = all_gather(group, own, 2, Losses::Summed)?;
    let [counts, means, variances] = [0, 1, 2].map(|row| all.clone().narrow(0, row, 1));
    let counts = counts.detach();
    let shares = counts.clone() / counts.sum_dim(2);
    let mean = (means.clone() * shares.clone()).sum_dim(2);
    let variance = ((variances + (means - mean.clone()).square()) * shares).sum_dim(2);
    let [mean, variance] = [mean, variance].map(|it| it.reshape([channels]));

    for (running, value) in [(&layer.running_mean, &mean), (&layer.running_var, &variance)] {
        let moved =
            running.value_sync() * (1.0 - layer.momentum) + value.clone().detach() * layer.momentum;
        running.update(moved.detach());
    }
    if count == 0 {
        return Ok(input);
    }
    let shape: [usize; D] = std::array::from_fn(|dim| if dim == 1 { channels } else { 1 });
    let scale = layer.gamma.val() / (variance + layer.epsilon).sqrt();
    Ok((input - mean.reshape(shape)) * scale.reshape(shape) + layer.beta.val().reshape(shape))
}
