//! The model: a plain Burn module, as it would be for one process.

use burn::module::Initializer;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;
use burn::tensor::module::linear;
use burnring::train::Loss;

use crate::data::Batch;

/// How many bytes the model sees at once.
pub(crate) const CONTEXT: usize = 64;
pub(crate) const HEADS: usize = 4;
const VOCABULARY: usize = 256;

pub(crate) type Layer = TransformerEncoderLayer;

#[derive(Module, Debug)]
pub(crate) struct Gpt {
    /// Also the output layer.
    pub bytes: Embedding,
    pub positions: Embedding,
    pub layers: Vec<Layer>,
    pub norm: LayerNorm,
}

impl Gpt {
    /// Draws the weights on the CPU, so that a seed gives the same model on every device.
    pub(crate) fn seeded(layers: usize, width: usize, seed: u64, device: &Device) -> Self {
        let cpu = Device::flex().autodiff();
        cpu.seed(seed);
        // Burn draws a weight when it is first read, which `valid` does.
        let drawn = Self::new(layers, width, &cpu).valid();
        drawn.fork(&device.clone().without_autodiff()).train()
    }

    fn new(layers: usize, width: usize, device: &Device) -> Self {
        // With embeddings as small as the other weights, the loss stalls and then spikes.
        let normal = |std| Initializer::Normal { mean: 0.0, std };
        let embedding = |len| EmbeddingConfig::new(len, width).with_initializer(normal(0.06));
        // Dropout would make the loss curve depend on the number of ranks.
        let transformer = TransformerEncoderConfig::new(width, 4 * width, HEADS, layers)
            .with_initializer(normal(0.02))
            .with_norm_first(true)
            .with_dropout(0.0);
        Self {
            bytes: embedding(VOCABULARY).init(device),
            positions: embedding(CONTEXT).init(device),
            layers: transformer.init(device).layers,
            norm: LayerNormConfig::new(width).init(device),
        }
    }

    /// Maps bytes `[sequences, len]` to the logits of the next ones, `[sequences, len, 256]`.
    pub(crate) fn forward(&self, bytes: Tensor<2, Int>) -> Tensor<3> {
        let hidden = self.positions.forward(places(&bytes)) + self.bytes.forward(bytes);
        let hidden = self.layers.iter().fold(hidden, |hidden, layer| causal(layer, hidden));
        logits(&self.bytes, self.norm.forward(hidden))
    }

    pub(crate) fn loss(&self, batch: Batch) -> Loss {
        cross_entropy(self.forward(batch.inputs), batch.targets)
    }
}

/// The place of each byte in its sequence, as `[1, len]`.
pub(crate) fn places(bytes: &Tensor<2, Int>) -> Tensor<2, Int> {
    Tensor::arange(0..bytes.dims()[1] as i64, &bytes.device()).unsqueeze()
}

/// Lets each byte attend to itself and those before it.
pub(crate) fn causal_mask(hidden: &Tensor<3>) -> Tensor<3, Bool> {
    let [sequences, len, _] = hidden.dims();
    generate_autoregressive_mask(sequences, len, &hidden.device())
}

/// Runs `layer` with the [`causal_mask`].
pub(crate) fn causal(layer: &Layer, hidden: Tensor<3>) -> Tensor<3> {
    let mask = causal_mask(&hidden);
    layer.forward(hidden, None, Some(mask))
}

/// The output layer, which shares its weights with the embedding of the `bytes`.
pub(crate) fn logits(bytes: &Embedding, hidden: Tensor<3>) -> Tensor<3> {
    linear(hidden, bytes.weight.val().transpose(), None)
}

/// The mean cross-entropy of the next byte, with the number of bytes that it is a mean of.
pub(crate) fn cross_entropy(logits: Tensor<3>, targets: Tensor<2, Int>) -> Loss {
    let count = targets.shape().num_elements();
    let loss = CrossEntropyLossConfig::new().init(&logits.device());
    Loss::mean(loss.forward(logits.flatten(0, 1), targets.flatten(0, 1)), count)
}
