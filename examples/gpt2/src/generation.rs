//! Greedy generation, the same in every mode.

use anyhow::{Context, Result};
use burn::prelude::*;

use crate::folder::Config;

pub(crate) struct Request<'a> {
    pub(crate) config: &'a Config,
    pub(crate) prompt: Vec<u32>,
    /// How many tokens to add, unless the text ends before.
    pub(crate) count: usize,
}

pub(crate) struct Text {
    /// The prompt and what follows it.
    pub(crate) tokens: Vec<u32>,
    /// One row for each token but the last.
    pub(crate) logits: Vec<f32>,
}

impl Request<'_> {
    /// `logits` takes one sequence, and gives every rank the same rows from a position on.
    pub(crate) fn generate(
        &self,
        device: &Device,
        mut logits: impl FnMut(Tensor<2, Int>, usize) -> Result<Vec<f32>>,
    ) -> Result<Text> {
        let words = self.config.vocab_size;
        let mut text = Text { tokens: self.prompt.clone(), logits: Vec::new() };
        for _ in 0..self.count {
            let tokens = TensorData::new(text.tokens.clone(), [1, text.tokens.len()]);
            let known = text.logits.len() / words;
            text.logits.extend(logits(Tensor::from_data(tokens, device), known)?);

            let last = (0..).zip(&text.logits[text.logits.len() - words..]);
            let best = last.max_by(|a, b| a.1.total_cmp(b.1)).filter(|best| best.1.is_finite());
            let (token, _) = best.context("the logits are not finite")?;
            text.tokens.push(token);
            if Some(token) == self.config.eos_token_id {
                break;
            }
        }
        Ok(text)
    }
}

/// The positions of `hidden` from `start` on.
pub(crate) fn from_position(hidden: Tensor<3>, start: usize) -> Tensor<3> {
    hidden.slice_dim(1, start..)
}

pub(crate) fn read<const D: usize>(logits: Tensor<D>) -> Vec<f32> {
    logits.into_data().iter().collect()
}
