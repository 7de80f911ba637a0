//! Rotary position embeddings, and the ways to stretch them over a longer context.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail};
use burn::prelude::*;
use burn::tensor::DType;
use serde_json::Value;

use super::setting::setting;

#[derive(Clone, Debug)]
pub(super) struct Rope {
    /// By pair of features, the angle from one position to the next.
    frequencies: Vec<f32>,
    /// What queries and keys are multiplied by.
    amplitude: f64,
}

/// The cosines and sines for some tokens, each `[sequences, tokens, 1, head width / 2]`.
#[derive(Clone)]
pub(super) struct Rotation([Tensor<4>; 2]);

impl Rope {
    pub(super) fn of(config: &Value, head_width: usize, max_len: usize) -> Result<Self> {
        // Version 5 of `transformers` has the first name.
        let own = match [&config["rope_parameters"], &config["rope_scaling"]] {
            [own, Value::Null] | [Value::Null, own] => own,
            [own, other] if own == other => own,
            _ => bail!("`rope_parameters` and `rope_scaling` differ. Keep only one"),
        };
        let number = |name| setting::<f64>(own, name);
        let needed = |name| {
            number(name)?
                .filter(|&it| it > 0.0)
                .with_context(|| format!("RoPE needs a `{name}` above 0"))
        };
        let base = number("rope_theta")?.or(setting(config, "rope_theta")?).unwrap_or(10_000.0);
        let trained_len = number("original_max_position_embeddings")?.unwrap_or(max_len as f64);
        let plain = Vec::from_iter(
            (0..head_width / 2).map(|pair| base.powf(-2.0 * pair as f64 / head_width as f64)),
        );

        // For each pair, how far it goes from its own frequency to that over `factor`.
        let (mut amplitude, pairs) = (1.0, 0..plain.len());
        let kind = own["rope_type"].as_str().or(own["type"].as_str()).unwrap_or("default");
        let (factor, stretches, known): (f64, Vec<f64>, &[&str]) = match kind {
            // `dynamic` differs only beyond the length that sequences are limited to.
            "default" | "dynamic" => (1.0, vec![0.0; plain.len()], &[]),
            "linear" => (needed("factor")?, vec![1.0; plain.len()], &[]),
            "llama3" => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                let stretch =
                    |frequency: &f64| (high - trained_len * frequency / TAU) / (high - low);
                (
                    needed("factor")?,
                    plain.iter().map(stretch).collect(),
                    &["low_freq_factor", "high_freq_factor"],
                )
            }
            "yarn" => {
                let factor = needed("factor")?;
                amplitude = number("attention_factor")?.unwrap_or(1.0 + 0.1 * factor.max(1.0).ln());
                let pair_with = |turns: f64| {
                    head_width as f64 * (trained_len / (turns * TAU)).ln() / (2.0 * base.ln())
                };
                let first = pair_with(number("beta_fast")?.unwrap_or(32.0)).floor().max(0.0);
                let last = pair_with(number("beta_slow")?.unwrap_or(1.0))
                    .ceil()
                    .min(head_width as f64 - 1.0);
                let stretch = |pair: usize| {
                    (pair as f64 - first) / if last == first { 1e-3 } else { last - first }
                };
                (
                    factor,
                    pairs.map(stretch).collect(),
                    &["attention_factor", "beta_fast", "beta_slow"],
                )
            }
            _ => bail!(
                "the RoPE {kind:?} is not implemented, only default, linear, dynamic, llama3 and yarn"
            ),
        };
        let common =
            ["rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"];
        let mut given = own.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        if let Some((name, _)) =
            given.find(|(name, _)| !common.iter().chain(known).any(|it| it == name))
        {
            bail!("RoPE's `{name}` is not implemented");
        }
        let stretched = |(own, stretch): (f64, f64)| {
            (own + (own / factor - own) * stretch.clamp(0.0, 1.0)) as f32
        };
        Ok(Self {
            frequencies: plain.into_iter().zip(stretches).map(stretched).collect(),
            amplitude,
        })
    }

    /// `positions` is `[sequences, tokens]`.
    pub(super) fn at(&self, positions: Tensor<2, Int>) -> Rotation {
        let frequencies =
            Tensor::<1>::from_data(&self.frequencies[..], (&positions.device(), DType::F32));
        let angles = positions.float().cast(DType::F32).unsqueeze_dims::<4>(&[2, 3])
            * frequencies.unsqueeze();
        Rotation([angles.clone().cos(), angles.sin()].map(|it| it * self.amplitude))
    }
}

impl Rotation {
    /// Turns each feature in the first half of a head together with its partner in the second.
    pub(super) fn apply(&self, heads: Tensor<4>) -> Tensor<4> {
        let [cos, sin] = self.0.clone().map(|it| it.cast(heads.dtype()));
        let half = heads.dims()[3] / 2;
        let [first, second] = [0, half].map(|start| heads.clone().narrow(3, start, half));
        Tensor::cat(
            vec![
                first.clone() * cos.clone() - second.clone() * sin.clone(),
                second * cos + first * sin,
            ],
            3,
        )
    }
}
