//! The program behind `cargo xtask test-gpu`. It needs nothing but `gpu-all-reduce` beside it.
//!
//! Each check runs in processes of its own, so that a driver's crash or hang costs only that check.

mod benchmark;
mod checks;
mod job;
mod training;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use burnring::DistributedBackend;
use burnring::device::{self, Adapter};
use clap::{Parser, ValueEnum};

use checks::Check;

/// Starts the output of a check that could not run. The reason follows.
const SKIPPED: &str = "skipped: ";

/// Lists the GPUs, then checks and times each
#[derive(Parser)]
struct Flags {
    /// Check only this adapter of the list, from 0
    #[arg(long, value_name = "N")]
    adapter: Option<usize>,

    /// Run only these checks
    #[arg(long, value_name = "CHECKS", value_delimiter = ',')]
    only: Vec<Check>,

    /// Fail a check that takes longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 1800)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    deadline: u32,

    /// Marks a process that this program started
    #[arg(long, hide = true)]
    rank_of: Option<Check>,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    let outcome = match flags.rank_of {
        Some(check) => check.run_rank(flags.adapter),
        None => check_all(&flags),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn check_all(flags: &Flags) -> Result<()> {
    let adapters = list_adapters()?;
    if let Some(number) = flags.adapter {
        ensure!(number < adapters.len(), "there is no adapter {number}: take one of the list");
    }
    let is_wanted = |check: &Check| flags.only.is_empty() || flags.only.contains(check);
    let chosen = |(number, _): &(usize, _)| {
        flags.only != [Check::Nccl] && flags.adapter.is_none_or(|only| only == *number)
    };
    let chosen: Vec<_> = adapters.iter().enumerate().filter(chosen).collect();
    let mut report =
        Report { deadline: Duration::from_secs(flags.deadline.into()), ..Report::default() };

    for &(number, adapter) in &chosen {
        println!("\nAdapter {number}: {adapter}");
        let checks = Check::value_variants().iter().filter(|&&check| check != Check::Nccl);
        for &check in checks.filter(|check| is_wanted(check)) {
            report.record(check.title(), |deadline| match check {
                _ if !check.suits(adapter.kind) => {
                    Ok(format!("{SKIPPED}it is for wgpu, which a build without --cuda uses"))
                }
                Check::Benchmark => benchmark::run(number, deadline),
                _ => job::run(job::ranks(check, check.ranks(), Some(number))?, deadline),
            });
        }
    }
    if is_wanted(&Check::Nccl) {
        check_nccl(&mut report)?;
    }

    let Report { passed, failed, skipped, .. } = report;
    ensure!(failed == 0, "{failed} of {} checks failed", passed + failed);
    ensure!(passed > 0, "no check could run");
    println!("\nChecks passed: {passed}. Skipped: {skipped}.");
    if !chosen.is_empty() && chosen.iter().all(|(_, adapter)| adapter.is_software) {
        println!(
            "Only software adapters were checked. That says nothing of a real GPU or its speed."
        );
    }
    Ok(())
}

fn list_adapters() -> Result<Vec<Adapter>> {
    let adapters = device::adapters();
    ensure!(
        !adapters.is_empty(),
        "no GPU adapter was found. Install the GPU's Vulkan driver, or for a software adapter: \
         apt-get install libvulkan1 mesa-vulkan-drivers vulkan-validationlayers"
    );
    println!("Adapters");
    for (number, adapter) in adapters.iter().enumerate() {
        println!("  {number}: {adapter} ({})", adapter.driver);
    }
    Ok(adapters)
}

fn check_nccl(report: &mut Report) -> Result<()> {
    let found = burnring::nccl::card_count()
        .and_then(|cards| DistributedBackend::NCCL.version().map(|version| (version, cards)));
    let (version, cards) = match found {
        Ok(found) => found,
        Err(error) => {
            println!("\nNCCL");
            report.record(Check::Nccl.title(), |_| Ok(format!("{SKIPPED}{error}")));
            return Ok(());
        }
    };
    println!("\nNCCL {version}, with cards: {cards}");
    let number: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    let shares_a_card = cards == 1 && number[..] >= [2, 30][..];
    let most = if shares_a_card { 2 } else { cards.min(4) };
    for count in [1].into_iter().chain((most > 1).then_some(most)) {
        let mut ranks = job::ranks(Check::Nccl, count, None)?;
        for rank in &mut ranks {
            rank.env("BURNRING_BACKEND", "nccl");
            rank.envs((count > cards).then_some(("NCCL_MULTI_RANK_GPU_ENABLE", "1")));
        }
        let title = format!("{}, in a group of {count}", Check::Nccl.title());
        report.record(&title, |deadline| job::run(ranks, deadline));
    }
    if most == 1 {
        let reason = format!("{SKIPPED}that needs two cards, or NCCL 2.30 to share one");
        report.record("the same on several ranks", |_| Ok(reason));
    }
    Ok(())
}

#[derive(Default)]
struct Report {
    deadline: Duration,
    passed: usize,
    failed: usize,
    skipped: usize,
}

impl Report {
    /// Runs `check`, which gets the deadline and returns what it has to say.
    fn record(&mut self, title: &str, check: impl FnOnce(Duration) -> Result<String>) {
        let start = Instant::now();
        let (verdict, text, count) = match check(self.deadline) {
            Ok(notes) => match notes.strip_prefix(SKIPPED) {
                Some(reason) => ("SKIPPED", reason.to_owned(), &mut self.skipped),
                None => ("ok", notes, &mut self.passed),
            },
            Err(error) => ("FAILED", format!("{error:#}"), &mut self.failed),
        };
        *count += 1;
        println!("  {verdict:7}  {title} ({:.0} s)", start.elapsed().as_secs_f64());
        text.lines().for_each(|line| println!("           {line}"));
    }
}
