//! `cargo xtask compare-finetune`: `burnring finetune` against `transformers` and `peft`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::Result;

use crate::cargo;

/// The two that measure are first, since a child's peak of memory starts at its parent's, which the other parts raise.
const PARTS: [&str; 6] = ["speed", "recomputation", "tokens", "architectures", "smollm", "lora"];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to compare
    #[arg(value_parser = PARTS, default_values = PARTS)]
    parts: Vec<String>,

    /// A Python that has PyTorch, transformers and peft
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,

    /// Take `burnring` from this folder, and build nothing
    #[arg(long, value_name = "FOLDER")]
    built: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    cargo::run(Command::new(&options.python).args(["-c", "import peft"]))?;
    let [burnring] = match &options.built {
        Some(folder) => [folder.join("burnring")],
        None => cargo::build_selection(
            ["--package=burnring-cli", "--features=finetune"].into_iter(),
            ["burnring"],
        )?,
    };
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/finetune/compare.py");
    let parts = PARTS.into_iter().filter(|part| options.parts.iter().any(|it| it == part));
    cargo::run(Command::new(&options.python).arg("-B").arg(script).arg(burnring).args(parts))?;
    Ok(ExitCode::SUCCESS)
}
