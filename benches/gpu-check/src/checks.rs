//! What each process of a check does. It says what is worth knowing on standard output.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use burn::tensor::DType::{self, BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
use burn::tensor::{BoolStore, Device, Tensor};
use burnring::device::{self, Kind, Route};
use burnring::router::{self, Channel, RouterDevice};
use burnring::testkit::{conformance, runners};
use burnring::{ProcessGroup, TensorData};

use crate::report::SKIPPED;
use crate::speed::{self, collectives, routes, step};
use crate::{Flags, finetune, strategies, training};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Check {
    Runner,
    Moves,
    Staged,
    Imported,
    Training,
    Strategies,
    Finetune,
    Nccl,
    Routes,
    Collectives,
    Step,
    FinetuneSpeed,
}

/// In `training`, the other ranks compute on the CPU.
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
            Self::Strategies => "each strategy on GPUs against the same on CPUs",
            Self::Finetune => "fine-tuning on GPUs against the same on CPUs",
            Self::Nccl => "the collective conformance suite on NCCL",
            Self::Routes => "the speed and the host copies of each route",
            Self::Collectives => "the speed of collectives beside PyTorch",
            Self::Step => "the speed of a trainer's step beside plain Burn",
            Self::FinetuneSpeed => "the speed and the memory of fine-tuning beside transformers",
        }
    }

    /// Only wgpu has a runner and a choice of routes. CUDA's collectives are timed on NCCL.
    pub(crate) fn suits(self, kind: Kind) -> bool {
        kind == Kind::Wgpu
            || matches!(
                self,
                Self::Staged
                    | Self::Training
                    | Self::Strategies
                    | Self::Finetune
                    | Self::Step
                    | Self::FinetuneSpeed
            )
    }

    pub(crate) fn runs_on_nccl(self) -> bool {
        matches!(
            self,
            Self::Nccl
                | Self::Strategies
                | Self::Finetune
                | Self::Collectives
                | Self::FinetuneSpeed
        )
    }

    /// How many processes check an adapter.
    pub(crate) fn ranks(self, flags: &Flags) -> usize {
        match self {
            Self::Training => 3,
            Self::Strategies | Self::Finetune => 2,
            Self::Routes | Self::Collectives => flags.speed.ranks.map_or(2, usize::from),
            _ => 1,
        }
    }

    pub(crate) fn run_rank(self, flags: &Flags) -> Result<()> {
        let group = ProcessGroup::from_env()?;
        if self == Self::Training && group.rank() != GPU_RANK {
            return training::check(&group, &Device::flex());
        }
        // The validation layers would be timed too. Fine-tuning makes only calls that `strategies` has.
        let is_validated = !matches!(
            self,
            Self::Routes | Self::Collectives | Self::Step | Self::Finetune | Self::FinetuneSpeed
        );
        let open = |route| {
            let options = device::Options::new().route(route).validation(is_validated);
            open(&group, flags.on_adapter, options)
        };
        let gpu = open(if self == Self::Staged { Route::Staged } else { Route::Auto })?;
        let description = device::describe(&gpu);
        match (self, description.why_staged) {
            (Self::Imported, Some(reason)) => {
                println!("{SKIPPED}{reason}");
                return Ok(());
            }
            (Self::Staged | Self::Imported, _) => conformance::check_device(&gpu),
            (Self::Runner, _) => check_runner(&gpu)?,
            (Self::Moves, _) => check_moves(&gpu)?,
            (Self::Training, _) => training::check(&group, &gpu)?,
            (Self::Strategies, _) => strategies::check(&group, &gpu)?,
            (Self::Finetune, _) => finetune::check(&group, &gpu)?,
            (Self::Nccl, _) => check_nccl(&group, &gpu),
            (Self::Routes, _) => routes::check(&group, &open(Route::Staged)?, &gpu, &flags.speed)?,
            (Self::Collectives, _) => {
                collectives::check(&group, &gpu, &flags.python, &flags.speed)?
            }
            (Self::Step, _) => step::check(&group, &gpu, &flags.speed)?,
            (Self::FinetuneSpeed, _) => {
                speed::finetune::check(&group, &gpu, &flags.python, &flags.speed)?
            }
        }
        gpu.sync()?;
        if is_validated && description.kind == Some(Kind::Wgpu) {
            judge_validation(&gpu)?;
        }
        Ok(())
    }
}

/// Opens the adapter of that number, or with none this rank's card on NCCL.
fn open(group: &ProcessGroup, adapter: Option<usize>, options: device::Options) -> Result<Device> {
    let Some(number) = adapter else {
        return Ok(options.kinds([Kind::Cuda]).pick(group)?);
    };
    Ok(options.open(device::adapters().get(number).context("the adapter has gone")?)?)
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

/// The first suite fails if the tensors do not stay on their cards.
fn check_nccl(group: &ProcessGroup, gpu: &Device) {
    let upload = |data: TensorData| {
        let dtype = data.dtype();
        Tensor::<1>::from_data(data, (gpu, dtype))
    };
    let dtypes = Vec::from_iter([F32, F16, BF16].into_iter().filter(|it| gpu.supports_dtype(*it)));
    conformance::check_card(group, &dtypes, upload, Tensor::into_data);
    conformance::check_tensors(group, gpu);
}

fn routed(gpu: &Device) -> Result<[RouterDevice; 2]> {
    Ok([router::cpu(), router::wgpu(gpu)?].map(RouterDevice::local))
}

/// Fails on any message of the validation layers about burnring's own calls.
fn judge_validation(gpu: &Device) -> Result<()> {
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
