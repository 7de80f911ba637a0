//! Attention that is split by heads.

use burn::module::Module;
use burn::nn::Dropout;
use burn::nn::attention::{MultiHeadAttention, MultiHeadAttentionConfig};
use burn::tensor::{Bool, Device, Distribution, Tensor};
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use super::collectives::shared_input;
use super::heads::{NOT_FOR_RING, attention_weights, by_head, by_token, drops_out};
use super::shares::{Origin, own_share};
use super::{ColumnParallelLinear, RingAttention, RowParallelLinear, invalid};

/// A [`MultiHeadAttention`] of which each rank computes some heads. All ranks pass the same input
/// and get the same output.
///
/// ```
/// # use burn::{nn::attention::*, prelude::*};
/// # use burnring_train::parallel::{AttentionInput, ParallelAttention};
/// # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default());
/// let attention = ParallelAttention::init(&MultiHeadAttentionConfig::new(8, 4), &group, &device)?;
/// let input = AttentionInput::self_attn(Tensor::ones([2, 5, 8], &device));
/// let context = attention.forward(input.mask_attn(generate_autoregressive_mask(2, 5, &device)))?;
/// assert_eq!(context.dims(), [2, 5, 8]);
/// # burnring_core::CommResult::Ok(())
/// ```
#[derive(Module, Debug)]
pub struct ParallelAttention {
    /// The queries of this rank's heads.
    pub query: ColumnParallelLinear,
    /// The keys of this rank's heads.
    pub key: ColumnParallelLinear,
    /// The values of this rank's heads.
    pub value: ColumnParallelLinear,
    /// Mixes the heads of all ranks.
    pub output: RowParallelLinear,
    dropout: Dropout,
    heads: usize,
    head_width: usize,
    min_float: f64,
    quiet_softmax: bool,
    #[module(skip)]
    group: ProcessGroup,
}

/// The input of [`ParallelAttention`]. It mirrors Burn's `MhaInput`, whose fields are private.
#[derive(Clone, Debug)]
pub struct AttentionInput {
    query: Tensor<3>,
    /// The key and the value, unless both are the query.
    memory: Option<[Tensor<3>; 2]>,
    mask_pad: Option<Tensor<2, Bool>>,
    mask_attn: Option<Tensor<3, Bool>>,
}

impl AttentionInput {
    /// Self-attention on `[batch, tokens, d_model]`.
    pub fn self_attn(tensor: Tensor<3>) -> Self {
        Self { query: tensor, memory: None, mask_pad: None, mask_attn: None }
    }

    /// A query `[batch, queries, d_model]`, and a key and a value `[batch, keys, d_model]`.
    pub fn new(query: Tensor<3>, key: Tensor<3>, value: Tensor<3>) -> Self {
        Self { memory: Some([key, value]), ..Self::self_attn(query) }
    }

    /// Hides the keys at which `mask`, `[batch, keys]`, is true.
    #[must_use]
    pub fn mask_pad(self, mask: Tensor<2, Bool>) -> Self {
        Self { mask_pad: Some(mask), ..self }
    }

    /// Hides a key from a query where `mask`, `[batch, queries, keys]`, is true.
    #[must_use]
    pub fn mask_attn(self, mask: Tensor<3, Bool>) -> Self {
        Self { mask_attn: Some(mask), ..self }
    }

    /// The masks, shaped like the scores.
    pub(crate) fn masks(&self) -> CommResult<Vec<Tensor<4, Bool>>> {
        let query = self.query.dims();
        let [key, value] =
            self.memory.as_ref().map_or([query; 2], |it| it.each_ref().map(Tensor::dims));
        if key[0] != query[0] || key != value {
            let shapes = format!("a query {query:?}, a key {key:?} and a value {value:?}");
            return Err(invalid(format_args!("attention cannot take {shapes}")));
        }
        let scores = [query[0], query[1], key[1]];
        let padding = self.mask_pad.clone().map(|mask| mask.unsqueeze_dim(1));
        let shaped = |mask: Tensor<3, Bool>| {
            let shape = mask.dims();
            match shape.iter().zip(scores).all(|(&len, needed)| len == needed || len == 1) {
                true => Ok(mask.unsqueeze_dim(1)),
                false => Err(invalid(format_args!("a mask {shape:?} does not fit {scores:?}"))),
            }
        };
        padding.into_iter().chain(self.mask_attn.clone()).map(shaped).collect()
    }
}

