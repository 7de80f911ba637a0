//! `cargo xtask bench-memory`: the peak resident memory of a rank, and the time of a step, against those of
//! one process.

mod job;

use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use crate::cargo;
use job::{Case, Report};

const RANKS: usize = 4;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "weights,activations,context")]
    cases: Vec<Case>,

    /// End with one line of JSON
    #[arg(long)]
    json: bool,

    /// Take the programs from this folder, and build nothing
    #[arg(long, value_name = "FOLDER")]
    built: Option<PathBuf>,
}

#[derive(Serialize)]
struct Figures {
    case: Case,
    plan: &'static str,
    ranks: usize,
    peak_mib: u64,
    /// The peak over that of plain Burn in one process.
    share: f64,
    step_seconds: f64,
}

/// What one process of Burn alone is called in place of a plan.
const PLAIN: &str = "plain";

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let programs = ["burnring", "memory-meter"];
    let programs = match &options.built {
        Some(folder) => programs.map(|name| folder.join(name)),
        None => cargo::build(&["xtask-trainee", "burnring-cli"], programs)?,
    };
    println!("| Case | Plan | Ranks | Peak of a rank | Of one process | Step | Of one process |");
    println!("|---|---|---|---|---|---|---|");
    let (mut all, mut missed) = (Vec::new(), Vec::new());
    for &case in &options.cases {
        let mut alone = None;
        for &(plan, ranks, target) in runs(case) {
            let Report { peak_bytes, step_seconds, losses } =
                measure(case, plan, ranks, &programs)?;
            let (alone_bytes, alone_seconds, expected) =
                alone.get_or_insert((peak_bytes, step_seconds, losses.clone()));
            ensure!(
                follows(&losses, expected),
                "{plan} had the losses {losses:?}, but one process had {expected:?}"
            );
            let (peak_mib, share) = (peak_bytes >> 20, peak_bytes as f64 / *alone_bytes as f64);
            let memory = format!("{peak_mib} MiB | {:.0}%", 100.0 * share);
            let time = format!("{step_seconds:.2} s | {:.2}", step_seconds / *alone_seconds);
            println!("| {} | {plan} | {ranks} | {memory} | {time} |", name(&case));
            missed.extend(
                target
                    .filter(|&it| share > it)
                    .map(|it| format!("{plan} misses the target of {it}")),
            );
            all.push(Figures { case, plan, ranks, peak_mib, share, step_seconds });
        }
    }
    if options.json {
        println!("{}", serde_json::to_string(&all)?);
    }
    ensure!(missed.is_empty(), missed.join(", and "));
    Ok(ExitCode::SUCCESS)
}

/// Each plan, its ranks, and the share of one process's memory that a rank may have. The first is that process.
fn runs(case: Case) -> &'static [(&'static str, usize, Option<f64>)] {
    match case {
        Case::Weights => &[
            (PLAIN, 1, None),
            ("ddp", RANKS, Some(1.15)),
            ("zero", RANKS, Some(0.8)),
            ("fsdp", RANKS, Some(0.35)),
            ("fsdp,recompute=false", RANKS, None),
        ],
        Case::Activations => &[
            (PLAIN, 1, None),
            ("ddp", 1, None),
            ("ddp,recompute", 1, None),
            ("fsdp,recompute=false", 2, None),
            ("fsdp", 2, None),
        ],
        Case::Context => &[(PLAIN, 1, None), ("ring", 2, None), ("ring", RANKS, Some(0.35))],
    }
}

fn measure(case: Case, plan: &str, ranks: usize, programs: &[PathBuf; 2]) -> Result<Report> {
    let ([burnring, meter], output) = (programs, tempfile::NamedTempFile::new()?);
    let mut command = Command::new(burnring);
    command.args(["run", "-n", &ranks.to_string(), "--no-prefix", "--no-summary", "--"]).arg(meter);
    cargo::run(command.arg(name(&case)).arg(output.path()).args((plan != PLAIN).then_some(plan)))?;
    Ok(serde_json::from_slice(&std::fs::read(output.path())?)?)
}

/// Memory that is saved by training something else does not count.
fn follows(losses: &[f64], expected: &[f64]) -> bool {
    let is_close = |(loss, expected): (&f64, &f64)| (loss / expected - 1.0).abs() < 1e-3;
    losses.len() == expected.len() && losses.iter().zip(expected).all(is_close)
}

fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().to_owned()
}
