//! `tensor`: each rank runs the whole batch through its share of the heads, of the feed-forward
//! features and of the vocabulary.

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, LayerNorm};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burnring::parallel::{
    AttentionInput, ColumnParallelLinear, Losses, ParallelAttention, ParallelCrossEntropy,
    ParallelEmbedding, RowParallelLinear, all_gather,
};
use burnring::train::{Batches, Loss, Step, Trainer};
use burnring::{CommResult, ProcessGroup};

use super::{Mode, Recipe};
use crate::data::Batch;
use crate::model::{Gpt, Layer, causal_mask, places};
use crate::writer::{Writer, last_row};

pub(crate) struct TensorParallel {
    group: ProcessGroup,
    cross_entropy: ParallelCrossEntropy,
}

impl Mode for TensorParallel {
    type Model = Share;

    fn start(group: &ProcessGroup, recipe: Recipe) -> CommResult<(Self, Trainer<Share>)> {
        let Recipe { whole, optimizer, schedule, options } = recipe;
        let mesh = group.mesh(&[("tensor", group.world_size())])?;
        let tensor = mesh.group("tensor")?;
        let cross_entropy = ParallelCrossEntropy::new(&CrossEntropyLossConfig::new(), tensor)?;
        let model = Share::of(whole, tensor)?;
        let trainer = Trainer::on_mesh(&mesh, model, optimizer, schedule, options)?;
        Ok((Self { group: tensor.clone(), cross_entropy }, trainer))
    }

    fn step(
        &self,
        trainer: &mut Trainer<Share>,
        batches: &mut Batches<Batch>,
    ) -> CommResult<Option<Step>> {
        trainer.step(batches, |model, Batch { inputs, targets }| {
            let (logits, count) = (model.forward(inputs)?, targets.shape().num_elements());
            let loss = self.cross_entropy.forward(logits.flatten(0, 1), targets.flatten(0, 1))?;
            CommResult::Ok(Loss::mean(loss, count))
        })
    }

    fn sample(&self, trainer: &Trainer<Share>, writer: &Writer) -> CommResult<Vec<u8>> {
        let model = trainer.model().valid();
        writer.write(|bytes| {
            all_gather(&self.group, model.forward(bytes)?, 2, Losses::Repeated).map(last_row)
        })
    }
}

/// A [`Gpt`] with parallel layers under the same names.
#[derive(Module, Debug)]
pub(crate) struct Share {
    bytes: ParallelEmbedding,
    positions: Embedding,
    layers: Vec<LayerShare>,
    norm: LayerNorm,
}

impl Share {
    fn of(Gpt { bytes, positions, layers, norm }: Gpt, group: &ProcessGroup) -> CommResult<Self> {
        let bytes = ParallelEmbedding::from_whole(bytes, group)?;
        let layers = layers.into_iter().map(|layer| LayerShare::of(layer, group));
        Ok(Self { bytes, positions, layers: layers.collect::<CommResult<_>>()?, norm })
    }

    /// The logits of this rank's part of the vocabulary.
    fn forward(&self, bytes: Tensor<2, Int>) -> CommResult<Tensor<3>> {
        let hidden = self.positions.forward(places(&bytes)) + self.bytes.forward(bytes)?;
        let hidden = self.layers.iter().try_fold(hidden, |hidden, layer| layer.forward(hidden))?;
        self.bytes.logits(self.norm.forward(hidden))
    }
}

#[derive(Module, Debug)]
struct LayerShare {
    mha: ParallelAttention,
    pwff: FeedForwardShare,
    norm_1: LayerNorm,
    norm_2: LayerNorm,
}

#[derive(Module, Debug)]
struct FeedForwardShare {
    linear_inner: ColumnParallelLinear,
    linear_outer: RowParallelLinear,
}

impl LayerShare {
    fn of(
        Layer { mha, pwff, norm_1, norm_2, .. }: Layer,
        group: &ProcessGroup,
    ) -> CommResult<Self> {
        let pwff = FeedForwardShare {
            linear_inner: ColumnParallelLinear::from_whole(pwff.linear_inner, group)?,
            linear_outer: RowParallelLinear::from_whole(pwff.linear_outer, group)?,
        };
        Ok(Self { mha: ParallelAttention::from_whole(mha, group)?, pwff, norm_1, norm_2 })
    }

    fn forward(&self, hidden: Tensor<3>) -> CommResult<Tensor<3>> {
        // Burn's layer too puts `norm_2` before attention.
        let input = AttentionInput::self_attn(self.norm_2.forward(hidden.clone()));
        let hidden = self.mha.forward(input.mask_attn(causal_mask(&hidden)))? + hidden;
        let features = gelu(self.pwff.linear_inner.forward(self.norm_1.forward(hidden.clone()))?);
        Ok(self.pwff.linear_outer.forward(features)? + hidden)
    }
}
