use burn::module::Module;
use burn::nn::attention::MultiHeadAttention;
use burn::tensor::{Bool, Int, Tensor};
use burnring_core::CommResult;

use super::Plan;
use super::config::Axis;
use super::transparent::Either::{Left as Whole, Right as Divided};
use super::transparent::{Either, transparent};
use crate::autograd::pass;
use crate::parallel::{
    AttentionInput, ParallelAttention, RingAttention, attend_in_tiles, attention_weights, by_head,
    by_token, invalid,
};
use crate::precision::cast_for;
use crate::unwinding::or_unwind;

/// Self-attention with the weights of Burn's `MultiHeadAttention`. The `tensor` ranks of its [`Plan`] split the
/// heads, and the `ring` ranks the [tokens](Plan::own_tokens). The softmax is in at least `f32`.
#[derive(Clone, Debug)]
pub struct Attention {
    module: Either<MultiHeadAttention, ParallelAttention>,
    core: AttentionCore,
}

transparent!(Attention);

/// `softmax(query · keyᵀ / √width) · value` over the tokens of all `ring` ranks, for an attention layer of your own.
/// It has no weights. It works on tiles in at least `f32`, and keeps no scores for backward.
#[derive(Module, Debug)]
#[doc(alias = "scaled_dot_product_attention")]
pub struct AttentionCore {
    #[module(skip)]
    plan: Plan,
    is_causal: bool,
}

impl Plan {
    /// Keeps this rank's heads of `whole`. Every token sees all others, unless it is made [causal](Attention::causal).
    ///
    /// # Errors
    ///
    /// If there are more `tensor` ranks than heads.
    pub fn attention(&self, whole: MultiHeadAttention) -> CommResult<Attention> {
        let module = match self.dividing(Axis::Tensor) {
            Some(group) => Divided(ParallelAttention::from_whole(whole, group)?),
            None => Whole(whole),
        };
        Ok(Attention { module, core: self.attention_core() })
    }

    /// The part of attention that lies between [`columns_by_head`](Self::columns_by_head) and
    /// [`rows_by_head`](Self::rows_by_head).
    pub fn attention_core(&self) -> AttentionCore {
        self.dividing(Axis::Ring);
        AttentionCore { plan: self.clone(), is_causal: false }
    }
}

impl Attention {
    /// Whether a token sees only itself and those before it.
    #[must_use]
    pub fn causal(self, is_causal: bool) -> Self {
        Self { core: self.core.causal(is_causal), ..self }
    }

    /// Maps `[batch, own tokens, d_model]` to the same shape. Under `ring` the layer must have no dropout.
    #[track_caller]
    pub fn forward(&self, tokens: Tensor<3>) -> Tensor<3> {
        let _line = crate::user_line::here().enter();
        or_unwind(self.attend(tokens, None))
    }

    /// Like [`forward`](Self::forward), and hides the tokens at which `padding`, `[batch, tokens]`, is true. `ring`
    /// refuses it.
    #[track_caller]
    pub fn forward_padded(&self, tokens: Tensor<3>, padding: Tensor<2, Bool>) -> Tensor<3> {
        let _line = crate::user_line::here().enter();
        or_unwind(self.attend(tokens, Some(padding)))
    }

    fn attend(&self, tokens: Tensor<3>, padding: Option<Tensor<2, Bool>>) -> CommResult<Tensor<3>> {
        let tokens = match &self.module {
            Whole(whole) => cast_for(&whole.query.weight, tokens),
            Divided(split) => cast_for(split.query.weight.param(), tokens),
        };
        if let Some(ring) = self.core.ring(tokens.is_autodiff())? {
            return match (&self.module, padding) {
                (_, Some(_)) => Err(invalid("ring attention takes no padding mask")),
                (Whole(whole), None) => ring.attend(whole, tokens),
                (Divided(split), None) => split.forward_in_ring(&ring, tokens),
            };
        }
        let len = tokens.dims()[1];
        let mask = self
            .core
            .is_causal
            .then(|| Tensor::<2, Bool>::tril_mask([len, len], 0, &tokens.device()).unsqueeze());
        let input = padding
            .into_iter()
            .fold(AttentionInput::self_attn(tokens.clone()), AttentionInput::mask_pad);
        let input = mask.into_iter().fold(input, AttentionInput::mask_attn);
        let whole = match &self.module {
            Whole(whole) => whole,
            Divided(split) => return split.forward(input),
        };
        let [query, key, value] = [&whole.query, &whole.key, &whole.value]
            .map(|it| by_head(it.forward(tokens.clone()), whole.d_k));
        let weights =
            attention_weights([query, key], input.masks()?, whole.min_float, whole.quiet_softmax);
        Ok(whole.output.forward(by_token(whole.dropout.forward(weights).matmul(value))))
    }
}

impl AttentionCore {
    /// Whether a token sees only itself and those before it.
    #[must_use]
    pub fn causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    /// Each tensor is `[batch, own heads, own tokens, width]`, and so is the result. Keys and values may have fewer
    /// heads, each for a run of the queries' heads, as in grouped-query attention.
    #[track_caller]
    pub fn forward(&self, query: Tensor<4>, key: Tensor<4>, value: Tensor<4>) -> Tensor<4> {
        or_unwind(self.attend([query, key, value], None))
    }

    /// Like [`forward`](Self::forward), where each token sees no key before its position in `starts`,
    /// `[batch, own tokens]`. That keeps packed documents apart, and gives a sliding window. Positions are those in
    /// the whole sequence, and a token must see itself.
    #[track_caller]
    pub fn forward_from(
        &self,
        query: Tensor<4>,
        key: Tensor<4>,
        value: Tensor<4>,
        starts: Tensor<2, Int>,
    ) -> Tensor<4> {
        or_unwind(self.attend([query, key, value], Some(starts)))
    }

    #[track_caller]
    fn attend(
        &self,
        inputs: [Tensor<4>; 3],
        starts: Option<Tensor<2, Int>>,
    ) -> CommResult<Tensor<4>> {
        let _line = crate::user_line::here().enter();
        match self.ring(inputs[0].is_autodiff())? {
            Some(ring) => ring.run(Ok(inputs), starts),
            None => attend_in_tiles(inputs, self.is_causal, starts),
        }
    }

    fn ring(&self, may_learn: bool) -> CommResult<Option<RingAttention>> {
        let Some(group) = self.plan.along(Axis::Ring) else { return Ok(None) };
        self.plan.check_ring(may_learn && pass::is_in_forward())?;
        Ok(Some(RingAttention::new(group.clone()).causal(self.is_causal)))
    }
}
