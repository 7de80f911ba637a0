//! Commands for working on burnring: `cargo xtask --help`.

mod cargo;
#[cfg(target_os = "linux")]
mod chaos;
mod check;
mod compare;
mod demo;
mod hosts;

use std::process::ExitCode;

use clap::Parser;

/// Commands for working on burnring.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Train a small GPT on several processes
    Demo(demo::Options),
    /// Run every test, and list what was skipped
    Test(check::TestOptions),
    /// Check formatting, clippy, rustdoc and the facade's dependencies
    Lint,
    /// Time all-reduce against Open MPI, on shared memory and on TCP
    Compare(compare::Options),
    /// Train under random kills, stops, joins and partitions, and time the recovery
    #[cfg(target_os = "linux")]
    Chaos(chaos::Options),
    /// Run a program on several network namespaces, as if they were hosts (needs root)
    Hosts(hosts::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo(options) => demo::run(options),
        Task::Test(options) => check::test(&options),
        Task::Lint => check::lint(),
        Task::Compare(options) => compare::run(&options),
        #[cfg(target_os = "linux")]
        Task::Chaos(options) => chaos::run(&options),
        Task::Hosts(options) => hosts::run(&options),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}
