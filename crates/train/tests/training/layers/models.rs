//! A one-block language model with a tied head, whole and split.

use burn::nn::attention::*;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::module::linear;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_train::parallel::*;

use crate::fixture::device;

// No size divides by 2, 3 and 4.
pub(super) const WORDS: usize = 11;
pub(super) const WIDTH: usize = 10;
pub(super) const HEADS: usize = 5;
const HIDDEN: usize = 7;
const PAD: usize = 4;

/// Sequences of equal length.
#[derive(Clone)]
pub(super) struct Text {
    pub inputs: Tensor<2, Int>,
    pub targets: Tensor<2, Int>,
}

impl Text {
    pub(super) fn new(sequences: &[usize], len: usize) -> Self {
        let tokens = |shift: usize| {
            let row = |&row| (shift..shift + len).map(move |at| (at * (row + 2) + row) % WORDS);
            let tokens: Vec<_> = sequences.iter().flat_map(row).map(|it| it as i64).collect();
            Tensor::from_data(TensorData::new(tokens, [sequences.len(), len]), &device())
        };
        Self { inputs: tokens(0), targets: tokens(1) }
    }

    pub(super) fn held_by(self, ring: &RingAttention) -> Self {
        let positions = ring.positions(self.inputs.dims()[1]);
        let own = |all: Tensor<2, Int>| all.select(1, Tensor::from_data(&positions[..], &device()));
        Self { inputs: own(self.inputs), targets: own(self.targets) }
    }

    /// How many targets are not padding.
    pub(super) fn counted(&self) -> usize {
        self.targets.to_data().iter::<i64>().filter(|&it| it != PAD as i64).count()
    }

    fn causal_mask(&self) -> Tensor<3, Bool> {
        let [sequences, len] = self.inputs.dims();
        generate_autoregressive_mask(sequences, len, &device())
    }
}

fn cross_entropy() -> CrossEntropyLossConfig {
    CrossEntropyLossConfig::new().with_pad_tokens(Some(vec![PAD]))
}

fn attention() -> MultiHeadAttentionConfig {
    MultiHeadAttentionConfig::new(WIDTH, HEADS).with_dropout(0.0)
}

#[derive(Module, Debug)]
pub(super) struct Whole {
    words: Embedding,
    attention: MultiHeadAttention,
    up: Linear,
    down: Linear,
}

impl Whole {
    pub(super) fn init() -> Self {
        Self {
            words: EmbeddingConfig::new(WORDS, WIDTH).init(&device()),
            attention: attention().init(&device()),
            up: LinearConfig::new(WIDTH, HIDDEN).init(&device()),
            down: LinearConfig::new(HIDDEN, WIDTH).init(&device()),
        }
    }

    pub(super) fn loss(&self, text: Text) -> Tensor<1> {
        let hidden = self.words.forward(text.inputs.clone());
        let input = MhaInput::self_attn(hidden.clone()).mask_attn(text.causal_mask());
        self.finish(hidden + self.attention.forward(input).context, text.targets)
    }

    /// The loss of this rank's part of each sequence.
    pub(super) fn loss_on(&self, ring: &RingAttention, own: Text) -> CommResult<Tensor<1>> {
        let hidden = self.words.forward(own.inputs);
        Ok(self.finish(hidden.clone() + ring.attend(&self.attention, hidden)?, own.targets))
    }

    fn finish(&self, hidden: Tensor<3>, targets: Tensor<2, Int>) -> Tensor<1> {
        let hidden = hidden.clone() + self.down.forward(self.up.forward(hidden).tanh());
        let logits = linear(hidden.flatten(0, 1), self.words.weight.val().transpose(), None);
        cross_entropy().init(&device()).forward(logits, targets.flatten(0, 1))
    }
}

#[derive(Module, Debug)]
pub(super) struct Split {
    words: ParallelEmbedding,
    attention: ParallelAttention,
    up: ColumnParallelLinear,
    down: RowParallelLinear,
    cross_entropy: ParallelCrossEntropy,
}

impl Split {
    pub(super) fn init(group: &ProcessGroup) -> CommResult<Self> {
        let device = &device();
        Ok(Self {
            words: ParallelEmbedding::init(&EmbeddingConfig::new(WORDS, WIDTH), group, device)?,
            attention: ParallelAttention::init(&attention(), group, device)?,
            up: ColumnParallelLinear::init(&LinearConfig::new(WIDTH, HIDDEN), group, device)?,
            down: RowParallelLinear::init(&LinearConfig::new(HIDDEN, WIDTH), group, device)?,
            cross_entropy: ParallelCrossEntropy::new(&cross_entropy(), group)?,
        })
    }

    pub(super) fn from_whole(whole: Whole, group: &ProcessGroup) -> Self {
        Self {
            words: ParallelEmbedding::from_whole(whole.words, group).unwrap(),
            attention: ParallelAttention::from_whole(whole.attention, group).unwrap(),
            up: ColumnParallelLinear::from_whole(whole.up, group).unwrap(),
            down: RowParallelLinear::from_whole(whole.down, group).unwrap(),
            cross_entropy: ParallelCrossEntropy::new(&cross_entropy(), group).unwrap(),
        }
    }

    pub(super) fn loss(&self, text: Text) -> CommResult<Tensor<1>> {
        let hidden = self.words.forward(text.inputs.clone())?;
        let input = AttentionInput::self_attn(hidden.clone()).mask_attn(text.causal_mask());
        self.finish(hidden + self.attention.forward(input)?, text.targets)
    }

    /// The loss of this rank's part of each sequence.
    pub(super) fn loss_on(&self, ring: &RingAttention, own: Text) -> CommResult<Tensor<1>> {
        let hidden = self.words.forward(own.inputs)?;
        let ([sequences, len, _], attention) = (hidden.dims(), &self.attention);
        let heads = |layer: &ColumnParallelLinear| {
            let shape = [sequences as i64, len as i64, -1, (WIDTH / HEADS) as i64];
            CommResult::Ok(layer.forward(hidden.clone())?.reshape(shape).swap_dims(1, 2))
        };
        let context = ring.forward(
            heads(&attention.query)?,
            heads(&attention.key)?,
            heads(&attention.value)?,
        )?;
        let context = attention.output.forward(context.swap_dims(1, 2).flatten(2, 3))?;
        self.finish(hidden + context, own.targets)
    }

    fn finish(&self, hidden: Tensor<3>, targets: Tensor<2, Int>) -> CommResult<Tensor<1>> {
        let hidden = hidden.clone() + self.down.forward(self.up.forward(hidden)?.tanh())?;
        let logits = self.words.logits(hidden.flatten(0, 1))?;
        self.cross_entropy.forward(logits, targets.flatten(0, 1))
    }
}
