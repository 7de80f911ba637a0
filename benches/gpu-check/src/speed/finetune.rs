//! Times `burnring finetune`, beside `transformers` under PyTorch's FSDP.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use burnring::{ProcessGroup, device};
use serde_json::{Value, json};

use super::{Options, caveat, compare, interleave, median};
use crate::finetune::folder::{Folder, Record, tiny_config};
use crate::pytorch;

/// The peer of `cargo xtask compare-finetune`.
const SCRIPTS: [(&str, &str); 2] = [
    ("fsdp.py", include_str!("../../../finetune/fsdp.py")),
    ("reference.py", include_str!("../../../finetune/reference.py")),
];

/// A round is a whole run, which loads and saves the model.
const MAX_ROUNDS: u16 = 3;

/// These compile the kernels and make the optimizer's state.
const UNTIMED_STEPS: usize = 2;

pub(crate) fn check(
    group: &ProcessGroup,
    gpu: &Device,
    python: &Path,
    options: &Options,
) -> Result<()> {
    let say = |line: String| (group.rank() == 0).then(|| println!("{line}"));
    let (config, tokens, steps, rounds) = match caveat(gpu) {
        None => (shape_of_smollm2(), 1024, 12, options.rounds.min(MAX_ROUNDS)),
        Some(why) => {
            say(format!("the model is tiny, since {why}"));
            (tiny_config(), 32, UNTIMED_STEPS + 1, 1)
        }
    };
    let ranks = group.world_size();
    // A text's last token is only a target.
    let folder = Folder::new(group, &config, &vec![tokens + 1; ranks])?;
    let peer = find_peer(gpu, python).map_err(|error| format!("{error:#}"));
    let peer = group.all_gather_object(&peer)?.remove(0);
    say(match &peer {
        Ok((version, kind)) => format!("PyTorch {version} computes on {kind}"),
        Err(why) => format!("SKIPPED PyTorch: {why}"),
    });
    if group.rank() == 0 {
        SCRIPTS.iter().try_for_each(|(name, text)| fs::write(folder.path(name), text))?;
    }

    let flags =
        format!("--parallel fsdp,recompute=false --batch {ranks} --steps {steps} --held-out 0");
    let (mut records, mut runs) = ([None::<Record>, None], 0..);
    let seconds: [_; 2] = interleave(rounds, |contender| {
        let out = format!("run-{}", runs.next().unwrap_or_default());
        // Ours goes first, so its tokens and its precision are there for the peer.
        let record = match (&records[0], &peer) {
            (Some(own), Ok((_, kind))) if contender == 1 => {
                let mut command = Command::new(python);
                command
                    .args([SCRIPTS[0].0, "base", "run-0/tokens", &out].map(|it| folder.path(it)));
                command.args(["--steps", &steps.to_string(), "--device", kind]);
                run(command.args(["--precision", &own.precision]))?;
                folder.record(&out)?
            }
            _ if contender == 1 => return Ok(f64::NAN),
            _ => {
                let record = folder.finetune(gpu, &out, &flags)?;
                // With the optimizer's state they have gigabytes.
                if group.rank() == 0 {
                    fs::remove_dir_all(folder.path(&out).join("checkpoints"))?;
                }
                record
            }
        };
        Ok(median(&records[contender].insert(record).step_seconds[UNTIMED_STEPS..]))
    })?;

    for ((name, record), seconds) in ["burnring", "PyTorch"].iter().zip(&records).zip(&seconds) {
        let Some(Record { precision, gpu_bytes, .. }) = record else { continue };
        let speed = (ranks * tokens) as f64 / median(seconds);
        let memory =
            gpu_bytes.map(|it| format!(", and at most {} MiB of the GPU on a rank", it >> 20));
        say(format!(
            "{name} in {precision}: {speed:.0} tokens per second{}",
            memory.unwrap_or_default()
        ));
    }
    if let [Some(own), Some(theirs)] = &records {
        let (own, theirs) = (own.losses[0], theirs.losses[0]);
        ensure!(
            (own / theirs - 1.0).abs() < 0.02,
            "the first loss is {own}, and PyTorch's {theirs}"
        );
        say(format!("a step's time over PyTorch's: {}", compare(&seconds[0], &seconds[1], None)));
    }
    Ok(())
}

/// That with 135 million parameters.
fn shape_of_smollm2() -> Value {
    json!({
        "model_type": "llama", "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192,
        "tie_word_embeddings": true,
    })
}

/// PyTorch's version, and its type of device.
fn find_peer(gpu: &Device, python: &Path) -> Result<(String, String)> {
    let found = pytorch::find(python)?;
    run(Command::new(python).args(["-c", "import transformers"]))?;
    let is_software = device::describe(gpu).adapter.is_none_or(|it| it.is_software);
    ensure!(is_software || found.nccl_version.is_some(), "{} cannot use a card", found.version);
    Ok((found.version, if is_software { "cpu" } else { "cuda" }.to_owned()))
}

fn run(python: &mut Command) -> Result<()> {
    let output = python.output().context("cannot start Python")?;
    let errors = String::from_utf8_lossy(&output.stderr);
    // This is shown if the check fails.
    eprint!("{errors}");
    ensure!(output.status.success(), "{}", errors.lines().last().unwrap_or("Python failed"));
    Ok(())
}
