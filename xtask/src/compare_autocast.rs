//! `cargo xtask compare-autocast`: mixed precision against PyTorch's, on the same weights and batches.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::cargo;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A Python that has PyTorch
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,

    /// How many processes train
    #[arg(long, value_name = "N", default_value_t = 3)]
    ranks: usize,

    /// How they divide the work, with no pipeline
    #[arg(long, value_name = "PLAN", default_value = "fsdp")]
    parallel: String,

    /// Take the programs from this folder, and build nothing
    #[arg(long, value_name = "FOLDER")]
    built: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    cargo::run(Command::new(&options.python).args(["-c", "import torch"]))?;
    let programs = ["burnring", "autocast-run"];
    let [burnring, trainee] = match &options.built {
        Some(folder) => programs.map(|name| folder.join(name)),
        None => cargo::build(&["xtask-trainee", "burnring-cli"], programs)?,
    };
    let (run, mut command) = (tempfile::NamedTempFile::new()?, Command::new(burnring));
    command.args(["run", "-n", &options.ranks.to_string(), "--no-prefix", "--no-summary", "--"]);
    cargo::run(command.arg(trainee).arg(&options.parallel).arg(run.path()))?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/contenders/autocast.py");
    cargo::run(Command::new(&options.python).arg(script).arg(run.path()))?;
    Ok(ExitCode::SUCCESS)
}
