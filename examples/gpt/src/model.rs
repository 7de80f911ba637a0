//! The model, written once. Its plan says what is sharded, split, staged or recomputed.

use burn::module::Initializer;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::nn::{self, EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;
use burn::tensor::FloatDType;
use burn::tensor::activation::gelu;
use burnring::CommResult;
use burnring::plan::{Attention, Block, Blocks, Embedding, Linear, Plan};
use burnring::train::{Loss, in_f32};

use crate::data::{Batch, CONTEXT};

pub(crate) const HEADS: usize = 4;
const VOCABULARY: usize = 256;

#[derive(Module, Debug)]
pub(crate) struct Gpt {
    /// Also the output layer.
    bytes: Block<Embedding>,
    positions: Block<nn::Embedding>,
    layers: Blocks<Layer>,
    norm: Block<LayerNorm>,
    #[module(skip)]
    plan: Plan,
}

impl Gpt {
    /// Draws all weights on the CPU first, so that a seed gives the same model on every device and under every
    /// plan. A model too large for that would leave them to be drawn when they are first used.
    pub(crate) fn new(
        plan: &Plan,
        layers: usize,
        width: usize,
        seed: u64,
        device: &Device,
    ) -> CommResult<Self> {
        let cpu = Device::flex().autodiff();
        cpu.seed(seed);
        // With embeddings as small as the other weights, the loss stalls and then spikes.
        let normal = |std| Initializer::Normal { mean: 0.0, std };
        let embedding =
            |len| EmbeddingConfig::new(len, width).with_initializer(normal(0.06)).init(&cpu);
        // Dropout would make the loss curve depend on the number of ranks.
        let transformer = TransformerEncoderConfig::new(width, 4 * width, HEADS, layers)
            .with_initializer(normal(0.02))
            .with_dropout(0.0);
        let norm = LayerNormConfig::new(width).init(&cpu);
        // Burn draws a weight when it is first read, which `valid` does.
        let drawn =
            (embedding(VOCABULARY), embedding(CONTEXT), transformer.init(&cpu).layers, norm)
                .valid();
        let (bytes, positions, layers, norm) =
            drawn.fork(&device.clone().without_autodiff()).train();
        Ok(Self {
            bytes: plan.first_and_last(plan.embedding(bytes)?)?,
            positions: plan.first(positions)?,
            layers: plan.blocks(layers.len(), |index| Layer::new(plan, layers[index].clone()))?,
            norm: plan.last(norm)?,
            plan: plan.clone(),
        })
    }

    /// How many all stages have together.
    pub(crate) fn parameters(layers: usize, width: usize) -> usize {
        (VOCABULARY + CONTEXT + 2) * width + layers * (12 * width + 13) * width
    }

    /// Maps bytes `[sequences, len]` to the logits of the next ones, `[sequences, own len, 256]`.
    pub(crate) fn forward(&self, bytes: Tensor<2, Int>) -> Tensor<3> {
        let embed = || {
            let places = Tensor::arange(0..bytes.dims()[1] as i64, &bytes.device()).unsqueeze();
            let [places, bytes] = [places, bytes].map(|tokens| self.plan.own_tokens(tokens, 1));
            self.positions.forward(places, nn::Embedding::forward)
                + self.bytes.forward(bytes, Embedding::forward)
        };
        let logits =
            |hidden| self.bytes.forward(self.norm.forward(hidden, normalize), Embedding::logits);
        self.layers.forward(embed, Layer::forward, logits)
    }

    /// The mean cross-entropy of the next byte, and how often that is the likeliest.
    pub(crate) fn loss(&self, batch: Batch, logits: Tensor<3>) -> Loss {
        let targets = self.plan.own_tokens(batch.targets, 1);
        let are_right = logits.clone().argmax(2).squeeze_dim(2).equal(targets.clone());
        let (mean, count) = cross_entropy(logits, targets);
        Loss::mean(mean, count).with_metric("accuracy", are_right.flatten(0, 1).float())
    }

    /// The sum of that cross-entropy over this rank's bytes of `batch`, and their number.
    pub(crate) fn score(&self, Batch { inputs, targets }: Batch) -> [f64; 2] {
        let logits = self.forward(inputs).cast(FloatDType::F32);
        let (mean, count) = cross_entropy(logits, self.plan.own_tokens(targets, 1));
        [mean.into_scalar::<f64>() * count as f64, count as f64]
    }

    /// The logits of the byte after the last of `[1, len]`.
    pub(crate) fn next_logits(&self, bytes: Tensor<2, Int>) -> Vec<f32> {
        self.plan.all_tokens(self.forward(bytes), 1).slice(s![0, -1]).into_data().iter().collect()
    }
}

fn cross_entropy(logits: Tensor<3>, targets: Tensor<2, Int>) -> (Tensor<1>, usize) {
    let (count, loss) =
        (targets.shape().num_elements(), CrossEntropyLossConfig::new().init(&logits.device()));
    (loss.forward(logits.flatten(0, 1), targets.flatten(0, 1)), count)
}

/// Burn's `TransformerEncoderLayer` with its norms first, under the same names.
#[derive(Module, Debug)]
struct Layer {
    mha: Attention,
    pwff: FeedForward,
    norm_1: LayerNorm,
    norm_2: LayerNorm,
}

#[derive(Module, Debug)]
struct FeedForward {
    linear_inner: Linear,
    linear_outer: Linear,
}

impl Layer {
    fn new(plan: &Plan, whole: TransformerEncoderLayer) -> CommResult<Self> {
        let TransformerEncoderLayer { mha, pwff, norm_1, norm_2, .. } = whole;
        let pwff = FeedForward {
            linear_inner: plan.columns(pwff.linear_inner)?,
            linear_outer: plan.rows(pwff.linear_outer)?,
        };
        Ok(Self { mha: plan.attention(mha)?.causal(true), pwff, norm_1, norm_2 })
    }

    fn forward(&self, hidden: Tensor<3>) -> Tensor<3> {
        let hidden = hidden.clone() + self.mha.forward(normalize(&self.norm_2, hidden));
        let features =
            gelu(self.pwff.linear_inner.forward(normalize(&self.norm_1, hidden.clone())));
        hidden + self.pwff.linear_outer.forward(features)
    }
}

fn normalize(norm: &LayerNorm, hidden: Tensor<3>) -> Tensor<3> {
    in_f32(norm, hidden, LayerNorm::forward)
}
