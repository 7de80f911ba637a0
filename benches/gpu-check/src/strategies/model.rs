//! A tiny transformer with something for each strategy to divide.

use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burnring::parallel::{
    AttentionInput, ColumnParallelLinear, ParallelAttention, RingAttention, RowParallelLinear,
};
use burnring::{CommResult, ProcessGroup};

/// Any number of ranks up to `MAX_RANKS` divides these.
pub(super) const WIDTH: usize = 24;
pub(super) const TOKENS: usize = 24;

#[derive(Module, Debug)]
pub(super) struct Block {
    attention: MultiHeadAttention,
    inner: Linear,
    outer: Linear,
}

impl Block {
    pub(super) fn new(heads: usize, device: &Device) -> Self {
        let linear = || LinearConfig::new(WIDTH, WIDTH).init(device);
        let attention = MultiHeadAttentionConfig::new(WIDTH, heads).with_dropout(0.0).init(device);
        Self { attention, inner: linear(), outer: linear() }
    }

    pub(super) fn forward(&self, hidden: Tensor<3>) -> Tensor<3> {
        let context = self.attention.forward(MhaInput::self_attn(hidden.clone())).context;
        self.feed_forward(hidden + context)
    }

    pub(super) fn on_ring(&self, ring: &RingAttention, hidden: Tensor<3>) -> CommResult<Tensor<3>> {
        Ok(self.feed_forward(hidden.clone() + ring.attend(&self.attention, hidden)?))
    }

    fn feed_forward(&self, hidden: Tensor<3>) -> Tensor<3> {
        hidden.clone() + self.outer.forward(self.inner.forward(hidden).tanh())
    }
}

/// One rank's heads and features of a [`Block`].
#[derive(Module, Debug)]
pub(super) struct SplitBlock {
    attention: ParallelAttention,
    inner: ColumnParallelLinear,
    outer: RowParallelLinear,
}

impl SplitBlock {
    pub(super) fn of(whole: Block, group: &ProcessGroup) -> CommResult<Self> {
        Ok(Self {
            attention: ParallelAttention::from_whole(whole.attention, group)?,
            inner: ColumnParallelLinear::from_whole(whole.inner, group)?,
            outer: RowParallelLinear::from_whole(whole.outer, group)?,
        })
    }

    pub(super) fn forward(&self, hidden: Tensor<3>) -> CommResult<Tensor<3>> {
        let hidden = hidden.clone() + self.attention.forward(AttentionInput::self_attn(hidden))?;
        Ok(hidden.clone() + self.outer.forward(self.inner.forward(hidden)?.tanh())?)
    }
}
