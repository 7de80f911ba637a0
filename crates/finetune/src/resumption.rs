//! Decides whether a run may use its folder, and go on from the checkpoint that is there.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burnring::checkpoint;
use serde_json::json;

use crate::hub::read_json;
use crate::settings::Settings;

/// It lies beside the checkpoints, and not in them, so that it can be read with no trainer.
const FILE: &str = "run.json";

/// What must stay the same when a run goes on. A checkpoint's shapes may fit another model or other data too.
pub(crate) struct Identity(BTreeMap<&'static str, String>);

impl Identity {
    /// `digest` is that of the data.
    pub(crate) fn of(settings: &Settings, seq_len: usize, digest: &str) -> Self {
        Self(BTreeMap::from([
            ("--model", settings.model.clone()),
            ("--lora", format!("{:?}", settings.lora.map(|it| it.rank))),
            ("--lora-alpha", format!("{:?}", settings.lora.map(|it| it.alpha))),
            ("--from-scratch", settings.from_scratch.to_string()),
            ("--lr", settings.lr.to_string()),
            ("--weight-decay", settings.weight_decay.to_string()),
            ("--batch", settings.batch.to_string()),
            ("--seq-len", seq_len.to_string()),
            ("--seed", settings.seed.to_string()),
            ("data", digest.to_owned()),
        ]))
    }

    pub(crate) fn check(&self, out: &Path) -> Result<()> {
        if !has_checkpoint(out)? {
            return Ok(());
        }
        let saved = read_json(&checkpoints_in(out), FILE)?;
        let advice = "Name another folder with --out";
        ensure!(saved.is_object(), "{} holds checkpoints and no {FILE}. {advice}", out.display());
        for (&name, own) in &self.0 {
            let other = if name.starts_with('-') { "another" } else { "other" };
            ensure!(
                saved[name] == *own,
                "{} holds a run with {other} {name}. {advice}",
                out.display()
            );
        }
        Ok(())
    }

    /// Call it with the lock on the checkpoints. It leaves the file alone once there is one of those.
    pub(crate) fn record(&self, out: &Path) -> Result<()> {
        if has_checkpoint(out)? {
            return self.check(out);
        }
        let path = checkpoints_in(out).join(FILE);
        fs::File::create(&path)
            .and_then(|mut file| writeln!(file, "{:#}", json!(self.0)).and(file.sync_all()))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

pub(crate) fn checkpoints_in(out: &Path) -> PathBuf {
    out.join("checkpoints")
}

/// A dry run may have no `out`.
fn has_checkpoint(out: &Path) -> Result<bool> {
    Ok(out.exists() && checkpoint::newest(checkpoints_in(out))?.is_some())
}

/// Refuses to write over a model that this command did not make.
pub(crate) fn check_out(Settings { out, lora, merge, .. }: &Settings) -> Result<()> {
    if !out.exists() {
        return Ok(());
    }
    ensure!(out.is_dir(), "--out {} is no folder", out.display());
    let has_model =
        ["config.json", "adapter_config.json", "model.safetensors", "model.safetensors.index.json"]
            .iter()
            .any(|name| out.join(name).exists());
    ensure!(
        !has_model || has_checkpoint(out)?,
        "{} holds a model already. Name another folder with --out",
        out.display()
    );
    // `transformers` would add the adapter to it a second time.
    ensure!(
        lora.is_none() || *merge || !out.join("config.json").exists(),
        "{} holds a whole model. Add --merge, or name another folder with --out",
        out.display()
    );
    Ok(())
}
