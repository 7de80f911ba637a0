//! The whole model, and its loss.

use std::sync::Arc;

use burn::nn;
use burn::prelude::*;
use burn::tensor::DType;
use burnring::CommResult;
use burnring::plan::{Block, Blocks, Embedding, Linear, Plan};

use super::config::Config;
use super::layer::{Layer, RmsNorm};
use super::projection::Weights;
use crate::settings::Lora;

/// About how many logits exist at once. A few tensors of that size are all that the loss holds.
const LOGITS_AT_ONCE: usize = 1 << 23;

#[derive(Module, Debug)]
pub(crate) struct Llama {
    embed_tokens: Block<Embedding>,
    layers: Blocks<Layer>,
    norm: Block<RmsNorm>,
    /// Unless the embedding serves.
    lm_head: Option<Block<Linear>>,
    #[module(skip)]
    config: Arc<Config>,
    #[module(skip)]
    plan: Plan,
}

/// This rank's tokens of some sequences. Each tensor is `[sequences, own tokens]`.
#[derive(Clone, Debug)]
pub(crate) struct Tokens {
    pub ids: Tensor<2, Int>,
    /// Within their example.
    pub positions: Tensor<2, Int>,
    /// The place in the sequence of the first token that each sees.
    pub starts: Tensor<2, Int>,
}

/// The tokens that the loss counts. Neither tensor is empty, even if `count` is 0.
#[derive(Clone, Debug)]
pub(crate) struct Targets {
    /// Where the token before each lies among all [`Tokens`], end to end.
    pub places: Tensor<1, Int>,
    pub ids: Tensor<1, Int>,
    pub count: usize,
}

impl Llama {
    pub(crate) fn new(
        config: &Config,
        lora: Option<Lora>,
        plan: &Plan,
        device: &Device,
    ) -> CommResult<Self> {
        let weights = Weights { plan, device, deviation: config.initial_deviation, lora };
        let table =
            plan.embedding(nn::Embedding { weight: weights.matrix([config.words, config.width]) })?;
        let head = || {
            plan.output_layer(nn::Linear {
                weight: weights.matrix([config.width, config.words]),
                bias: None,
            })
        };
        Ok(Self {
            embed_tokens: if config.is_tied {
                plan.first_and_last(table)?
            } else {
                plan.first(table)?
            },
            layers: plan.blocks(config.layers, |_| Layer::new(config, weights))?,
            norm: plan.last(RmsNorm::new(config, config.width, weights))?,
            lm_head: (!config.is_tied).then(|| plan.last(head()?)).transpose()?,
            config: Arc::new(config.clone()),
            plan: plan.clone(),
        })
    }

    /// The mean cross-entropy of the `targets`.
    pub(crate) fn loss(&self, tokens: &Tokens, targets: &Targets) -> Tensor<1> {
        // Each piece makes a whole gradient of the head, beside which fewer logits than this save little.
        let wanted = (LOGITS_AT_ONCE / self.config.words).max(self.config.width.div_ceil(8));
        let pieces = ((targets.count + wanted / 2) / wanted).max(1);
        let piece = targets.count.div_ceil(pieces).max(1);
        self.run(tokens, |hidden| {
            let inputs =
                (hidden.flatten::<2>(0, 1).select(0, targets.places.clone()), targets.ids.clone());
            let sum = match &self.lm_head {
                Some(head) => in_pieces(head, inputs, piece, Linear::forward),
                None => in_pieces(&self.embed_tokens, inputs, piece, Embedding::logits),
            };
            sum / targets.count.max(1) as f64
        })
    }

    /// The logits of what follows the token at `place` of the only sequence.
    pub(crate) fn logits_after(&self, tokens: &Tokens, place: usize) -> Tensor<3> {
        self.run(tokens, |hidden| {
            let hidden = self.plan.all_tokens(hidden, 1).narrow(1, place, 1);
            match &self.lm_head {
                Some(head) => head.forward(hidden, Linear::forward),
                None => self.embed_tokens.forward(hidden, Embedding::logits),
            }
        })
    }

    fn embed(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let hidden = self.embed_tokens.forward(ids.clone(), Embedding::forward);
        let Some(padding) = self.config.padding else { return hidden };
        let is_padding = ids.equal_elem(padding).unsqueeze_dim::<3>(2).expand(hidden.dims());
        hidden.clone().mask_where(is_padding, hidden.detach())
    }

    fn run<const D: usize>(
        &self,
        tokens: &Tokens,
        finish: impl FnOnce(Tensor<3>) -> Tensor<D>,
    ) -> Tensor<D> {
        let (rotation, starts) =
            (self.config.rope.at(tokens.positions.clone()), tokens.starts.clone());
        self.layers.forward(
            || self.embed(tokens.ids.clone()),
            move |layer, hidden| layer.forward(hidden, &rotation, starts.clone()),
            |hidden| finish(self.norm.forward(hidden, RmsNorm::forward)),
        )
    }
}

/// The sum of the cross-entropies, whose logits are made for `piece` tokens at a time, and again in backward.
fn in_pieces<M: Module + 'static>(
    head: &Block<M>,
    inputs: (Tensor<2>, Tensor<1, Int>),
    piece: usize,
    logits: fn(&M, Tensor<2>) -> Tensor<2>,
) -> Tensor<1> {
    let of_piece = move |head: &M, (hidden, ids): (Tensor<2>, Tensor<1, Int>)| {
        let logits = logits(head, hidden).cast(DType::F32);
        let logits = logits.clone() - logits.detach().max_dim(1);
        (logits.clone().exp().sum_dim(1).log() - logits.gather(1, ids.unsqueeze_dim(1))).sum()
    };
    // Within a block that is recomputed itself, backward would hold all pieces at once.
    head.clone().recompute(false).forward(inputs, move |head, (hidden, ids)| {
        let pieces = hidden.split(piece, 0).into_iter().zip(ids.split(piece, 0));
        let sums = pieces.map(|inputs| burnring::plan::recompute(head, inputs, of_piece));
        Tensor::cat(sums.collect(), 0).sum()
    })
}
