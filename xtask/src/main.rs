//! Commands for working on burnring: `cargo xtask --help`.

#[cfg(target_os = "linux")]
mod bench_diloco;
mod bench_libraries;
#[cfg(target_os = "linux")]
mod bench_links;
#[cfg(target_os = "linux")]
mod bench_memory;
#[cfg(target_os = "linux")]
mod bench_train;
mod cargo;
#[cfg(target_os = "linux")]
mod chaos;
mod check;
mod check_features;
mod check_install;
mod circles;
mod compare_autocast;
mod compare_finetune;
mod demo;
mod example;
mod features;
mod flags;
mod hosts;
mod launchers;
mod layers;
mod outside;
mod packages;
mod python;
mod test_gpu;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Commands for working on burnring.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Train a small GPT on several processes
    Demo(demo::Options),
    /// Run one of the examples
    #[command(subcommand)]
    Example(example::Example),
    /// Run every test, and list what was skipped
    Test(check::TestOptions),
    /// Check and time each GPU of this machine, or pack the checks for another
    TestGpu(test_gpu::Options),
    /// Check formatting, clippy, rustdoc, the direction of dependencies and the Python
    Lint {
        /// Check only the direction of dependencies, between crates and between modules
        #[arg(long)]
        layers: bool,
    },
    /// Package the crates, and compile each feature of `burnring` on its own from the packages
    CheckFeatures(check_features::Options),
    /// Install from the packages and from git into new projects, and train on 2 ranks with each
    CheckInstall,
    /// Time the collectives against Open MPI, Gloo and bare loops
    #[cfg(target_os = "linux")]
    Bench(xtask::bench::Options),
    /// Time a data-parallel step against the same step with no synchronisation
    #[cfg(target_os = "linux")]
    BenchTrain(bench_train::Options),
    /// Measure the peak memory of a rank and the time of a step under each strategy, against one process
    #[cfg(target_os = "linux")]
    BenchMemory(bench_memory::Options),
    /// Train in bf16 here and under PyTorch's autocast, and compare the losses
    CompareAutocast(compare_autocast::Options),
    /// Fine-tune here and with transformers and peft, and compare tokens, logits, losses and speed
    CompareFinetune(compare_finetune::Options),
    /// Time all-reduce through burnring against calling MPI and Gloo directly
    BenchLibraries(bench_libraries::Options),
    /// Time all-reduce with and without encryption, on fast, slow and distant links (needs root)
    #[cfg(target_os = "linux")]
    BenchLinks(bench_links::Options),
    /// Train the demo with DiLoCo on slow and distant links, beside data parallelism (needs root)
    #[cfg(target_os = "linux")]
    BenchDiloco(bench_diloco::Options),
    /// Train under random kills, stops, joins and partitions, and time the recovery
    #[cfg(target_os = "linux")]
    Chaos(chaos::Options),
    /// Run a program on several network namespaces, as if they were hosts (needs root)
    Hosts(hosts::Options),
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo(options) => demo::run(options),
        Task::Example(example) => example::run(&example),
        Task::Test(options) => check::test(&options),
        Task::TestGpu(options) => test_gpu::run(&options),
        Task::Lint { layers } => layers::lint()
            .and_then(|()| circles::lint())
            .and_then(|()| if layers { Ok(ExitCode::SUCCESS) } else { check::lint() }),
        Task::CheckFeatures(options) => check_features::check(options),
        Task::CheckInstall => check_install::check(),
        #[cfg(target_os = "linux")]
        Task::Bench(options) => bench(&options),
        #[cfg(target_os = "linux")]
        Task::Chaos(options) => chaos::run(&options),
        #[cfg(target_os = "linux")]
        Task::BenchTrain(options) => bench_train::run(&options),
        #[cfg(target_os = "linux")]
        Task::BenchMemory(options) => bench_memory::run(&options),
        Task::CompareAutocast(options) => compare_autocast::run(&options),
        Task::CompareFinetune(options) => compare_finetune::run(&options),
        Task::BenchLibraries(options) => bench_libraries::run(&options),
        #[cfg(target_os = "linux")]
        Task::BenchLinks(options) => bench_links::run(&options),
        #[cfg(target_os = "linux")]
        Task::BenchDiloco(options) => bench_diloco::run(&options),
        Task::Hosts(options) => hosts::run(&options),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}

#[cfg(target_os = "linux")]
fn bench(options: &xtask::bench::Options) -> anyhow::Result<ExitCode> {
    let [worker] = match &options.worker {
        Some(worker) => [worker.clone()],
        None => cargo::build(&["burnring-bench-worker"], ["bench-worker"])?,
    };
    xtask::bench::run(options, &worker).map(|()| ExitCode::SUCCESS)
}
