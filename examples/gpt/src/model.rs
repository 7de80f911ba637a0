//! The model: a plain Burn module, as it would be for one process.

use burn::module::Initializer;
use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn::tensor::module::linear;
use burnring::train::Loss;
use rand::distr::weighted::WeightedIndex;
use rand::prelude::*;

use crate::data::Batch;

/// How many bytes the model sees at once.
pub(crate) const CONTEXT: usize = 64;
pub(crate) const HEADS: usize = 4;
const VOCABULARY: usize = 256;
const TEMPERATURE: f64 = 0.7;

#[derive(Module, Debug)]
pub(crate) struct Gpt {
    bytes: Embedding,
    positions: Embedding,
    transformer: TransformerEncoder,
    norm: LayerNorm,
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
            transformer: transformer.init(device),
            norm: LayerNormConfig::new(width).init(device),
        }
    }

    /// Maps bytes `[sequences, len]` to the logits of the next ones, `[sequences, len, 256]`.
    fn forward(&self, bytes: Tensor<2, Int>) -> Tensor<3> {
        let ([sequences, len], device) = (bytes.dims(), bytes.device());
        let positions = Tensor::arange(0..len as i64, &device).unsqueeze();
        let embedded = self.bytes.forward(bytes) + self.positions.forward(positions);
        let causal = generate_autoregressive_mask(sequences, len, &device);
        let input = TransformerEncoderInput::new(embedded).mask_attn(causal);
        let hidden = self.norm.forward(self.transformer.forward(input));
        // The output layer shares its weights with the byte embedding.
        linear(hidden, self.bytes.weight.val().transpose(), None)
    }

    /// The mean cross-entropy of the next byte, with the number of bytes that it is a mean of.
    pub(crate) fn loss(&self, batch: Batch) -> Loss {
        let tokens = batch.targets.shape().num_elements();
        let logits = self.forward(batch.inputs).reshape([tokens, VOCABULARY]);
        let cross_entropy = CrossEntropyLossConfig::new().init(&logits.device());
        Loss::mean(cross_entropy.forward(logits, batch.targets.reshape([tokens])), tokens)
    }

    /// Continues `prompt` for `len` bytes, or until a diverged model has no byte to offer.
    pub(crate) fn generate(&self, prompt: &[u8], len: usize, seed: u64) -> Vec<u8> {
        let device = self.bytes.weight.device();
        let mut random = StdRng::seed_from_u64(seed);
        let mut text = prompt.to_vec();
        for _ in 0..len {
            let recent = &text[text.len().saturating_sub(CONTEXT)..];
            let recent = Tensor::<1, Int>::from_data(recent, &device).unsqueeze();
            let logits = self.forward(recent).slice(s![0, -1]) / TEMPERATURE;
            let odds = softmax(logits, 2).into_data();
            let Ok(bytes) = WeightedIndex::new(odds.iter::<f32>()) else { break };
            text.push(bytes.sample(&mut random) as u8);
        }
        text.split_off(prompt.len())
    }
}
