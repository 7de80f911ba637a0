//! Generates a sample of text, byte by byte.

use burn::prelude::*;
use rand::distr::weighted::WeightedIndex;
use rand::prelude::*;

use crate::data::CONTEXT;
use crate::flags::Flags;
use crate::model::Gpt;

const TEMPERATURE: f32 = 0.7;

pub(crate) struct Writer {
    prompt: Vec<u8>,
    len: usize,
    seed: u64,
    device: Device,
}

impl Writer {
    pub(crate) fn new(prompt: Vec<u8>, flags: &Flags, device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        Self { prompt, len: flags.sample, seed: flags.seed, device }
    }

    /// Continues the prompt, and stops early if a diverged model has no byte to offer. Ranks that get the same
    /// logits write the same text, whatever their devices.
    pub(crate) fn write(&self, model: &Gpt) -> Vec<u8> {
        let mut random = StdRng::seed_from_u64(self.seed);
        let mut text = self.prompt.clone();
        for _ in 0..self.len {
            let recent = &text[text.len().saturating_sub(CONTEXT)..];
            let logits =
                model.next_logits(Tensor::<1, Int>::from_data(recent, &self.device).unsqueeze());
            let highest = logits.iter().copied().fold(f32::MIN, f32::max);
            let odds = logits.iter().map(|logit| ((logit - highest) / TEMPERATURE).exp());
            let Ok(bytes) = WeightedIndex::new(odds) else { break };
            text.push(bytes.sample(&mut random) as u8);
        }
        text.split_off(self.prompt.len())
    }
}
