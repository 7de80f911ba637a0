//! The `burnring` program: launches, benchmarks and diagnoses jobs.

mod bench;
mod doctor;
mod own_ranks;
mod run;
mod serve;
mod trace;
mod usage;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;

/// Launch, benchmark and diagnose jobs of many processes.
#[derive(Parser)]
#[command(name = "burnring", version)]
enum Command {
    /// Start a program as the ranks of one job
    Run(Box<run::Options>),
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

/// Tells the user something, in one write, so that no rank's output lands inside it.
fn say(message: impl Display) {
    // With standard error closed there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("burnring: {message}\n").as_bytes());
}

/// Writes to standard output at once. Unlike `print!`, it does not panic when that is closed.
fn show(text: impl Display) -> anyhow::Result<()> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.to_string().as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => anyhow::Context::context(result, "cannot write the report"),
    }
}

/// Writes `report`, which is an object, as one line of JSON.
fn show_json(report: impl Serialize) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        /// Raised by any change to a report but a new field.
        version: u32,
        #[serde(flatten)]
        report: T,
    }
    show(serde_json::to_string(&Versioned { version: 1, report })? + "\n")
}
