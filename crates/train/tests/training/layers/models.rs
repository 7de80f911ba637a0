//! A one-block language model with a tied head, whole and split.

use burn::nn::attention::*;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::module::linear;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_train::parallel::*;
use burnring_train::sharding::Sharded;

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

    pub(super) fn one_by_one(self) -> Vec<Self> {
        let sequences = self.inputs.split(1, 0).into_iter().zip(self.targets.split(1, 0));
        sequences.map(|(inputs, targets)| Self { inputs, targets }).collect()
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
        finish(&self.words, [&self.up, &self.down], hidden, targets)
    }
}

/// All that follows attention.
fn finish(
    words: &Embedding,
    [up, down]: [&Linear; 2],
    hidden: Tensor<3>,
    targets: Tensor<2, Int>,
) -> Tensor<1> {
    let hidden = hidden.clone() + down.forward(up.forward(hidden).tanh());
    let logits = linear(hidden.flatten(0, 1), words.weight.val().transpose(), None);
    cross_entropy().init(&device()).forward(logits, targets.flatten(0, 1))
}

/// A [`Whole`] whose attention, with the ring inside it, is a sharded block.
#[derive(Module, Debug)]
pub(super) struct WithShards {
    words: Embedding,
    attention: Sharded<MultiHeadAttention>,
    up: Linear,
    down: Linear,
}

impl WithShards {
    pub(super) fn of(Whole { words, attention, up, down }: Whole, group: &ProcessGroup) -> Self {
        Self { words, attention: Sharded::new(group, attention).unwrap(), up, down }
    }

    pub(super) fn gather(self) -> Whole {
        let Self { words, attention, up, down } = self;
        Whole { words, attention: attention.gather().unwrap(), up, down }
    }

    pub(super) fn loss_on(&self, ring: &RingAttention, own: Text) -> CommResult<Tensor<1>> {
        let (hidden, ring) = (self.words.forward(own.inputs), ring.clone());
        let attend = move |layer: &MultiHeadAttention, hidden| ring.attend(layer, hidden);
        let hidden = hidden.clone() + self.attention.try_forward(hidden, attend)?;
        Ok(finish(&self.words, [&self.up, &self.down], hidden, own.targets))
    }
}

/// One of the two stages of a [`Whole`], which are cut either before or after attention.
#[derive(Module, Debug)]
pub(super) struct Stage {
    words: Embedding,
    attention: Option<MultiHeadAttention>,
    feed_forward: Option<[Linear; 2]>,
}

impl Stage {
    pub(super) fn of(
        Whole { words, attention, up, down }: Whole,
        stage: usize,
        attends: usize,
    ) -> Self {
        let feed_forward = (stage == 1).then_some([up, down]);
        Self { words, attention: (stage == attends).then_some(attention), feed_forward }
    }

    pub(super) fn hidden(
        &self,
        ring: &RingAttention,
        own: &Text,
        input: Option<Tensor<3>>,
    ) -> CommResult<Tensor<3>> {
        let hidden = input.unwrap_or_else(|| self.words.forward(own.inputs.clone()));
        let Some(attention) = &self.attention else { return Ok(hidden) };
        Ok(hidden.clone() + ring.attend(attention, hidden)?)
    }

    pub(super) fn loss(&self, own: Text, hidden: Tensor<3>) -> Tensor<1> {
        finish(&self.words, self.feed_forward.as_ref().unwrap().each_ref(), hidden, own.targets)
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
