//! `burnring finetune` with all ranks on GPUs, against the same run on CPUs.

pub(crate) mod folder;

use anyhow::{Result, ensure};
use burn::tensor::Device;
use burnring::ProcessGroup;

use crate::tensors::largest_gap;
use folder::{Folder, Record, tiny_config};

/// The second shows the first update, and the held-out loss the last.
const STEPS: usize = 2;

/// The largest relative difference of a loss. It has room for cards that multiply in TF32.
const TOLERANCE: f64 = 0.005;
const TOLERANCE_OF_BF16: f64 = 0.05;

/// The second takes the precision that a user would get.
const RUNS: [(&str, &str); 2] = [
    ("LoRA, tensor parallel", "--parallel tensor --lora 2 --precision f32"),
    ("all weights, FSDP", "--parallel fsdp,recompute"),
];

/// All ranks call this with their own `gpu`.
pub(crate) fn check(group: &ProcessGroup, gpu: &Device) -> Result<()> {
    // They pack into the four sequences of one batch.
    let lengths = Vec::from_iter((0..18).map(|at| 5 + at % 5));
    let (folder, cpu) = (Folder::new(group, &tiny_config(), &lengths)?, Device::flex());
    for (number, (name, flags)) in RUNS.into_iter().enumerate() {
        let on = |device: &Device, side: &str| {
            let (out, flags) = (
                format!("{side}-{number}"),
                format!("{flags} --batch 4 --micro-batch 4 --lr 0.03 --held-out 0.06"),
            );
            // Each device has a random generator of its own, so both resume the CPU's adapters.
            if flags.contains("--lora") {
                folder.finetune(&cpu, &out, &format!("{flags} --steps 0"))?;
            }
            folder.finetune(device, &out, &format!("{flags} --steps {STEPS}"))
        };
        let (of_cpu, of_gpu) = (on(&cpu, "cpu")?, on(gpu, "gpu")?);
        let (expected, found) = (losses(&of_cpu), losses(&of_gpu));
        ensure!(
            expected[STEPS - 1] < 0.95 * expected[0],
            "{name}: the CPUs did not learn: {expected:?}"
        );

        let (gap, precision) = (largest_gap(&found, &expected), of_gpu.precision);
        let tolerance = if precision == "f32" { TOLERANCE } else { TOLERANCE_OF_BF16 };
        ensure!(
            found.len() == expected.len() && gap < tolerance,
            "{name} gives the losses {found:?} in {precision}, and on CPUs {expected:?}"
        );
        if group.rank() == 0 {
            println!("{name}, in {precision}: losses within {gap:.1e} of the CPUs'");
        }
    }
    Ok(())
}

/// Those of the steps, and then the held-out one.
fn losses(record: &Record) -> Vec<f64> {
    record.losses.iter().copied().chain(record.held_out_loss).collect()
}
