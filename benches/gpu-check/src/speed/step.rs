//! Times a trainer's step on one rank, beside the same step in plain Burn.

use anyhow::{Context, Result, ensure};
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burnring::train::{Loss, Trainer};
use burnring::{Handle, ProcessGroup};

use super::{IS_OPTIMISED, Options, caveat, compare, interleave, median, timed};
use crate::tensors::{drawn_on_cpu, noise};

const TARGET: f64 = 1.02;
const RATE: f64 = 1e-4;

/// Timed together, so that a loop which reads nothing can run ahead of the GPU.
const STEPS: usize = if IS_OPTIMISED { 5 } else { 2 };

/// A transformer's layers, and its batch as `[sequences, tokens, width]`.
type Size = (usize, [usize; 3]);

/// The host's launches should bound the first, and the GPU's arithmetic the second.
const ON_A_CARD: &[Size] = &[(4, [4, 64, 256]), (6, [8, 256, 768])];
const ELSEWHERE: &[Size] = &[(1, [2, 8, 16])];

pub(crate) fn check(group: &ProcessGroup, device: &Device, options: &Options) -> Result<()> {
    let caveat = caveat(device);
    caveat.inspect(|why| println!("no target, since {why}"));
    let (sizes, target) =
        if caveat.is_none() { (ON_A_CARD, Some(TARGET)) } else { (ELSEWHERE, None) };
    let device = device.clone().autodiff();
    sizes.iter().try_for_each(|&size| race(group, &device, size, target, options))
}

fn race(
    group: &ProcessGroup,
    device: &Device,
    (layers, shape): Size,
    target: Option<f64>,
    options: &Options,
) -> Result<()> {
    let [sequences, tokens, width] = shape;
    let config = TransformerEncoderConfig::new(width, 4 * width, 4, layers);
    let config = config.with_norm_first(true).with_dropout(0.0);
    let model = || drawn_on_cpu(device, |cpu| config.init(cpu));
    let batch = noise(0, shape, device);

    let mut trainer = Trainer::new(group, model(), AdamWConfig::new().init(), RATE)?;
    let mut plain = [true, false].map(|reads_loss| Plain::new(model(), reads_loss));
    let mut losses = [0.0; 3];
    let mut time = |contender: usize| {
        let mut step = || match contender {
            0 => {
                let forward = |model: &_, batch| Loss::mean(loss(model, batch), sequences);
                let step = trainer.step_on([Handle::Existing(batch.clone())], forward)?;
                Ok(step.context("the trainer made no step")?.loss)
            }
            _ => anyhow::Ok(plain[contender - 1].step(batch.clone())),
        };
        let (last, seconds) = timed(device, || (0..STEPS).try_fold(0.0, |_, _| step()))?;
        anyhow::Ok((last, seconds / STEPS as f64))
    };
    // These rounds compile the kernels. Later, rounding could let the losses drift apart.
    for contender in [0, 1, 2, 0, 1, 2] {
        losses[contender] = time(contender)?.0;
    }
    let [own, theirs, _] = losses;
    ensure!((own / theirs - 1.0).abs() < 1e-3, "the loss is {own}, and plain Burn's {theirs}");

    let [own, reading, silent] = interleave(options.rounds, |contender| Ok(time(contender)?.1))?;
    let (parameters, millis) = (trainer.model().num_params(), median(&own) * 1e3);
    println!("{parameters} parameters, {sequences} × {tokens} tokens: the trainer {millis:.2} ms");
    for (habit, theirs) in [("reads each loss", reading), ("reads nothing", silent)] {
        let (millis, ratio) = (median(&theirs) * 1e3, compare(&own, &theirs, target));
        println!("  plain Burn that {habit} {millis:.2} ms, {ratio}");
    }
    Ok(())
}

fn loss(model: &TransformerEncoder, batch: Tensor<3>) -> Tensor<1> {
    model.forward(TransformerEncoderInput::new(batch)).square().mean()
}

/// A training loop with nothing of burnring's.
struct Plain {
    model: Option<TransformerEncoder>,
    optimizer: ModuleOptimizer,
    reads_loss: bool,
}

impl Plain {
    fn new(model: TransformerEncoder, reads_loss: bool) -> Self {
        Self { model: Some(model), optimizer: AdamWConfig::new().init(), reads_loss }
    }

    /// Returns the loss, or NaN if that is not read. The read comes last, where it costs least.
    fn step(&mut self, batch: Tensor<3>) -> f64 {
        let model = self.model.take().expect("each step puts it back");
        let loss = loss(&model, batch);
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        self.model = Some(self.optimizer.step(RATE, model, gradients));
        if self.reads_loss { loss.into_scalar::<f32>().into() } else { f64::NAN }
    }
}
