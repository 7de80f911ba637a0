//! `cargo xtask hosts`: one job over several network namespaces.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Child, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use xtask::Hosts;

use crate::cargo;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Network namespaces to make
    #[arg(long, value_name = "N", default_value_t = 2)]
    hosts: usize,

    /// Ranks in each
    #[arg(short = 'n', value_name = "N", default_value_t = 1)]
    ranks_per_host: usize,

    /// What each host can send, and receive
    #[arg(long, value_name = "MBIT/S", value_parser = clap::value_parser!(u32).range(1..))]
    rate: Option<u32>,

    /// The time of a round trip between two hosts
    #[arg(long, value_name = "MS", default_value_t = 0)]
    round_trip: u64,

    /// The program and its arguments; `burnring` means the one just built
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let [burnring] = cargo::build(&["burnring-cli"], ["burnring"])?;
    let mut command = options.command.clone();
    if command[0] == "burnring" {
        command[0] = burnring.clone().into();
    }
    let hosts = Hosts::with_round_trip(options.hosts, Duration::from_millis(options.round_trip))?;
    if let Some(megabits) = options.rate {
        hosts.limit_rate(u64::from(megabits) * 1_000_000)?;
    }
    launch(&burnring, &hosts, options.ranks_per_host, &[], &command, &[])
}

/// Runs `burnring run` on each of `hosts`. Of those that fail, the lowest gives the exit code.
pub(crate) fn launch(
    burnring: &Path,
    hosts: &Hosts,
    ranks_per_host: usize,
    launcher_flags: &[String],
    command: &[OsString],
    settings: &[(&str, &str)],
) -> Result<ExitCode> {
    let count = hosts.count();
    let cores = std::thread::available_parallelism()?.get();
    let threads = (cores / (count * ranks_per_host).max(1)).max(1).to_string();
    let start = |host: usize| {
        let mut launcher = hosts.command(host, burnring);
        // The hosts share this machine's cores, which no single launcher knows.
        let flags = format!(
            "run --no-prefix --no-bind -n {ranks_per_host} --nnodes {count} --node-rank {host} --master-addr {}",
            Hosts::address(0)
        );
        for name in ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"] {
            launcher.env(name, std::env::var(name).as_ref().unwrap_or(&threads));
        }
        // Nothing but these hosts is on their network, so the token need not be secret.
        launcher.env("BURNRING_TOKEN", "hosts-on-one-machine").env_remove("BURNRING_IFNAME");
        launcher.args(flags.split(' ')).args(launcher_flags).arg("--");
        launcher
            .args(command)
            .envs(settings.iter().copied())
            .spawn()
            .context("cannot start a launcher")
    };
    let launchers: Vec<Child> = (0..count).map(start).collect::<Result<_>>()?;
    let mut code = ExitCode::SUCCESS;
    for mut launcher in launchers.into_iter().rev() {
        let status = launcher.wait()?;
        if !status.success() {
            code = cargo::exit_code(status);
        }
    }
    Ok(code)
}
