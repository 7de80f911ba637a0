//! A short run in which the ranks have different devices, against the same run on CPUs.

use anyhow::{Result, ensure};
use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burnring::train::{Loss, Trainer, TrainerOptions};
use burnring::{Handle, ProcessGroup};

use crate::tensors::{largest_gap, noise};

const STEPS: usize = 20;
const WIDTH: usize = 16;

/// The largest relative difference in the loss, at any step.
const TOLERANCE: f64 = 0.02;

/// All ranks call this with their own `device`. They must not all be of one kind.
pub(crate) fn check(group: &ProcessGroup, device: &Device) -> Result<()> {
    let on_cpus = train(group, &Device::flex(), false)?;
    let expected = on_cpus.losses();
    ensure!(!on_cpus.shares_updates(), "the trainer took CPUs for different kinds of device");
    ensure!(expected[STEPS - 1] < expected[0] / 2.0, "the CPUs did not learn: {expected:?}");

    for (name, is_bf16) in [("f32", false), ("bf16", true)] {
        let mixed = train(group, device, is_bf16)?;
        ensure!(mixed.shares_updates(), "the trainer did not notice that the devices differ");
        let digests = group.all_gather_object(&mixed.weight_digest()?)?;
        ensure!(digests.iter().all(|it| *it == digests[0]), "the weights differ: {digests:x?}");

        let losses = mixed.losses();
        let gap = largest_gap(losses, expected);
        ensure!(gap < TOLERANCE, "with {name} gradients the loss is {losses:?}, not {expected:?}");
        if group.rank() == 0 {
            println!("{name} gradients: equal weights, and a loss within {gap:.1e} of the CPUs'");
        }
    }
    Ok(())
}

fn train(group: &ProcessGroup, device: &Device, is_bf16: bool) -> Result<Trainer<Net>> {
    let device = device.clone().autodiff();
    let options = TrainerOptions::default().clip_norm(1.0).bucket_bytes(256).max_skipped_steps(0);
    let (model, options) = (Net::new(&device), options.bf16_gradients(is_bf16));
    let mut trainer = Trainer::with_options(group, model, AdamConfig::new().init(), 0.02, options)?;
    // Each rank has other samples, and another number of them.
    let samples = 8 * (group.rank() + 1);
    let batch = noise(1000 * (group.rank() + 1), [samples, WIDTH], &device);
    for _ in 0..STEPS {
        trainer.step_on([Handle::Existing(batch.clone())], |net: &Net, batch| {
            let error = net.forward(batch.clone()) - batch.square();
            Loss::mean(error.square().mean(), samples)
        })?;
    }
    Ok(trainer)
}

#[derive(Module, Debug)]
struct Net {
    input: Linear,
    norm: BatchNorm,
    output: Linear,
}

impl Net {
    fn new(device: &Device) -> Self {
        let layer = |seed| Linear {
            weight: Param::from_tensor(noise(seed, [WIDTH, WIDTH], device) / 4.0),
            bias: None,
        };
        Self { input: layer(0), norm: BatchNormConfig::new(WIDTH).init(device), output: layer(1) }
    }

    fn forward(&self, input: Tensor<2>) -> Tensor<2> {
        self.output.forward(self.norm.forward(self.input.forward(input)).tanh())
    }
}
