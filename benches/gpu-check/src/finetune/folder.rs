//! A random model and texts for `burnring finetune`, so that nothing is downloaded.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use burnring::ProcessGroup;
use clap::{Args, FromArgMatches};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

/// How many the texts and the tokenizer have. A model may have more.
const WORDS: usize = 16;

/// A temporary folder that all ranks share. All make each call.
pub(crate) struct Folder<'a> {
    group: &'a ProcessGroup,
    root: PathBuf,
    _own: TempDir,
}

/// A run's `training.json`.
#[derive(Deserialize)]
pub(crate) struct Record {
    pub(crate) losses: Vec<f64>,
    pub(crate) held_out_loss: Option<f64>,
    pub(crate) precision: String,
    pub(crate) step_seconds: Vec<f64>,
    pub(crate) gpu_bytes: Option<u64>,
}

/// It has grouped keys for up to four `tensor` ranks, norms of the heads, and a tied head.
pub(crate) fn tiny_config() -> Value {
    json!({
        "model_type": "qwen3", "vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "head_dim": 4,
        "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 4, "max_position_embeddings": 32,
        "tie_word_embeddings": true, "initializer_range": 0.2, "pad_token_id": 1,
    })
}

impl<'a> Folder<'a> {
    /// The model is then in `base`, and there is a text of each of these `lengths`.
    pub(crate) fn new(group: &'a ProcessGroup, config: &Value, lengths: &[usize]) -> Result<Self> {
        let own = tempfile::tempdir().context("cannot make a temporary folder; set TMPDIR")?;
        if group.rank() == 0 {
            write_inputs(own.path(), config, lengths)?;
        }
        let root = group.all_gather_object(&own.path().to_owned())?.remove(0);
        let folder = Self { group, root, _own: own };
        folder.run(&Device::flex(), "", "base", "--from-scratch --steps 0 --held-out 0")?;
        Ok(folder)
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.root.join(name)
    }

    /// Tunes the model into the folder `out`, which also gets the packed `tokens`.
    pub(crate) fn finetune(&self, device: &Device, out: &str, flags: &str) -> Result<Record> {
        self.run(device, "base", out, flags)
    }

    pub(crate) fn record(&self, out: &str) -> Result<Record> {
        self.group.barrier()?;
        let text = fs::read(self.path(out).join("training.json"));
        // Rank 0 may remove the files next.
        self.group.barrier()?;
        Ok(serde_json::from_slice(&text?)?)
    }

    fn run(&self, device: &Device, model: &str, out: &str, flags: &str) -> Result<Record> {
        let mut words =
            Vec::from_iter(format!("finetune --sample 0 {flags}").split(' ').map(OsString::from));
        for (flag, path) in [
            ("--model", self.path(model)),
            ("--data", self.path("texts.jsonl")),
            ("--out", self.path(out)),
            ("--save-tokens", self.path(out).join("tokens")),
            // That takes the way of a sample, and prints nothing.
            ("--save-logits", self.path(out).join("logits")),
        ] {
            words.extend([flag.into(), path.into()]);
        }
        let command = burnring_finetune::Flags::augment_args(clap::Command::new("finetune"));
        let parsed = FromArgMatches::from_arg_matches(&command.try_get_matches_from(words)?)?;
        let code = burnring_finetune::run_in(self.group, Some(device), parsed)?;
        ensure!(code == ExitCode::SUCCESS, "finetune {flags} failed");
        self.record(out)
    }
}

/// Each text counts up from some word, which a few steps begin to learn.
fn write_inputs(root: &Path, config: &Value, lengths: &[usize]) -> Result<()> {
    let word = |number: usize| (number % WORDS).to_string();
    let vocabulary = Value::from_iter((0..WORDS).map(|number| (word(number), number)));
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "model": { "type": "WordLevel", "unk_token": "0", "vocab": vocabulary },
    });
    let text = |(first, len): (usize, &usize)| {
        format!("{}\n", json!({ "text": Vec::from_iter((first..first + len).map(word)).join(" ") }))
    };
    fs::write(root.join("config.json"), config.to_string())?;
    fs::write(root.join("tokenizer.json"), tokenizer.to_string())?;
    Ok(fs::write(
        root.join("texts.jsonl"),
        String::from_iter(lengths.iter().enumerate().map(text)),
    )?)
}
