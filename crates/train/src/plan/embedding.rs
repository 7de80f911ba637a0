use burn::nn;
use burn::tensor::module::linear;
use burn::tensor::{Int, Tensor};
use burnring_core::CommResult;

use super::Plan;
use super::config::Axis;
use super::transparent::Either::{Left as Whole, Right as Divided};
use super::transparent::{Either, transparent};
use crate::parallel::{Losses, ParallelEmbedding, all_gather, look_up};
use crate::precision::cast_for;
use crate::unwinding::or_unwind;

/// Burn's `Embedding`, whose words the `tensor` ranks of its [`Plan`] split.
#[derive(Clone, Debug)]
pub struct Embedding {
    module: Either<nn::Embedding, ParallelEmbedding>,
}

transparent!(Embedding);

impl Plan {
    /// Keeps this rank's words of `whole`.
    ///
    /// # Errors
    ///
    /// If there are more `tensor` ranks than words.
    pub fn embedding(&self, whole: nn::Embedding) -> CommResult<Embedding> {
        let module = match self.dividing(Axis::Tensor) {
            Some(group) => Divided(ParallelEmbedding::from_whole(whole, group)?),
            None => Whole(whole),
        };
        Ok(Embedding { module })
    }
}

impl Embedding {
    /// Maps `[batch, tokens]` to `[batch, tokens, d_model]`. The gradients of a word's uses add up in at least `f32`.
    #[track_caller]
    pub fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
        match &self.module {
            Whole(whole) => look_up(whole.weight.val(), tokens),
            Divided(split) => or_unwind(split.forward(tokens)),
        }
    }

    /// The output layer that is tied to the embedding. It maps `[.., d_model]` to the logits of all words.
    #[track_caller]
    pub fn logits<const D: usize>(&self, hidden: Tensor<D>) -> Tensor<D> {
        match &self.module {
            Whole(whole) => {
                linear(cast_for(&whole.weight, hidden), whole.weight.val().transpose(), None)
            }
            Divided(split) => {
                let own = or_unwind(split.logits(cast_for(split.weight.param(), hidden)));
                or_unwind(all_gather(&split.group, own, D - 1, Losses::Repeated))
            }
        }
    }
}
