//! `cargo xtask chaos`: real training processes under random faults.
//!
//! A tiny model trains on two replicas and a spare, or at least 5 processes. The faults are kills (of rank 0 too,
//! during a recovery or during a join), joins, stops, and with root partitions between three network namespaces. Stops
//! and partitions are shorter or longer than the heartbeat timeout. The run fails on:
//!
//! - a wait of 30 s for the survivors to train or the losers to exit, or an exit that no fault explains;
//! - two groups that train at once, or processes whose weights or losses differ after a step;
//! - a step or sample that is lost or repeated, or a loss that strays from that of an undisturbed process;
//! - a return to a checkpoint after a fault that has left a whole replica.
//!
//! The model's weights count the samples and processes that went into each update, so these checks do not rest on what
//! a process claims. A seed decides the faults and their victims, but not the step that each one meets.

mod audit;
mod faults;
mod figures;
mod job;
mod mode;
mod protocol;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::cargo;
use mode::Mode;
use protocol::Sabotage;

/// Short, so that a freeze or a partition takes little time.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The plan: ddp, zero, or a list such as fsdp=2 or tensor=2,pipeline=2, whose replicas take the ranks that are left
    #[arg(long, value_name = "MODE", default_value = "ddp")]
    parallel: Mode,

    /// Make faults for this long [default: 60, unless --faults is given]
    #[arg(long, value_name = "N")]
    seconds: Option<u64>,

    /// Stop after this many faults; 0 only measures
    #[arg(long, value_name = "N")]
    faults: Option<usize>,

    /// Seed of the faults [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Stay on one host, even where network namespaces can be made
    #[arg(long)]
    one_host: bool,

    /// Give newcomers a defect, to see the run fail
    #[arg(long, value_name = "DEFECT")]
    sabotage: Option<Sabotage>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    // With the other benchmarks' packages, Burn has their features and is not built again.
    let packages = ["burnring-gpt", "burnring-cli", "xtask-trainee"];
    let [trainee] = cargo::build(&packages, ["xtask-trainee"])?;
    let logs = tempfile::Builder::new().prefix("burnring-chaos-").tempdir()?;
    let stage = job::Stage { trainee: &trainee, logs: logs.path(), mode: &options.parallel };

    let seed = options.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let outcome = match options.faults {
        Some(0) => Ok(()),
        _ => faults::run(stage, options, seed).with_context(|| format!("with --seed {seed}")),
    };
    match outcome.and_then(|()| figures::report(stage)) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(error) => {
            eprintln!("The processes' logs and traces are in {}", logs.keep().display());
            Err(error)
        }
    }
}
