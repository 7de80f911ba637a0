//! One rank of `cargo xtask bench-memory`: takes a few steps with Adam, and reports the most memory
//! that the process ever had.

mod job;

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burnring::plan::PlanConfig;
use burnring::train::{Trainer, TrainerOptions};
use burnring::{CommResult, Handle, ProcessGroup, ReduceOp};
use clap::Parser;
use xtask_trainee::{Size, Transformer, batch};

use job::{Case, Report};

const RATE: f64 = 1e-4;

/// Adam has its state from the second step on, and the trainer its final buckets from the third.
const STEPS: usize = 4;

#[derive(Parser)]
struct Orders {
    case: Case,
    /// Where rank 0 writes the report.
    output: PathBuf,
    /// With none, Burn trains alone.
    plan: Option<PlanConfig>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let (Orders { case, output, plan: config }, group) =
        (Orders::parse(), ProcessGroup::from_env()?);
    let (size, sequences, len) = match case {
        Case::Weights => (Size { words: 10_000, width: 768, heads: 12, layers: 12 }, 4, 64),
        Case::Activations => (Size { words: 256, width: 256, heads: 4, layers: 12 }, 8, 256),
        Case::Context => (Size { words: 256, width: 256, heads: 2, layers: 2 }, 1, 8192),
    };
    let device = Device::flex().autodiff();
    device.seed(42);
    let plan = config.clone().unwrap_or_default().init(&group, &device)?;
    let model = Transformer::new(size, &plan, &device)?;
    let (first, ranks) = (plan.data_group().rank(), plan.data_group().world_size());
    let batch = batch((first..sequences).step_by(ranks), len, size.words, &device);

    let optimizer = AdamConfig::new().init();
    let report = if config.is_some() {
        let mut trainer =
            Trainer::with_plan(&plan, model, optimizer, RATE, TrainerOptions::default())?;
        measure(&group, || {
            let batches = [Handle::Existing(batch.clone())];
            let step = trainer.step_planned_on(batches, Transformer::forward, Transformer::loss)?;
            Ok(step.map_or(f64::NAN, |step| step.loss))
        })?
    } else {
        // This draws the weights in the order in which a trainer does.
        drop(model.valid());
        let (mut model, mut optimizer) = (Some(model), optimizer);
        measure(&group, || {
            let old = model.take().expect("each step puts it back");
            let loss = old.cross_entropy(batch.clone(), old.forward(&batch));
            let gradients = GradientsParams::from_grads(loss.backward(), &old);
            model = Some(optimizer.step(RATE, old, gradients));
            Ok(loss.into_scalar())
        })?
    };
    if group.rank() == 0 {
        std::fs::write(output, serde_json::to_string(&report)?)?;
    }
    Ok(())
}

/// `step` returns its loss.
fn measure(
    group: &ProcessGroup,
    mut step: impl FnMut() -> CommResult<f64>,
) -> Result<Report, Box<dyn Error>> {
    let (mut losses, mut seconds) = (Vec::new(), Vec::new());
    for _ in 0..STEPS {
        let start = Instant::now();
        losses.push(step()?);
        seconds.push(start.elapsed().as_secs_f64());
    }
    let step_seconds = seconds.into_iter().fold(f64::INFINITY, f64::min);
    // While all ranks still have their shared memory mapped.
    let peak_bytes = group.all_reduce(vec![peak_bytes()?], ReduceOp::Max)?[0];
    Ok(Report { peak_bytes, step_seconds, losses })
}

/// The kernel's high-water mark of resident memory, where a page that `n` ranks share counts `1/n` in each.
fn peak_bytes() -> Result<u64, Box<dyn Error>> {
    let others_share =
        bytes("status", "RssShmem:")?.saturating_sub(bytes("smaps_rollup", "Pss_Shmem:")?);
    Ok(bytes("status", "VmHWM:")? - others_share)
}

fn bytes(file: &str, field: &str) -> Result<u64, Box<dyn Error>> {
    let text = std::fs::read_to_string(format!("/proc/self/{file}"))?;
    let kib = text.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB"));
    Ok(kib.ok_or(format!("/proc/self/{file} has no {field}"))?.parse::<u64>()? << 10)
}
