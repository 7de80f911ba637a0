//! The command line.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::Parser;

use crate::data::Text;
use crate::model::HEADS;

/// Trains a small byte-level GPT. Start it with `burnring run -n RANKS --no-prefix --`.
#[derive(Parser)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct Flags {
    /// Optimizer steps
    #[arg(long, value_name = "N", default_value_t = 600, value_parser = within(1..=100_000_000))]
    pub steps: usize,

    /// Sequences in a step, over all ranks together
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = within(1..=1024))]
    pub batch: usize,

    /// Seed of the weights, the order of the data and the sample
    #[arg(long, value_name = "N", default_value_t = 42)]
    pub seed: u64,

    /// File to learn from [default: burnring's documentation]
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,

    /// Transformer layers
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = within(1..=24))]
    pub layers: usize,

    /// Size of an embedding, a multiple of 4
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = within(4..=1024))]
    pub width: usize,

    /// Bytes of text to generate at the end
    #[arg(long, value_name = "N", default_value_t = 240, value_parser = within(0..=100_000))]
    pub sample: usize,

    /// File to write the weights to, at the end or when a signal stops training
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,

    /// End with one line of JSON: the losses, the speed and each rank's weight digest
    #[arg(long)]
    pub json: bool,
}

/// What the command line asks for.
pub(crate) enum Request {
    Train(Flags, Text),
    Help(clap::Error),
}

impl Request {
    pub(crate) fn read() -> Result<Self> {
        let flags = match Flags::try_parse() {
            Ok(flags) => flags,
            Err(error) if error.use_stderr() => {
                let text = error.to_string();
                let first_line = text.trim_start_matches("error: ").lines().next();
                bail!("{} (see --help)", first_line.unwrap_or_default())
            }
            Err(help) => return Ok(Self::Help(help)),
        };
        ensure!(flags.width % HEADS == 0, "--width must be a multiple of {HEADS}");
        if let Some(path) = &flags.save {
            let in_folder = std::path::absolute(path)?.parent().is_some_and(Path::is_dir);
            ensure!(in_folder, "cannot save to {path:?}: its folder does not exist");
        }
        let text = Text::load(flags.data.as_deref())?;
        Ok(Self::Train(flags, text))
    }
}

fn within(range: RangeInclusive<usize>) -> impl Fn(&str) -> Result<usize, String> + Clone {
    move |text| match text.trim().parse() {
        Ok(number) if range.contains(&number) => Ok(number),
        _ => Err(format!("give a whole number from {} to {}", range.start(), range.end())),
    }
}
