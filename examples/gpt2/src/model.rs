//! GPT-2 from Burn's own layers, with the names that its weights have. Each mode splits it its way.

use burn::nn::attention::{
    MhaInput, MultiHeadAttention, MultiHeadAttentionConfig, generate_autoregressive_mask,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu_approximate;

use crate::folder::Config;

/// Burn's parameters take no memory until they are read, so every rank can start from the whole.
pub(crate) struct Gpt2 {
    /// The embedding of tokens, which also makes the logits.
    pub(crate) wte: Embedding,
    /// The embedding of positions.
    pub(crate) wpe: Embedding,
    pub(crate) h: Vec<Block>,
    pub(crate) ln_f: LayerNorm,
}

#[derive(Module, Debug)]
pub(crate) struct Block {
    pub(crate) ln_1: LayerNorm,
    pub(crate) attn: MultiHeadAttention,
    pub(crate) ln_2: LayerNorm,
    pub(crate) mlp: Mlp,
}

#[derive(Module, Debug)]
pub(crate) struct Mlp {
    pub(crate) c_fc: Linear,
    pub(crate) c_proj: Linear,
}

impl Gpt2 {
    pub(crate) fn new(config: &Config, device: &Device) -> Self {
        let (width, inner) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        let norm = LayerNormConfig::new(width).with_epsilon(config.layer_norm_epsilon);
        let attention = MultiHeadAttentionConfig::new(width, config.n_head).with_dropout(0.0);
        let block = |_| Block {
            ln_1: norm.init(device),
            attn: attention.init(device),
            ln_2: norm.init(device),
            mlp: Mlp {
                c_fc: LinearConfig::new(width, inner).init(device),
                c_proj: LinearConfig::new(inner, width).init(device),
            },
        };
        Self {
            wte: EmbeddingConfig::new(config.vocab_size, width).init(device),
            wpe: EmbeddingConfig::new(config.n_positions, width).init(device),
            h: (0..config.n_layer).map(block).collect(),
            ln_f: norm.init(device),
        }
    }
}

impl Block {
    pub(crate) fn forward(&self, x: Tensor<3>) -> Tensor<3> {
        let input = MhaInput::self_attn(self.ln_1.forward(x.clone())).mask_attn(causal_mask(&x));
        let x = x + self.attn.forward(input).context;
        let inner = gelu_approximate(self.mlp.c_fc.forward(self.ln_2.forward(x.clone())));
        x + self.mlp.c_proj.forward(inner)
    }
}

pub(crate) fn causal_mask(x: &Tensor<3>) -> Tensor<3, Bool> {
    let [sequences, len, _] = x.dims();
    generate_autoregressive_mask(sequences, len, &x.device())
}

/// The input of `wpe` for `tokens`.
pub(crate) fn positions(tokens: &Tensor<2, Int>) -> Tensor<2, Int> {
    Tensor::arange(0..tokens.dims()[1] as i64, &tokens.device()).unsqueeze()
}

/// The logits, with one row for each position of each sequence.
pub(crate) fn logits(wte: &Embedding, hidden: Tensor<3>) -> Tensor<2> {
    hidden.flatten::<2>(0, 1).matmul(wte.weight.val().transpose())
}
