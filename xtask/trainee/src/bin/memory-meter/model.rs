//! A causal transformer whose parts may be sharded, and whose attention may go round a ring.

use burn::nn::attention::{
    MhaInput, MultiHeadAttention, MultiHeadAttentionConfig, generate_autoregressive_mask,
};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burnring::parallel::RingAttention;
use burnring::sharding::{Inputs, Sharded};
use burnring::{CommResult, ProcessGroup};

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub(crate) words: usize,
    pub(crate) width: usize,
    pub(crate) heads: usize,
    pub(crate) layers: usize,
}

#[derive(Module, Debug)]
pub(crate) struct Model {
    embedding: Part<Embedding>,
    blocks: Vec<Part<Block>>,
    head: Part<(LayerNorm, Linear)>,
}

impl Model {
    pub(crate) fn new(
        size: Size,
        shards: Option<&ProcessGroup>,
        device: &Device,
    ) -> CommResult<Self> {
        let Size { words, width, heads, layers } = size;
        let norm = || LayerNormConfig::new(width).init(device);
        let linear = |from, to| LinearConfig::new(from, to).init(device);
        let block = || Block {
            norms: [norm(), norm()],
            attention: MultiHeadAttentionConfig::new(width, heads).with_dropout(0.0).init(device),
            up: linear(width, 4 * width),
            down: linear(4 * width, width),
        };
        Ok(Self {
            embedding: Part::new(EmbeddingConfig::new(words, width).init(device), shards)?,
            blocks: (0..layers).map(|_| Part::new(block(), shards)).collect::<CommResult<_>>()?,
            head: Part::new((norm(), linear(width, words)), shards)?,
        })
    }

    pub(crate) fn loss(
        &self,
        [inputs, targets]: [Tensor<2, Int>; 2],
        ring: Option<&RingAttention>,
    ) -> CommResult<Tensor<1>> {
        let mut hidden = self.embedding.forward(inputs, |table, words| Ok(table.forward(words)))?;
        for block in &self.blocks {
            let ring = ring.cloned();
            hidden =
                block.forward(hidden, move |block, hidden| block.forward(hidden, ring.as_ref()))?;
        }
        let logits = self
            .head
            .forward(hidden, |(norm, head), hidden| Ok(head.forward(norm.forward(hidden))))?;
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        Ok(cross_entropy.forward(logits.flatten(0, 1), targets.flatten(0, 1)))
    }
}

#[derive(Module, Debug)]
struct Block {
    norms: [LayerNorm; 2],
    attention: MultiHeadAttention,
    up: Linear,
    down: Linear,
}

impl Block {
    fn forward(&self, hidden: Tensor<3>, ring: Option<&RingAttention>) -> CommResult<Tensor<3>> {
        let ([sequences, len, _], normed) = (hidden.dims(), self.norms[0].forward(hidden.clone()));
        let context = match ring {
            Some(ring) => ring.attend(&self.attention, normed)?,
            None => {
                let mask = generate_autoregressive_mask(sequences, len, &hidden.device());
                self.attention.forward(MhaInput::self_attn(normed).mask_attn(mask)).context
            }
        };
        let hidden = hidden + context;
        Ok(hidden.clone() + self.down.forward(gelu(self.up.forward(self.norms[1].forward(hidden)))))
    }
}

#[derive(Module, Debug)]
enum Part<M> {
    Whole(M),
    Sharded(Sharded<M>),
}

impl<M: Module + 'static> Part<M> {
    fn new(module: M, shards: Option<&ProcessGroup>) -> CommResult<Self> {
        match shards {
            Some(group) => Sharded::new(group, module).map(Self::Sharded),
            None => Ok(Self::Whole(module)),
        }
    }

    fn forward<I: Inputs>(
        &self,
        input: I,
        run: impl Fn(&M, I) -> CommResult<Tensor<3>> + Send + 'static,
    ) -> CommResult<Tensor<3>> {
        match self {
            Self::Whole(module) => run(module, input),
            Self::Sharded(block) => block.try_forward(input, run),
        }
    }
}
