//! `burnring finetune`: fine-tunes a language model of the Llama family, from Hugging Face and back.
//!
//! It uses only what the `burnring` crate exports. It is a part of the `burnring` program, whose flags are stable and
//! whose library is not.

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