impl ParallelAttention {
    /// Like [`ColumnParallelLinear::init`]. The first `n_heads % world_size` ranks get one more head.
    ///
    /// # Errors
    ///
    /// If there are more ranks than heads, or the heads do not divide `d_model`.
    pub fn init(
        config: &MultiHeadAttentionConfig,
        group: &ProcessGroup,
        device: &Device,
    ) -> CommResult<Self> {
        // Burn would divide by no heads.
        own_share(group, config.n_heads, "heads")?;
        Self::cut(config.init(device), Origin::Drawn(&config.initializer), group)
    }

    /// Keeps this rank's heads of `whole`, which is the same on all ranks.
    pub fn from_whole(whole: MultiHeadAttention, group: &ProcessGroup) -> CommResult<Self> {
        Self::cut(whole, Origin::Whole, group)
    }

    /// Returns the context, `[batch, queries, d_model]`. Every rank must call it.
    #[track_caller]
    pub fn forward(&self, input: AttentionInput) -> CommResult<Tensor<3>> {
        let _line = crate::user_line::here().enter();
        self.output.finish(self.own_heads(input))
    }

    /// Self-attention of this rank's heads and tokens to the tokens of all ranks in `ring`.
    pub(crate) fn forward_in_ring(
        &self,
        ring: &RingAttention,
        tokens: Tensor<3>,
    ) -> CommResult<Tensor<3>> {
        if drops_out(&self.dropout, &tokens.device()) || self.quiet_softmax {
            return Err(invalid(NOT_FOR_RING));
        }
        let [query, key, value] = self.project(AttentionInput::self_attn(tokens))?;
        self.output.finish(ring.forward(query, key, value).map(by_token))
    }

    fn own_heads(&self, input: AttentionInput) -> CommResult<Tensor<3>> {
        let masks = input.masks()?;
        let [query, key, value] = self.project(input)?;
        let weights = attention_weights([query, key], masks, self.min_float, self.quiet_softmax);
        Ok(by_token(self.drop_out(weights).matmul(value)))
    }

    fn project(&self, input: AttentionInput) -> CommResult<[Tensor<4>; 3]> {
        let query = shared_input(&self.group, input.query);
        let [key, value] = match input.memory {
            Some(memory) => memory.map(|tensor| shared_input(&self.group, tensor)),
            None => [query.clone(), query.clone()],
        };
        let query = by_head(self.query.project(query)?, self.head_width);
        let key = by_head(self.key.project(key)?, self.head_width);
        let value = by_head(self.value.project(value)?, self.head_width);
        Ok([query, key, value])
    }

    /// Every rank draws a mask for every head. So no two heads share one, and ranks that were seeded
    /// alike still are, as dropout on the tensors that they all hold needs.
    fn drop_out(&self, weights: Tensor<4>) -> Tensor<4> {
        if !drops_out(&self.dropout, &weights.device()) {
            return weights;
        }
        let ([batch, own, queries, keys], kept) = (weights.dims(), 1.0 - self.dropout.prob);
        let first = self.query.weight.region().start()[1] / self.head_width;
        let (device, mut masks) = (weights.device(), Vec::new());
        for head in 0..self.heads {
            let options = (&device, weights.dtype());
            let mask =
                Tensor::random([batch, 1, queries, keys], Distribution::Bernoulli(kept), options);
            masks.extend((first..first + own).contains(&head).then_some(mask));
        }
        weights * Tensor::cat(masks, 1) / kept
    }

    fn cut(whole: MultiHeadAttention, origin: Origin, group: &ProcessGroup) -> CommResult<Self> {
        let MultiHeadAttention { n_heads: heads, d_k: head_width, d_model, .. } = whole;
        let own = own_share(group, heads, "heads")?;
        if head_width == 0 || heads * head_width != d_model {
            return Err(invalid(format_args!("{heads} heads do not divide a width of {d_model}")));
        }
        let own = own.start * head_width..own.end * head_width;
        let [query, key, value] = [whole.query, whole.key, whole.value]
            .map(|whole| ColumnParallelLinear::cut(whole, own.clone(), origin, group));
        Ok(Self {
            query,
            key,
            value,
            output: RowParallelLinear::cut(whole.output, own, origin, group),
            dropout: whole.dropout,
            heads,
            head_width,
            min_float: whole.min_float,
            quiet_softmax: whole.quiet_softmax,
            group: group.clone(),
        })
    }
}
