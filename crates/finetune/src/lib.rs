//! `burnring finetune`: fine-tunes a language model of the Llama family, from Hugging Face and back.
//!
//! It uses only what the `burnring` crate exports. It is a part of the `burnring` program, whose flags are stable and
//! whose library is not.
//!
//! `docs/finetune.md` is the guide. What follows are the finer points.
//!
//! # Models and settings
//!
//! - One rank of each host downloads the model, and each rank reads only its share of the weights.
//!   If the hub cannot be reached, a complete cached copy is used, with a warning.
//! - A setting in `config.json` that would change the model, and is not implemented, is refused by
//!   name.
//! - Paths in a `--config` file are relative to the working folder.
//! - LoRA adapts all projections. Weight decay never applies to norms or biases.
//! - Under `--parallel`, layers are recomputed only if the plan says so or does not fit otherwise.
//!   `tensor` takes at most as many ranks as the model has key-value heads. With `--sync-every` and
//!   `--parallel fsdp=4`, each four ranks are a replica.
//! - A step with a value that is not finite is skipped. More than 3 in a row, or more than a tenth
//!   of all steps, are an error, except where `f16` lowers its loss scale.
//!
//! # Data
//!
//! - Of `messages`, the loss counts each answer from the end of its prompt, and the token that ends
//!   its turn. A message that the chat template would drop is reported before training starts.
//! - `prompt` and `completion` are one exchange if the model has a chat template. They may also be
//!   lists of messages.
//! - A `text` gets an end-of-text token.
//! - JSON may be lines, one array, or indented objects one after another. Parquet may use Snappy,
//!   gzip, Zstandard or no compression. A byte-order mark, CRLF and blank lines change nothing.
//! - The start-up lines say how many conversations were truncated.
//!
//! # The result
//!
//! - Weights have the source's names and layouts, and the type of `--dtype`. Above 5 GB they are
//!   several files with an index. But for that type, the config is the source's, as are the
//!   tokenizer and the chat template.
//! - An adapter is `adapter_model.safetensors` and `adapter_config.json`. A later run with
//!   `--merge` writes the whole model, and moves those two to the folder `adapter`.
//! - The checkpoint holds the optimizer's state, and under LoRA also the frozen weights.
//! - `--dry-run` refuses the same `--out` folders as a real run, which include one that holds
//!   another model.
//!
//! # The comparison with `transformers`
//!
//! ```text
//! pip install torch transformers peft pyarrow
//! cargo xtask compare-finetune
//! ```
//!
//! It downloads SmolLM2-135M-Instruct, and fails if a logit differs by more than 0.001 or a loss by
//! more than 0.1%. Tokens are compared from JSON and from Parquet. The tiny models borrow SmolLM2's
//! tokenizer. The guide gives the largest of these differences:
//!
//! | Case | Logits of the source | Losses of 10 steps, relative | Logits of the result, loaded in Python |
//! |---|---|---|---|
//! | SmolLM2 on 1 rank, `fsdp` on 2 and `tensor` on 3 | 4.8e-5 | 4.4e-5 | 6.3e-5 |
//! | SmolLM2 with LoRA under `tensor`, as an adapter and merged | | | 7.7e-5 |
//! | Five tiny random models of the four types, under `tensor` on 3 | 5.7e-6 | 1.2e-6 | 5.8e-6 |
//!
//! The guide's speed and memory are from the part `speed`. It times the three steps after the
//! first. The memory is the most that was resident, and for burnring includes the checkpoint and
//! the export. Neither side recomputes its layers there, and in the part `recomputation` both do.
//! PyTorch has its fused AdamW, and gathers each layer's weights again for backward, while burnring
//! keeps them. burnring keeps neither attention scores nor logits for backward, and computes both
//! again in pieces.
//!
//! By `perf`, burnring's steps on the CPU spend 58% in Burn's matrix products, 24% in Burn's other
//! kernels with their `exp`, 10% in `memmove` and `memset`, 6% in the operating system and the
//! allocator, and 2% in burnring's own code and the rest.

mod data;
mod evaluation;
mod export;
mod hub;
mod job;
mod llama;
mod ranks;
mod resumption;
mod schedule;
mod settings;
mod sizing;
mod training;

use std::process::ExitCode;

use burn::tensor::Device;
use burnring::ProcessGroup;

pub use settings::Flags;

/// Runs one rank of the job. An error that all ranks have is shown once.
pub fn run(flags: Flags) -> anyhow::Result<ExitCode> {
    run_in(&ProcessGroup::from_env()?, None, flags)
}

/// Like [`run`], in a `group` that there is already. A `device` takes the place of `--device`.
pub fn run_in(
    group: &ProcessGroup,
    device: Option<&Device>,
    flags: Flags,
) -> anyhow::Result<ExitCode> {
    let job = job::Job::prepare(group, device, flags);
    let outcome = job.and_then(|job| match job.settings.dry_run {
        true => Ok(ExitCode::SUCCESS),
        false => training::train(group, &job),
    });
    ranks::reported_once(group, outcome)
}
