//! The `burnring` program: launches, benchmarks and diagnoses jobs.

mod run;
mod usage;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::Parser;

/// Launch, benchmark and diagnose jobs of many processes.
#[derive(Parser)]
#[command(name = "burnring", version)]
enum Command {
    /// Start a program as the ranks of one job
    Run(run::Options),
}

fn main() -> ExitCode {
    let outcome = match Command::try_parse() {
        Ok(Command::Run(options)) => run::run(options),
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
