//! A model's `config.json`, with the defaults of `transformers`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::rope::Rope;
use super::setting::setting;
use crate::hub::read_json;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub words: usize,
    pub width: usize,
    pub inner_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub max_len: usize,
    /// How many tokens each sees, itself included, unless that is all.
    pub window: Option<usize>,
    pub is_tied: bool,
    /// The token whose embedding gets no gradient where it is an input, as under PyTorch's `padding_idx`.
    pub(super) padding: Option<i64>,
    pub(super) epsilon: f64,
    pub(super) initial_deviation: f64,
    pub(super) has_qkv_bias: bool,
    pub(super) has_output_bias: bool,
    pub(super) has_mlp_bias: bool,
    pub(super) has_head_norms: bool,
    pub(super) rope: Rope,
}

impl Config {
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        let json = read_json(folder, "config.json")?;
        ensure!(json.is_object(), "{} has no config.json", folder.display());
        Self::of(&json)
            .with_context(|| format!("cannot use {}", folder.join("config.json").display()))
    }

    fn of(json: &Value) -> Result<Self> {
        let family: String = setting(json, "model_type")?.context("it has no `model_type`")?;
        let class = match &*family {
            "llama" => "LlamaForCausalLM",
            "mistral" => "MistralForCausalLM",
            "qwen2" => "Qwen2ForCausalLM",
            "qwen3" => "Qwen3ForCausalLM",
            _ => bail!(
                "the `model_type` {family:?} is not implemented, only llama, mistral, qwen2 and qwen3"
            ),
        };
        let size = |name| {
            setting(json, name)?
                .filter(|&it: &usize| it > 0)
                .with_context(|| format!("it needs a `{name}` above 0"))
        };
        let size_or = |name, default| if json[name].is_null() { Ok(default) } else { size(name) };
        let is_on = |name| setting(json, name).map(|it| it == Some(true));
        let (width, heads, layers) =
            (size("hidden_size")?, size("num_attention_heads")?, size("num_hidden_layers")?);
        check_implemented(json, class)?;

        let key_heads = if family == "llama" {
            size_or("num_key_value_heads", heads)?
        } else {
            size("num_key_value_heads")?
        };
        let head_width = size_or("head_dim", if family == "qwen3" { 128 } else { width / heads })?;
        ensure!(
            heads.is_multiple_of(key_heads),
            "`num_key_value_heads` does not divide `num_attention_heads`"
        );
        ensure!(
            head_width > 0 && head_width.is_multiple_of(2),
            "a head's width is {head_width}, which RoPE cannot pair"
        );
        let max_len = size("max_position_embeddings")?;
        let (words, padding) = (size("vocab_size")?, setting::<i64>(json, "pad_token_id")?);
        // As an index in Python, a negative one counts from the end.
        ensure!(
            padding.is_none_or(|id| (-(words as i64)..words as i64).contains(&id)),
            "`pad_token_id` is not among the {words} words"
        );
        let has_bias = matches!(&*family, "llama" | "qwen3") && is_on("attention_bias")?;
        Ok(Self {
            words,
            width,
            inner_width: size("intermediate_size")?,
            layers,
            heads,
            key_heads,
            head_width,
            max_len,
            window: match (&*family, json.get("sliding_window")) {
                ("mistral", None) => Some(4096),
                ("mistral", Some(window)) if !window.is_null() => Some(size("sliding_window")?),
                _ => None,
            },
            is_tied: is_on("tie_word_embeddings")?,
            padding: padding.map(|id| id.rem_euclid(words as i64)),
            epsilon: setting(json, "rms_norm_eps")?.unwrap_or(1e-6),
            initial_deviation: setting(json, "initializer_range")?.unwrap_or(0.02),
            has_qkv_bias: has_bias || family == "qwen2",
            has_output_bias: has_bias,
            has_mlp_bias: family == "llama" && is_on("mlp_bias")?,
            has_head_norms: family == "qwen3",
            rope: Rope::of(json, head_width, max_len)?,
        })
    }

    /// The inputs and outputs of a layer's projections: query, key, value, output, gate, up and down.
    pub(crate) fn projections(&self) -> [[usize; 2]; 7] {
        let (width, inner) = (self.width, self.inner_width);
        let [queries, keys] = [self.heads, self.key_heads].map(|heads| heads * self.head_width);
        [
            [width, queries],
            [width, keys],
            [width, keys],
            [queries, width],
            [width, inner],
            [width, inner],
            [inner, width],
        ]
    }
}

/// Refuses the settings that would make it another model.
fn check_implemented(json: &Value, class: &str) -> Result<()> {
    let layer_types = json["layer_types"].as_array().map_or(0, Vec::len);
    for (name, implemented) in [
        ("architectures", json!([class])),
        ("hidden_act", json!("silu")),
        ("attention_dropout", json!(0.0)),
        ("partial_rotary_factor", json!(1.0)),
        ("rope_interleaved", json!(false)),
        ("use_sliding_window", json!(false)),
        ("layer_types", json!(vec!["full_attention"; layer_types])),
        ("quantization_config", Value::Null),
        ("auto_map", Value::Null),
    ] {
        let value = &json[name];
        let is_same =
            *value == implemented || (value.is_number() && value.as_f64() == implemented.as_f64());
        ensure!(value.is_null() || is_same, "`{name}` is {value}, which is not implemented");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_implemented_is_refused_by_name() {
        let config = |name: &str, value: Value| {
            let mut json = json!({
                "model_type": "llama", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "attention_dropout": 0,
                "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8,
            });
            json[name] = value;
            Config::of(&json).map_err(|error| format!("{error:#}"))
        };
        assert_eq!(config("head_dim", Value::Null).unwrap().head_width, 4);
        assert_eq!(config("pad_token_id", json!(-1)).unwrap().padding, Some(8));
        for (name, value, expected) in [
            ("model_type", json!("gemma"), "\"gemma\" is not implemented"),
            ("architectures", json!(["LlamaForSequenceClassification"]), "`architectures`"),
            ("hidden_act", json!("gelu"), "`hidden_act` is \"gelu\""),
            ("attention_dropout", json!(0.1), "`attention_dropout` is 0.1"),
            ("quantization_config", json!({ "bits": 4 }), "`quantization_config`"),
            ("layer_types", json!(["sliding_attention"]), "`layer_types`"),
            ("rope_scaling", json!({ "type": "longrope" }), "\"longrope\" is not implemented"),
            (
                "rope_scaling",
                json!({ "type": "yarn", "factor": 2, "mscale": 1 }),
                "`mscale` is not implemented",
            ),
            ("num_key_value_heads", json!(3), "does not divide"),
            ("pad_token_id", json!(9), "not among the 9 words"),
            ("hidden_size", json!("8"), "`hidden_size`"),
        ] {
            let error = config(name, value).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
