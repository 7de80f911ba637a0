//! Generates a sample of text, byte by byte.

use burn::prelude::*;
use burnring::{CommResult, ProcessGroup};
use rand::distr::weighted::WeightedIndex;
use rand::prelude::*;

use crate::flags::Flags;
use crate::model::{CONTEXT, Gpt};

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

    /// Continues the prompt, and stops early if a diverged model has no byte to offer.
    ///
    /// `next_logits` gets the latest bytes as `[1, len]`. Ranks that it gives the same logits write
    /// the same text, whatever their devices.
    pub(crate) fn write(
        &self,
        next_logits: impl Fn(Tensor<2, Int>) -> CommResult<Vec<f32>>,
    ) -> CommResult<Vec<u8>> {
        let mut random = StdRng::seed_from_u64(self.seed);
        let mut text = self.prompt.clone();
        for _ in 0..self.len {
            let recent = &text[text.len().saturating_sub(CONTEXT)..];
            let logits =
                next_logits(Tensor::<1, Int>::from_data(recent, &self.device).unsqueeze())?;
            let highest = logits.iter().copied().fold(f32::MIN, f32::max);
            let odds = logits.iter().map(|logit| ((logit - highest) / TEMPERATURE).exp());
            let Ok(bytes) = WeightedIndex::new(odds) else { break };
            text.push(bytes.sample(&mut random) as u8);
        }
        Ok(text.split_off(self.prompt.len()))
    }

    /// A rank that has the whole model needs no help.
    pub(crate) fn write_on_rank_0(&self, group: &ProcessGroup, model: &Gpt) -> CommResult<Vec<u8>> {
        let model = model.valid();
        match group.rank() {
            0 => self.write(|bytes| Ok(last_row(model.forward(bytes)))),
            _ => Ok(Vec::new()),
        }
    }
}

/// Picks the logits of the byte after the last from `[1, len, 256]`.
pub(crate) fn last_row(logits: Tensor<3>) -> Vec<f32> {
    logits.slice(s![0, -1]).into_data().iter().collect()
}
