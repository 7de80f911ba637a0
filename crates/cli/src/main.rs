//! The `burnring` program: launches, benchmarks and diagnoses jobs.

#[cfg(feature = "finetune")]
mod allocator;
mod bench;
mod console;
mod doctor;
mod finetune;
mod own_ranks;
mod run;
mod serve;
mod trace;
mod usage;

use std::process::ExitCode;

use clap::Parser;

use console::say;

/// Launch, benchmark and diagnose jobs of many processes.
#[derive(Parser)]
#[command(name = "burnring", version)]
enum Command {
    /// Start a program as the ranks of one job
    Run(Box<run::Options>),
    /// Fine-tune a language model from Hugging Face
    Finetune(Box<finetune::Options>),
    /// Time collectives, and check their results
    Bench(bench::Options),
    /// Show what this machine offers, and test the connection between every pair of ranks
    Doctor(doctor::Options),
    /// Read the ranks' dumps of their recent calls: who waited for whom, and who is slow
    Trace(trace::Options),
    /// Serve the devices of all ranks to Burn's remote clients
    Serve(serve::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Run(options)) => run::run(*options),
        Ok(Command::Finetune(options)) => finetune::run(*options),
        Ok(Command::Bench(options)) => bench::run(&options),
        Ok(Command::Doctor(options)) => doctor::run(&options),
        Ok(Command::Trace(options)) => trace::run(options),
        Ok(Command::Serve(options)) => serve::run(&options),
        Err(error) => return usage::report(&error),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
