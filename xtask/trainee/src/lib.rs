//! The causal transformer of `cargo xtask bench-memory` and `compare-autocast`.

use burn::nn::attention::MultiHeadAttentionConfig;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{EmbeddingConfig, LayerNorm, LayerNormConfig, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burnring::CommResult;
use burnring::plan::{Attention, Block, Blocks, Embedding, Linear, Plan};
use burnring::train::{Loss, in_f32};

/// The inputs and the targets, each `[sequences, tokens]`.
pub type Batch = [Tensor<2, Int>; 2];

/// How large a [`Transformer`] is.
#[derive(Clone, Copy, serde::Serialize)]
#[allow(missing_docs)]
pub struct Size {
    pub words: usize,
    pub width: usize,
    pub heads: usize,
    pub layers: usize,
}

/// It has its norms first, and no embedding of positions.
#[derive(Module, Debug)]
pub struct Transformer {
    embedding: Block<Embedding>,
    blocks: Blocks<Layer>,
    head: Block<(LayerNorm, Linear)>,
    #[module(skip)]
    plan: Plan,
}

impl Transformer {
    /// Its weights are drawn when they are first used.
    pub fn new(
        Size { words, width, heads, layers }: Size,
        plan: &Plan,
        device: &Device,
    ) -> CommResult<Self> {
        let norm = || LayerNormConfig::new(width).init(device);
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let attention = MultiHeadAttentionConfig::new(width, heads).with_dropout(0.0);
        let layer = |_| {
            Ok(Layer {
                norms: [norm(), norm()],
                attention: plan.attention(attention.init(device))?.causal(true),
                up: plan.columns(linear(width, 4 * width))?,
                down: plan.rows(linear(4 * width, width))?,
            })
        };
        Ok(Self {
            embedding: plan
                .first(plan.embedding(EmbeddingConfig::new(words, width).init(device))?)?,
            blocks: plan.blocks(layers, layer)?,
            head: plan.last((norm(), plan.output_layer(linear(width, words))?))?,
            plan: plan.clone(),
        })
    }

    /// The logits of this rank's tokens.
    pub fn forward(&self, [inputs, _]: &Batch) -> Tensor<3> {
        self.blocks.forward(
            || self.embedding.forward(self.plan.own_tokens(inputs.clone(), 1), Embedding::forward),
            Layer::forward,
            |hidden| {
                self.head
                    .forward(hidden, |(norm, head), hidden| head.forward(normalize(norm, hidden)))
            },
        )
    }

    /// The mean loss of those.
    pub fn cross_entropy(&self, [_, targets]: Batch, logits: Tensor<3>) -> Tensor<1> {
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        cross_entropy.forward(logits.flatten(0, 1), self.plan.own_tokens(targets, 1).flatten(0, 1))
    }

    /// That with its number of tokens.
    pub fn loss(&self, batch: Batch, logits: Tensor<3>) -> Loss {
        let [sequences, tokens, _] = logits.dims();
        Loss::mean(self.cross_entropy(batch, logits), sequences * tokens)
    }
}

/// Some `sequences` of a made-up text, which has a rule to learn.
pub fn batch(
    sequences: impl Iterator<Item = usize> + Clone,
    len: usize,
    words: usize,
    device: &Device,
) -> Batch {
    [0, 1].map(|shift| {
        let word = |row: usize, at: usize| (((at + shift).pow(2) + 97 * row) % words) as i64;
        let all =
            Vec::from_iter(sequences.clone().flat_map(|row| (0..len).map(move |at| word(row, at))));
        let shape = [all.len() / len, len];
        Tensor::from_data(TensorData::new(all, shape), device)
    })
}

#[derive(Module, Debug)]
struct Layer {
    norms: [LayerNorm; 2],
    attention: Attention,
    up: Linear,
    down: Linear,
}

impl Layer {
    fn forward(&self, hidden: Tensor<3>) -> Tensor<3> {
        let hidden = hidden.clone() + self.attention.forward(normalize(&self.norms[0], hidden));
        hidden.clone() + self.down.forward(gelu(self.up.forward(normalize(&self.norms[1], hidden))))
    }
}

fn normalize(norm: &LayerNorm, hidden: Tensor<3>) -> Tensor<3> {
    in_f32(norm, hidden, LayerNorm::forward)
}
