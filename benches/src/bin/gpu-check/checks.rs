//! What each process of a check does. It says what is worth knowing on standard output.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::DType::{self, BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use burn::tensor::{BoolStore, Device};
use burnring::device::{self, Kind, Route};
use burnring::router::{self, Channel, RouterDevice};
use burnring::testkit::{conformance, runners};
use burnring::{BackendType, ProcessGroup};

use crate::{SKIPPED, training};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Check {
    Runner,
    Moves,
    Staged,
    Imported,
    Training,
    Benchmark,
    Nccl,
}

/// In checks with several processes, the others compute on the CPU.
const GPU_RANK: usize = 1;

/// Where Burn's wgpu backend does not give what Flex does. WGSL lets a compiler assume that there are
/// no NaNs, and the two backends differ in the gradient of a deformable convolution's offsets.
const LEFT_OUT: [&str; 2] = ["float_is_nan", "deform_conv2d_backward"];

impl Check {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Runner => "the runner conformance suite",
            Self::Moves => "moves between the CPU and the GPU through the router",
            Self::Staged => "the collective conformance suite, by the staged route",
            Self::Imported => "the collective conformance suite, by the imported route",
            Self::Training => "training on the GPU beside two CPUs",
            Self::Benchmark => "the all-reduce benchmark",
            Self::Nccl => "the conformance suite on real NCCL",
        }
    }

    /// Only wgpu has a runner and routes. NCCL's check has the tensors of a CUDA card.
    pub(crate) fn suits(self, kind: Kind) -> bool {
        self == Self::Training || kind == Kind::Wgpu
    }

    /// How many processes check an adapter.
    pub(crate) fn ranks(self) -> usize {
        if self == Self::Training { 3 } else { 1 }
    }

    pub(crate) fn run_rank(self, adapter: Option<usize>) -> Result<()> {
        let group = ProcessGroup::from_env()?;
        let Some(number) = adapter else { return check_nccl(&group) };
        if group.world_size() > 1 && group.rank() != GPU_RANK {
            return training::check(&group, &Device::flex());
        }
        let adapter = device::adapters().into_iter().nth(number).context("the adapter has gone")?;
        let route = if self == Self::Staged { Route::Staged } else { Route::Auto };
        let gpu = device::Options::new().route(route).validation(true).open(&adapter)?;
        match (self, device::describe(&gpu).why_staged) {
            (Self::Imported, Some(reason)) => {
                println!("{SKIPPED}{reason}");
                return Ok(());
            }
            (Self::Staged | Self::Imported, _) => conformance::check_device(&gpu),
            (Self::Runner, _) => check_runner(&gpu)?,
            (Self::Moves, _) => check_moves(&gpu)?,
            (Self::Training, _) => training::check(&group, &gpu)?,
            (Self::Benchmark | Self::Nccl, _) => bail!("this check has no such process"),
        }
        judge_validation(&gpu)
    }
}

/// Each operation and dtype is a kernel to compile, so only the dtypes that every GPU has are checked.
fn check_runner(gpu: &Device) -> Result<()> {
    let devices = routed(gpu)?;
    let options = runners::Options::new().dtypes([F32, I32, Bool(BoolStore::Native)]);
    let options = options.tolerance(1e-3).seeds(0..20).without_operations(LEFT_OUT);
    println!("left out: {}", LEFT_OUT.join(", "));
    runners::check_operations::<Channel>(&devices[1], &options);
    runners::check_graphs::<Channel>(&devices, &options);
    Ok(())
}

fn check_moves(gpu: &Device) -> Result<()> {
    let numbers = [F64, F32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8];
    let numbers: Vec<_> = numbers.into_iter().filter(|&dtype| gpu.supports_dtype(dtype)).collect();
    let names: Vec<_> = numbers.iter().map(DType::name).collect();
    let dtypes = numbers.into_iter().chain([Bool(BoolStore::Native)]);
    runners::check_moves::<Channel>(&routed(gpu)?, &runners::Options::new().dtypes(dtypes));
    println!("moved {} and bool", names.join(", "));
    Ok(())
}

fn routed(gpu: &Device) -> Result<[RouterDevice; 2]> {
    Ok([router::cpu(), router::wgpu(gpu)?].map(RouterDevice::local))
}

fn check_nccl(group: &ProcessGroup) -> Result<()> {
    ensure!(group.backend_type() == BackendType::Nccl, "the group does not use NCCL");
    conformance::check_group(group);
    if device::adapters().iter().any(|adapter| adapter.kind == Kind::Cuda) {
        conformance::check_tensors(group, &device::Options::new().kinds([Kind::Cuda]).pick(group)?);
    } else if group.rank() == 0 {
        println!("no tensors on the card were checked: they need a build with --cuda");
    }
    Ok(())
}

/// Fails on any message of the validation layers about burnring's own calls.
fn judge_validation(gpu: &Device) -> Result<()> {
    gpu.sync()?;
    let Some(messages) = device::describe(gpu).validation else {
        println!(
            "not validated: that needs Vulkan and its layers (vulkan-validationlayers on Debian)"
        );
        return Ok(());
    };
    let (ours, others): (Vec<_>, Vec<_>) = messages.iter().partition(|message| message.is_ours);
    let texts: Vec<_> = ours.iter().map(|message| message.text.as_str()).collect();
    ensure!(ours.is_empty(), "the validation layers object to our calls:\n{}", texts.join("\n"));
    println!("validated: no message about our calls, and {} about Burn's", others.len());
    // Before its last bar, a message has handles that differ each time.
    let gists: BTreeSet<_> = others.iter().filter_map(|it| it.text.rsplit('|').next()).collect();
    gists.iter().take(3).for_each(|gist| println!("  {:.300}", gist.trim()));
    Ok(())
}
