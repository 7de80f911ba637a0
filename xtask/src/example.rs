//! `cargo xtask example`: builds an example in release and runs it.

use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::cargo;

#[derive(clap::Subcommand)]
pub(crate) enum Example {
    /// Train a model over a local device and two workers, then fail an operation and kill a worker
    Router,
}

pub(crate) fn run(example: &Example) -> Result<ExitCode> {
    let name = match example {
        Example::Router => "burnring-router-example",
    };
    let [program] = cargo::build_in_workspace([name])?;
    let status = Command::new(program).status();
    status.map(cargo::exit_code).with_context(|| format!("cannot start {name}"))
}
