//! One decoder layer. Its fields have the names that `transformers` gives them.

use burn::module::{Initializer, Param};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::silu;
use burnring::CommResult;
use burnring::plan::{AttentionCore, Plan};

use super::config::Config;
use super::projection::{Projection, Split, Weights};
use super::rope::Rotation;

#[derive(Module, Debug)]
pub(super) struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: SwiGlu,
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Projection,
    k_proj: Projection,
    v_proj: Projection,
    o_proj: Projection,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    core: AttentionCore,
    head_width: usize,
    #[module(skip)]
    plan: Plan,
}

#[derive(Module, Debug)]
struct SwiGlu {
    gate_proj: Projection,
    up_proj: Projection,
    down_proj: Projection,
}

#[derive(Module, Debug)]
pub(super) struct RmsNorm {
    weight: Param<Tensor<1>>,
    epsilon: f64,
}

impl Layer {
    pub(super) fn new(config: &Config, weights: Weights) -> CommResult<Self> {
        let [query, key, value, output, gate, up, down] = config.projections();
        // A key's head stays on one rank with all the queries that share it.
        let (heads, features) = (config.key_heads, config.inner_width);
        let to_heads =
            |shape| weights.projection(shape, config.has_qkv_bias, Split::Columns(heads));
        let of_mlp = |shape, split| weights.projection(shape, config.has_mlp_bias, split);
        let head_norm =
            || config.has_head_norms.then(|| RmsNorm::new(config, config.head_width, weights));
        Ok(Self {
            input_layernorm: RmsNorm::new(config, config.width, weights),
            self_attn: Attention {
                q_proj: to_heads(query)?,
                k_proj: to_heads(key)?,
                v_proj: to_heads(value)?,
                o_proj: weights.projection(output, config.has_output_bias, Split::Rows(heads))?,
                q_norm: head_norm(),
                k_norm: head_norm(),
                core: weights.plan.attention_core().causal(true),
                head_width: config.head_width,
                plan: weights.plan.clone(),
            },
            post_attention_layernorm: RmsNorm::new(config, config.width, weights),
            mlp: SwiGlu {
                gate_proj: of_mlp(gate, Split::Columns(features))?,
                up_proj: of_mlp(up, Split::Columns(features))?,
                down_proj: of_mlp(down, Split::Rows(features))?,
            },
        })
    }

    pub(super) fn forward(
        &self,
        hidden: Tensor<3>,
        rotation: &Rotation,
        starts: Tensor<2, Int>,
    ) -> Tensor<3> {
        let hidden = hidden.clone()
            + self.self_attn.forward(self.input_layernorm.forward(hidden), rotation, starts);
        let SwiGlu { gate_proj, up_proj, down_proj } = &self.mlp;
        let [gate, up] = Projection::forward_each(
            [gate_proj, up_proj],
            self.post_attention_layernorm.forward(hidden.clone()),
        );
        hidden + down_proj.forward(silu(gate) * up)
    }
}

impl Attention {
    fn forward(&self, hidden: Tensor<3>, rotation: &Rotation, starts: Tensor<2, Int>) -> Tensor<3> {
        let [sequences, tokens, _] = hidden.dims();
        let [query, key, value] =
            Projection::forward_each([&self.q_proj, &self.k_proj, &self.v_proj], hidden).map(
                |features| {
                    let heads = features.dims()[2] / self.head_width;
                    features.reshape([sequences, tokens, heads, self.head_width])
                },
            );
        let [query, key] = [(query, &self.q_norm), (key, &self.k_norm)].map(|(heads, norm)| {
            rotation.apply(norm.iter().fold(heads, |heads, norm| {
                norm.scaled(heads, self.plan.fan_out(norm.weight.val()))
            }))
        });
        let [query, key, value] = [query, key, value].map(|it| it.swap_dims(1, 2));
        self.o_proj.forward(
            self.core.forward_from(query, key, value, starts).swap_dims(1, 2).flatten(2, 3),
        )
    }
}

impl RmsNorm {
    pub(super) fn new(config: &Config, width: usize, weights: Weights) -> Self {
        Self { weight: weights.base(Initializer::Ones, [width]), epsilon: config.epsilon }
    }

    pub(super) fn forward(&self, hidden: Tensor<3>) -> Tensor<3> {
        self.scaled(hidden, self.weight.val())
    }

    fn scaled<const D: usize>(&self, input: Tensor<D>, weight: Tensor<1>) -> Tensor<D> {
        let wide = input.cast(DType::F32);
        let inverse = (wide.clone().square().mean_dim(D - 1) + self.epsilon).sqrt().recip();
        (wide * inverse).cast(weight.dtype()) * weight.unsqueeze()
    }
}
