//! `cargo xtask bench`: burnring against its peers, by the method of docs/performance.md.
//!
//! A *contender* is a library or a bare loop. A *setup* is one choice of the settings that it takes
//! at its start, and a *team* is the ranks that run with one setup. A *stage* is a link and a number
//! of ranks: its teams start once, and sleep while another times a *case*.
//!
//! # Timing
//!
//! `benches/contenders/harness.c` times every contender, on the same pages of memory but for a
//! `SharedBuffer`. Each rank is pinned to an equal share of the cores, or to one core in turn.
//!
//! 1. A *batch* is 16 calls up to 4 KiB, 4 up to 1 MiB (64 KiB over 1 Gbit/s), and one beyond. A rooted
//!    collective always has one, so that no root runs ahead. Before a batch each rank writes new inputs
//!    and all meet. It lasts from the first rank's start to the last rank's end, and is then checked.
//! 2. In a *round* each contender takes a turn: 1 ms of batches to warm up, then the median batch of 3 ms.
//!    Above the largest size of the trials a turn is one call.
//! 3. A ratio is taken within each round, and its median is reported.
//!
//! For the cost of waiting, one rank enters an all-reduce 0.5 s late, and the figure is the CPU time of
//! the busiest rank over that wait. The 1 Gbit/s link adds no delay and lets 128 KiB through at once, so
//! it does not show a real network's times for short messages.
//!
//! # The peers' settings
//!
//! Before each case every setup gets a short trial with each algorithm, and the best four a second. The
//! best two race if they are close. Trials stop at 16 MiB (4 MiB on more than 4 ranks or over 1 Gbit/s),
//! and larger sizes take the settings that won there. `setups` lists them, with the reason for each.
//! On loopback the peers get Reno and a short send queue from their namespace, since burnring chooses
//! both for itself. Gloo's reduce-scatter works on a copy, as it overwrites its input. It can give wrong
//! results for long messages, so above 64 KiB one reduce to each rank takes its place.

mod case;
mod contender;
mod launch;
mod machine;
mod network;
mod options;
mod plot;
mod programs;
mod race;
mod results;
mod setups;
mod table;
mod targets;
mod team;

pub use results::quantile;

use std::fmt::Write as _;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use case::Case;
use contender::Contender;
use launch::Launcher;
use machine::Machine;
use network::Networks;
pub use options::Options;
use programs::Programs;
use race::Race;
use results::{Report, SetupRecord};
use setups::Conditions;

/// Measures what `options` select, with the `worker` program as burnring, and writes the results.
pub fn run(options: &Options, worker: &Path) -> Result<()> {
    let start = Instant::now();
    let output = options.output();
    let machine = Machine::describe()?;
    let (cases, mut left_out) = options.cases();
    let programs = Programs::new(&output.join("programs"), worker, options, &machine)?;
    let mut contenders = options.contenders();
    contenders.retain(|contender| cases.iter().any(|case| contender.enters(case)));
    contenders.retain(|&contender| match programs.missing(contender) {
        Some(remedy) => {
            left_out.push(format!("{contender}, which is not installed: {remedy}"));
            false
        }
        None => true,
    });
    contenders.iter().try_for_each(|&contender| programs.build(contender))?;

    let mut report = Report::new(machine, left_out);
    let mut printer = Printer::default();
    printer.print(&table::preamble(&report.machine));
    let is_same_stage = |a: &Case, b: &Case| (a.link, a.ranks) == (b.link, b.ranks);
    for stage in cases.chunk_by(is_same_stage) {
        run_stage(stage, &contenders, &programs, options, &mut report, &mut printer)?;
    }
    report.left_out.dedup();
    if report.is_empty() {
        let reasons = report.left_out.iter().map(|what| format!("; left out {what}"));
        bail!("no contender ran in any of the cases chosen{}", reasons.collect::<String>());
    }

    report.targets = targets::judge(&report.measurements, &report.waits);
    report.seconds = start.elapsed().as_secs_f64();
    printer.print(&table::conclusion(&report));
    let json = serde_json::to_string_pretty(&report)?;
    let svg = plot::draw(&report.measurements)?;
    for (name, text) in [("txt", printer.text), ("json", json), ("svg", svg)] {
        let path = output.join("bench").with_extension(name);
        std::fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        println!("Wrote {}", path.display());
    }
    Ok(())
}

fn run_stage(
    cases: &[Case],
    contenders: &[Contender],
    programs: &Programs,
    options: &Options,
    report: &mut Report,
    printer: &mut Printer,
) -> Result<()> {
    let Case { link, ranks, .. } = cases[0];
    let mut networks = match Networks::new(link, ranks) {
        Ok(networks) => networks,
        Err(why) => {
            report.left_out.push(format!("{ranks} ranks over {link}: {why:#}"));
            return Ok(());
        }
    };
    report.left_out.extend(networks.shortfall());
    let largest_bytes = cases.iter().map(|case| case.bytes).max().unwrap_or_default();
    let cores = report.machine.cores.clone();
    let launcher = Launcher::new(programs, &cores, ranks, largest_bytes)?;
    let timeout = Duration::from_secs(options.timeout.into());

    let conditions = Conditions {
        link,
        is_crowded: launcher.is_crowded(),
        can_set_tcp_defaults: networks.can_set_defaults(),
    };
    let mut teams = Vec::new();
    for &contender in contenders.iter().filter(|it| cases.iter().any(|case| it.enters(case))) {
        for setup in setups::of(contender, conditions) {
            let network = networks.with(setup.tcp)?;
            let team = launcher.start(setup, network, timeout)?;
            report.versions.insert(contender, team.version.clone());
            report.setups.push(SetupRecord { link, ranks, setup: team.setup.clone() });
            teams.push(team);
        }
    }

    let mut race = Race::new(teams, launcher.is_crowded(), options.rounds);
    for group in cases.chunk_by(|a, b| a.collective == b.collective) {
        let mut entered = contenders.to_vec();
        entered.retain(|contender| contender.enters(&group[0]));
        if entered.is_empty() {
            continue;
        }
        if group[0].is_about_waiting() {
            let waits = race.wait_for_late_peer(&group[0])?;
            printer.print(&table::waits(&waits));
            report.waits.push(waits);
            continue;
        }
        printer.print(&table::heading(&group[0], &entered));
        for case in group {
            let measurement = race.run(case)?;
            printer.print(&table::row(&measurement));
            report.measurements.push(measurement);
        }
    }
    Ok(())
}

/// Shows the table as it grows, and keeps it for the file.
#[derive(Default)]
struct Printer {
    text: String,
}

impl Printer {
    fn print(&mut self, lines: &str) {
        println!("{lines}");
        let _ = writeln!(self.text, "{lines}");
    }
}

/// The name by which the command line knows `value`.
fn name_of(value: &impl clap::ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
