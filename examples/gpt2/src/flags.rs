//! The command line.

use std::path::PathBuf;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};

/// Runs a pretrained GPT-2 that is split over the processes of a job.
#[derive(Parser)]
pub(crate) struct Flags {
    /// The ways to split it, one after the other. fsdp fine-tunes before it generates
    #[arg(
        long,
        value_name = "MODES",
        value_delimiter = ',',
        default_value = "tensor,pipeline,fsdp"
    )]
    pub(crate) parallel: Vec<Mode>,
    /// A folder with config.json, tokenizer.json and safetensors files, or a name on Hugging Face
    #[arg(long, default_value = "distilbert/distilgpt2")]
    pub(crate) model: String,
    /// Where downloads are kept [default: ~/.cache/burnring/models]
    #[arg(long, value_name = "DIR")]
    pub(crate) cache: Option<PathBuf>,
    /// The text to continue
    #[arg(long, value_name = "TEXT", default_value = "You may reproduce and distribute copies of")]
    pub(crate) prompt: String,
    /// Tokens to generate
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count())]
    pub(crate) tokens: usize,
    /// A text to fine-tune on, which every rank reads [default: the Apache licence]
    #[arg(long, value_name = "FILE")]
    pub(crate) data: Option<PathBuf>,
    /// Steps of fine-tuning
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = count())]
    pub(crate) steps: usize,
    /// Sequences in a step, over all ranks
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = count())]
    pub(crate) batch: usize,
    /// Tokens in a sequence
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count())]
    pub(crate) context: usize,
    /// Save the fine-tuned model there
    #[arg(long, value_name = "DIR")]
    pub(crate) checkpoint: Option<PathBuf>,
    /// Write each mode's tokens, logits, losses and bytes read to this safetensors file
    #[arg(long, value_name = "FILE")]
    pub(crate) record: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Mode {
    Tensor,
    Pipeline,
    Fsdp,
}

impl Mode {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tensor => "tensor",
            Self::Pipeline => "pipeline",
            Self::Fsdp => "fsdp",
        }
    }
}

fn count() -> RangedU64ValueParser<usize> {
    (1..=1_000_000).into()
}
