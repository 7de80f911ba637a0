//! The program behind `cargo xtask test-gpu`.
//!
//! Each check runs in processes of its own, so that a driver's crash or hang costs only that check.
//!
//! With no adapter the program fails and says what to install. A check that cannot run is counted
//! as skipped. The checks have run only on lavapipe, and PyTorch's side of them only on Gloo. On
//! Debian, `mesa-vulkan-drivers` and `vulkan-validationlayers` run the wgpu checks with no GPU.
//!
//! # The checks
//!
//! - `runner` (wgpu): the runner conformance suite in `f32`, `i32` and `bool`, with 20 random
//!   graphs over the CPU and the GPU.
//! - `moves` (wgpu): moves between the CPU and the GPU through the router, in each dtype of the
//!   GPU.
//! - `staged` (wgpu, CUDA) and `imported` (wgpu): the collective conformance suite by each route.
//! - `training` (wgpu, CUDA): 20 steps on the GPU beside two CPU processes, with `f32` and with
//!   `bf16` gradients. The weights must be equal, and the loss within 2% of that of CPUs alone.
//! - `strategies` (wgpu, CUDA, NCCL): 6 steps of a tiny transformer with data parallelism, ZeRO 2,
//!   FSDP, tensor parallelism, a pipeline and ring attention, on 2 processes or up to 4 cards. Each
//!   loss and gradient norm must be within 0.5% of the same run's on CPUs.
//! - `finetune` (wgpu, CUDA, NCCL): 2 steps on a tiny random model, with LoRA under tensor
//!   parallelism in `f32`, and with all weights under FSDP in the default precision. The losses
//!   must be within 0.5% of those on CPUs, or in `bf16` within 5%.
//! - `nccl`: the conformance suites for cards and tensors, on 1 rank and, with no backend named, on
//!   2 to 4.
//! - `routes`, `collectives`, `step` and `finetune-speed`: timings, which `speed/mod.rs` describes.
//!
//! On wgpu, Vulkan's validation layers watch all but `finetune` and the timings where they are
//! installed. Any message about burnring's own calls fails the check.
//!
//! With `--cuda`, NVIDIA's cards are reached through CUDA and not through wgpu. NCCL's checks take
//! the `libnccl.so.2` that PyTorch loads, or else the system's. With one card, two ranks share it
//! over loopback. That checks values and ordering, but its times say little about several cards.
//!
//! # The optimised build
//!
//! `--release`, `--archive` and `cargo xtask demo` on a GPU share the profile `gpu`, since the
//! profile `release` is for CPUs and leaves CubeCL unoptimised. Burn and CubeCL are at `opt-level`
//! 1 there, and burnring at 2. Cargo's own variables, such as `RUSTFLAGS`, reach the build.
//!
//! Burn's `fusion` is on unless you pass `--no-fusion`, and `--features burn/autotune` turns
//! autotuning on. CUDA's kernels are compiled by LLVM, which Burn downloads while it builds. That
//! build has never been linked. `--features cubecl/cuda-cpp` compiles them with NVRTC instead.

mod checks;
mod finetune;
mod job;
mod nccl;
mod pytorch;
mod report;
mod speed;
mod strategies;
mod tensors;
mod training;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use burnring::device::{self, Adapter};
use clap::{Parser, ValueEnum, value_parser};

use checks::Check;
use report::{Report, SKIPPED};

/// Lists the GPUs, then checks and times each
#[derive(Parser)]
struct Flags {
    /// Check only this adapter of the list, from 0. NCCL's checks take the cards that CUDA shows
    #[arg(long, value_name = "N")]
    adapter: Option<usize>,

    /// Run only these checks
    #[arg(long, value_name = "CHECKS", value_delimiter = ',')]
    only: Vec<Check>,

    /// Fail a check that takes longer than this
    #[arg(long, value_name = "SECONDS", default_value_t = 1800)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    deadline: u32,

    /// The Python that has PyTorch, and for fine-tuning also transformers
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: PathBuf,

    #[command(flatten)]
    speed: speed::Options,

    /// Marks a process that this program started
    #[arg(long, hide = true)]
    rank_of: Option<Check>,

    /// Tells such a process its adapter. With none, it takes the card that NCCL has
    #[arg(long, hide = true)]
    on_adapter: Option<usize>,

    /// Print the version of the NCCL that this process finds
    #[arg(long, hide = true)]
    nccl_version: bool,
}

impl Flags {
    fn checks(&self) -> impl Iterator<Item = Check> {
        let all = Check::value_variants().iter().copied();
        all.filter(|check| self.only.is_empty() || self.only.contains(check))
    }
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    let outcome = match flags.rank_of {
        Some(check) => check.run_rank(&flags),
        None if flags.nccl_version => nccl::print_version(),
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
    let chosen = |(number, _): &(usize, _)| {
        flags.only != [Check::Nccl] && flags.adapter.is_none_or(|only| only == *number)
    };
    let chosen: Vec<_> = adapters.iter().enumerate().filter(chosen).collect();
    let mut report = Report::new(Duration::from_secs(flags.deadline.into()));

    for &(number, adapter) in &chosen {
        println!("\nAdapter {number}: {adapter}");
        for check in flags.checks().filter(|&check| check != Check::Nccl) {
            report.record(check.title(), |deadline| {
                if !check.suits(adapter.kind) {
                    return Ok(format!("{SKIPPED}on an adapter, it is for wgpu"));
                }
                job::run(job::ranks(check, check.ranks(flags), Some(number))?, deadline)
            });
        }
    }
    nccl::check(flags, &adapters, &mut report)?;

    report.conclude()?;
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
