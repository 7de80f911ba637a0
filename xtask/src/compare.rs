//! `cargo xtask compare`: all-reduce on burnring and on Open MPI, side by side.

use std::num::NonZeroUsize;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::cargo::{build, read, run as run_command};

const PEER_SOURCE: &str = include_str!("../../benches/open_mpi_all_reduce.c");

/// Each transport's name in burnring and in Open MPI, where version 5 takes `vader` for its `sm`.
const TRANSPORTS: [(&str, &str); 2] = [("shm", "vader"), ("tcp", "tcp")];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Processes on each side
    #[arg(short = 'n', long, value_name = "N", default_value = "2")]
    ranks: NonZeroUsize,

    /// Sizes, as `burnring bench` reads them
    #[arg(long, default_value = "8,1K,64K,1M,16M,64M")]
    sizes: String,

    /// How often the two sides take turns; the median of the rounds is shown
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZeroUsize,
}

#[derive(Deserialize)]
struct Report {
    results: Vec<Measurement>,
}

#[derive(Deserialize)]
struct Measurement {
    bytes: usize,
    time_us: f64,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let folder = tempfile::tempdir()?;
    let (source, peer) = (folder.path().join("peer.c"), folder.path().join("peer"));
    std::fs::write(&source, PEER_SOURCE)?;
    run_command(open_mpi("mpicc").args(["-O3", "-march=native", "-o"]).args([&peer, &source]))
        .context("Open MPI is needed (apt-get install libopenmpi-dev openmpi-bin)")?;
    let [burnring] = build(&["burnring-cli"], ["burnring"])?;

    let version = read(open_mpi("mpirun").arg("--version"))?;
    let (version, ranks) = (version.lines().next().unwrap_or_default(), options.ranks);
    println!("In-place f32 sum all-reduce on {ranks} ranks, against {version}");
    println!("transport        bytes  burnring (us)  Open MPI (us)  times as fast");
    for (transport, btl) in TRANSPORTS {
        let (mut sizes, mut ours, mut theirs) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..options.rounds.get() {
            let results = time_burnring(&burnring, transport, options)?;
            sizes = results.iter().map(|result| result.bytes).collect();
            ours.push(results.iter().map(|result| result.time_us).collect());
            theirs.push(time_open_mpi(&peer, btl, options, &sizes)?);
        }
        for (index, bytes) in sizes.iter().enumerate() {
            let (ours, theirs) = (median(&ours, index), median(&theirs, index));
            println!("{transport:<9}{bytes:>13}{ours:>15.2}{theirs:>15.2}{:>15.2}", theirs / ours);
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn time_burnring(program: &Path, transport: &str, options: &Options) -> Result<Vec<Measurement>> {
    let mut command = Command::new(program);
    command.args(["bench", "--json", "-n", &options.ranks.to_string(), "--sizes", &options.sizes]);
    let json = read(command.env("BURNRING_TRANSPORT", transport))?;
    Ok(serde_json::from_str::<Report>(&json)?.results)
}

/// Open MPI keeps its own choice of algorithms, of binding and of when to yield the core.
fn time_open_mpi(peer: &Path, btl: &str, options: &Options, sizes: &[usize]) -> Result<Vec<f64>> {
    let flags = format!(
        "--allow-run-as-root --oversubscribe -n {} --mca pml ob1 --mca btl self,{btl} \
         --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo",
        options.ranks
    );
    let mut command = open_mpi("mpirun");
    command.args(flags.split(' ')).arg(peer).args(sizes.iter().map(usize::to_string));
    let output = read(&mut command)?;
    let times: Vec<f64> = output.lines().filter_map(|line| line.parse().ok()).collect();
    anyhow::ensure!(times.len() == sizes.len(), "Open MPI's side printed {output:?}");
    Ok(times)
}

/// On Debian the plain names may lead to MPICH.
fn open_mpi(tool: &str) -> Command {
    let debian = format!("/usr/bin/{tool}.openmpi");
    Command::new(if Path::new(&debian).exists() { &debian } else { tool })
}

fn median(rounds: &[Vec<f64>], index: usize) -> f64 {
    let mut times: Vec<f64> = rounds.iter().map(|round| round[index]).collect();
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}
