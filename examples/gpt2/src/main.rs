//! Runs a pretrained GPT-2 that is split over any number of processes, in three ways:
//!
//! ```text
//! burnring run -n 2 --no-prefix -- burnring-gpt2 --parallel tensor,pipeline,fsdp
//! ```
//!
//! Each of [`tensor`], [`pipeline`] and [`fsdp`] starts from the plain [`model`], keeps this rank's
//! part of it, and reads only that part of the weights.

mod flags;
mod folder;
mod fsdp;
mod generation;
mod hub;
mod job;
mod model;
mod pipeline;
mod record;
mod tensor;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use burnring::ProcessGroup;
use clap::Parser;

use crate::flags::{Flags, Mode};
use crate::folder::Folder;
use crate::generation::Request;
use crate::hub::Download;
use crate::job::{Job, on_every_rank};
use crate::record::Record;

const USUAL_TEXT: &str = include_str!("../LICENSE-APACHE");

fn run(flags: &Flags) -> Result<()> {
    let group = &ProcessGroup::from_env()?;
    let is_tuning = flags.parallel.contains(&Mode::Fsdp);
    ensure!(
        is_tuning || flags.checkpoint.is_none(),
        "--checkpoint saves the fine-tuned model, so --parallel must have fsdp"
    );
    on_every_rank(group, flags.checkpoint.as_deref().map_or(Ok(()), make_room))?;
    let folder = &on_every_rank(group, Folder::open(&find_model(group, flags)?))?;
    let request = on_every_rank(group, request(folder, flags))?;
    let corpus = on_every_rank(group, if is_tuning { corpus(folder, flags) } else { Ok(vec![]) })?;

    let mut job = Job { group, flags, folder, request, bytes_read: Vec::new() };
    let mut record = Record::default();
    for &mode in &flags.parallel {
        job.say(format_args!("== {} ==", mode.name()));
        let (losses, text) = match mode {
            Mode::Tensor => (Vec::new(), tensor::generate(&mut job)?),
            Mode::Pipeline => (Vec::new(), pipeline::generate(&mut job)?),
            Mode::Fsdp => fsdp::fine_tune(&mut job, &corpus)?,
        };
        job.say(folder.decode(&text.tokens)?);
        if let Some(path) = flags.record.as_ref().filter(|_| group.rank() == 0) {
            record.add(mode, "tokens", text.tokens);
            record.add(mode, "logits", text.logits);
            record.add(mode, "losses", losses);
            record.add(mode, "bytes_read", job.bytes_read.clone());
            record.write(path)?;
        }
    }
    Ok(())
}

/// Finds out before the fine-tuning whether its result can be saved, and would replace none.
fn make_room(folder: &Path) -> Result<()> {
    let entries = fs::create_dir_all(folder).and_then(|()| fs::read_dir(folder));
    let mut entries = entries.with_context(|| format!("cannot make {folder:?}"))?;
    ensure!(entries.next().is_none(), "--checkpoint {folder:?} is not empty");
    Ok(())
}

/// The model's folder. One rank of each host downloads it if need be, while the others wait.
fn find_model(group: &ProcessGroup, flags: &Flags) -> Result<PathBuf> {
    let given = PathBuf::from(&flags.model);
    let download = (!given.is_dir()).then(|| Download::of(&flags.model, flags.cache.as_deref()));
    let download = on_every_rank(group, download.transpose())?;
    let outcome = group.on_local_main(|| download.as_ref().map_or(Ok(()), Download::complete))?;
    on_every_rank(group, outcome.transpose())?;
    Ok(download.map_or(given, |download| download.folder))
}

fn request<'a>(folder: &'a Folder, flags: &Flags) -> Result<Request<'a>> {
    let (config, prompt) = (&folder.config, folder.encode(&flags.prompt)?);
    let (len, count, limit) = (prompt.len(), flags.tokens, config.n_positions);
    ensure!(len > 0, "--prompt has no tokens");
    ensure!(
        len + count <= limit,
        "a prompt of {len} tokens and --tokens {count} are more than the model's {limit} positions"
    );
    Ok(Request { config, prompt, count })
}

/// The tokens to fine-tune on.
fn corpus(folder: &Folder, flags: &Flags) -> Result<Vec<u32>> {
    let text = match &flags.data {
        Some(path) => fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?,
        // Its margins would be half of the tokens.
        None => Vec::from_iter(USUAL_TEXT.split_whitespace()).join(" "),
    };
    let (tokens, context, limit) =
        (folder.encode(&text)?, flags.context, folder.config.n_positions);
    let len = tokens.len();
    ensure!(context <= limit, "--context {context} is more than the model's {limit} positions");
    ensure!(len > context, "the text has {len} tokens, which is too few for --context {context}");
    Ok(tokens)
}

fn main() -> ExitCode {
    match run(&Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
