//! `-n N` for the commands that run on a group: the command starts itself under `burnring run`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::run;

#[derive(clap::Args)]
pub(crate) struct OwnRanks {
    /// Start this many ranks on this host [default: be one rank of whatever launched this]
    #[arg(short = 'n', long, value_name = "N", value_parser = run::ranks_per_host)]
    #[arg(aliases = ["nproc-per-node", "nproc_per_node"])]
    ranks: Option<usize>,

    /// Marks the processes that `-n` started, which get the rest of the command line as it was.
    #[arg(long, hide = true)]
    as_rank: bool,
}

impl OwnRanks {
    /// How many ranks this process is to start, unless it is to be one.
    pub(crate) fn to_start(&self) -> Option<usize> {
        self.ranks.filter(|_| !self.as_rank)
    }
}

pub(crate) fn start(ranks: usize) -> Result<ExitCode> {
    start_with(ranks, &[])
}

/// [`start`], with more `flags` for `burnring run`.
pub(crate) fn start_with(ranks: usize, flags: &[&str]) -> Result<ExitCode> {
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    let ranks = ranks.to_string();
    let launch = [&["run", "--standalone", "--no-prefix", "-n", &ranks], flags, &["--"]].concat();
    let mut words: Vec<_> = launch.into_iter().map(Into::into).collect();
    let mut own_words = std::env::args_os().skip(1);
    words.push(program.into_os_string());
    words.extend(own_words.next().into_iter().chain(["--as-rank".into()]).chain(own_words));
    run::run(run::Options::try_parse_from(words)?)
}
