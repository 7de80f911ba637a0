//! `cargo xtask bench-libraries`.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, ExitCode};

use anyhow::{Context, Result, ensure};

use crate::cargo::{self, build_selection};
use crate::features::LINKED;

const PROGRAM: &str = "burnring-overhead";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many ranks to run
    #[arg(short = 'n', long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(2..))]
    ranks: u16,

    /// The sizes of the buffer, with commas between
    #[arg(long, value_delimiter = ',', default_value = "8B,1KiB,64KiB,1MiB,16MiB,64MiB")]
    sizes: Vec<String>,

    /// How many samples to take of each call
    #[arg(long, default_value_t = 41)]
    samples: usize,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let (found, missing): (Vec<_>, Vec<_>) = LINKED.iter().partition(|it| (it.is_installed)());
    missing.iter().for_each(|linked| println!("{}", linked.skipped()));
    ensure!(!found.is_empty(), "there is no library to time");
    let features: Vec<_> = found.iter().map(|linked| linked.feature).collect();
    let selection = features.iter().flat_map(|feature| ["--features", feature]);
    let [program] = build_selection(selection.chain(["-p", PROGRAM]), [PROGRAM])?;
    if features.contains(&"mpi") {
        for (title, transports) in [("shared memory", "^tcp"), ("TCP", "self,tcp")] {
            println!("\nMPI on {title}, {} ranks\n", options.ranks);
            let mut command = Command::new("mpirun");
            command.args(["--allow-run-as-root", "--oversubscribe", "--mca", "btl", transports]);
            command.args("--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo".split(' '));
            command.args(["-n", &options.ranks.to_string()]).arg(&program);
            cargo::run(as_rank(&mut command, "mpi", options))?;
        }
    }
    if features.contains(&"gloo") {
        println!("\nGloo, {} ranks\n", options.ranks);
        on_gloo(&program, options)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn on_gloo(program: &Path, options: &Options) -> Result<()> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let start = |rank: u16| {
        let place = [("RANK", rank), ("WORLD_SIZE", options.ranks), ("MASTER_PORT", port)];
        let mut command = Command::new(program);
        command.envs(place.map(|(name, value)| (name, value.to_string())));
        as_rank(command.env("MASTER_ADDR", "127.0.0.1"), "gloo", options).spawn()
    };
    let ranks = (0..options.ranks).map(start).collect::<Result<Vec<Child>, _>>();
    let statuses = ranks.context("cannot start a rank")?.into_iter().map(|mut rank| rank.wait());
    let failures = statuses.filter(|status| !status.as_ref().is_ok_and(|it| it.success()));
    ensure!(failures.count() == 0, "a rank failed");
    Ok(())
}

fn as_rank<'a>(command: &'a mut Command, backend: &str, options: &Options) -> &'a mut Command {
    command.env("BURNRING_BACKEND", backend).arg(options.samples.to_string()).args(&options.sizes)
}
