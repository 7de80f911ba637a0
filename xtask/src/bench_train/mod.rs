//! `cargo xtask bench-train`: what synchronising the gradients adds to a step, on 2 ranks.

mod round;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use clap::builder::RangedU64ValueParser;
use serde::Serialize;
use xtask::Hosts;
use xtask::bench::quantile;

use crate::{cargo, hosts};
use round::Round;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// What to time; the links need root
    #[arg(long, value_delimiter = ',', default_value = "shm,fsdp,link,link-bf16")]
    cases: Vec<Case>,

    /// Pairs of steps to time in each case
    #[arg(long, value_name = "N", default_value_t = 40, value_parser = up_to(10_000))]
    rounds: u64,

    /// Sequences of 64 tokens on each rank [default: 4, or 8 on a link, so that backward outlasts
    /// the transfer]
    #[arg(long, value_name = "N", value_parser = up_to(256))]
    batch: Option<u64>,

    /// A Python that has PyTorch, for its cases
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,

    /// End with one line of JSON
    #[arg(long)]
    json: bool,

    /// Take the programs from this folder, and build nothing
    #[arg(long, value_name = "FOLDER")]
    built: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Case {
    /// Shared memory
    Shm,
    /// The same under FSDP, with no recomputation
    Fsdp,
    /// PyTorch's DDP on Gloo, against plain PyTorch
    PytorchDdp,
    /// PyTorch's FSDP on Gloo, against plain PyTorch
    PytorchFsdp,
    /// 1 Gbit/s between two network namespaces
    Link,
    /// The same, with gradients sent as bf16
    LinkBf16,
}

impl Case {
    fn has_link(self) -> bool {
        matches!(self, Self::Link | Self::LinkBf16)
    }
}

/// Medians over the rounds.
#[derive(Serialize)]
struct Figures {
    case: Case,
    alone_ms: f64,
    synced_ms: f64,
    backward_ms: f64,
    transfer_ms: f64,
    /// The step without synchronisation over the step with it.
    efficiency: f64,
    efficiency_quartiles: [f64; 2],
    /// The share of the transfer's time that the step does not grow by. On shared memory that time is
    /// less than the steps' noise.
    hidden: Option<f64>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let programs = ["burnring", "step-timer"];
    let [burnring, timer] = match &options.built {
        Some(folder) => programs.map(|name| folder.join(name)),
        None => cargo::build(&["xtask-trainee", "burnring-cli"], programs)?,
    };
    println!(
        "| Case | Alone | Synced | Backward | Transfer | Alone over synced | Transfer hidden |"
    );
    println!("|---|---|---|---|---|---|---|");
    let mut all = Vec::new();
    for &case in &options.cases {
        let figures = Figures::of(case, &measure(case, options, &burnring, &timer)?);
        println!("{}", figures.row());
        all.push(figures);
    }
    if options.json {
        println!("{}", serde_json::to_string(&all)?);
    }
    Ok(ExitCode::SUCCESS)
}

fn measure(case: Case, options: &Options, burnring: &Path, timer: &Path) -> Result<Vec<Round>> {
    let output = tempfile::NamedTempFile::new()?;
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../benches/contenders/step_timer.py");
    let mut command: Vec<OsString> = match case {
        Case::PytorchDdp => vec![options.python.clone().into(), script.into()],
        Case::PytorchFsdp => vec![options.python.clone().into(), script.into(), "--fsdp".into()],
        Case::Fsdp => vec![timer.into(), "--parallel=fsdp,recompute=false".into()],
        Case::LinkBf16 => vec![timer.into(), "--bf16".into()],
        Case::Shm | Case::Link => vec![timer.into()],
    };
    command.extend(["--output".into(), output.path().into()]);
    command.push(format!("--rounds={}", options.rounds).into());
    let batch = options.batch.unwrap_or(if case.has_link() { 8 } else { 4 });
    command.push(format!("--batch={batch}").into());
    if !case.has_link() {
        let flags = "run -n 2 --no-prefix --no-summary --".split(' ');
        cargo::run(Command::new(burnring).args(flags).args(command))?;
    } else {
        let hosts = Hosts::new(2)?;
        hosts.limit_rate(1_000_000_000)?;
        let code = hosts::launch(burnring, &hosts, 1, &["--no-summary".to_owned()], &command, &[])?;
        ensure!(code == ExitCode::SUCCESS, "the ranks on the link failed");
    }
    Ok(serde_json::from_slice(&std::fs::read(output.path())?)?)
}

impl Figures {
    fn of(case: Case, rounds: &[Round]) -> Self {
        let quartiles = |figure: fn(&Round) -> f64| {
            let values: Vec<f64> = rounds.iter().map(figure).collect();
            [0.25, 0.5, 0.75].map(|share| quantile(&values, share))
        };
        let median = |figure| quartiles(figure)[1];
        let [low, efficiency, high] = quartiles(|round| round.alone / round.synced);
        let (transfer, added) = (median(|it| it.transfer), median(|it| it.synced - it.alone));
        Self {
            case,
            alone_ms: 1e3 * median(|round| round.alone),
            synced_ms: 1e3 * median(|round| round.synced),
            backward_ms: 1e3 * median(|round| round.backward),
            transfer_ms: 1e3 * transfer,
            efficiency,
            efficiency_quartiles: [low, high],
            hidden: case.has_link().then_some(1.0 - added / transfer),
        }
    }

    fn row(&self) -> String {
        let case = self.case.to_possible_value().expect("no case is hidden");
        let times = [self.alone_ms, self.synced_ms, self.backward_ms, self.transfer_ms];
        let times = times.map(|ms| format!("{ms:.1} ms")).join(" | ");
        let hidden = self.hidden.map(|share| format!("{:.0}% ", 100.0 * share)).unwrap_or_default();
        let (name, [low, high]) = (case.get_name(), self.efficiency_quartiles);
        format!("| {name} | {times} | {:.3} ({low:.2}-{high:.2}) | {hidden}|", self.efficiency)
    }
}

fn up_to(most: u64) -> RangedU64ValueParser {
    (1..=most).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_medians_of_what_each_round_gives() {
        let round = |alone, synced| Round { alone, synced, backward: 0.2, transfer: 0.1 };
        let rounds = [round(0.4, 0.42), round(0.9, 0.3), round(0.3, 0.33)];

        let expected =
            "| link | 400.0 ms | 330.0 ms | 200.0 ms | 100.0 ms | 0.952 (0.93-1.98) | 80% |";
        assert_eq!(Figures::of(Case::Link, &rounds).row(), expected);
    }
}
