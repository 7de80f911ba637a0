//! `cargo xtask example`: builds an example in release and runs it.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use crate::cargo;
use crate::flags::{asks_for_help, take_count};
use crate::launchers::burnring_run;

const USAGE: &str =
    "Beside the options below, --ranks <N> sets the number of processes [default: 2]\n";

#[derive(clap::Subcommand)]
pub(crate) enum Example {
    /// Train a model over a local device and two workers, then fail an operation and kill a worker
    Router,
    /// Train a convolutional network on Fashion-MNIST with Burn's Learner, on several processes
    FashionMnist(Flags),
}

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Flags {
    /// `--ranks`, anywhere among the example's own flags
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    flags: Vec<OsString>,
}

pub(crate) fn run(example: &Example) -> Result<ExitCode> {
    let mut command = match example {
        Example::Router => {
            let [program] = cargo::build_in_workspace(["burnring-router-example"])?;
            Command::new(program)
        }
        Example::FashionMnist(flags) => on_ranks("burnring-fashion-mnist", flags)?,
    };
    let status = command.status();
    status
        .map(cargo::exit_code)
        .with_context(|| format!("cannot start {:?}", command.get_program()))
}

fn on_ranks(package: &str, Flags { flags }: &Flags) -> Result<Command> {
    let mut flags = flags.clone();
    let ranks = take_count(&mut flags, "--ranks", 1)?.unwrap_or(2);
    // The whole workspace would bring Burn's GPU backend, which takes many times as long to build.
    let [burnring, example] = cargo::build(&[package, "burnring-cli"], ["burnring", package])?;
    let mut command;
    if asks_for_help(&flags) {
        println!("{USAGE}");
        command = Command::new(example);
    } else {
        command = burnring_run(&burnring, ranks, &["--no-summary".to_owned()]);
        command.arg(example);
    }
    command.args(flags);
    Ok(command)
}
