//! One rank of `cargo xtask compare-autocast`: trains in `f32` and in `bf16`, and writes all that PyTorch needs
//! to do the same.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;

use burn::module::{ModuleVisitor, Param};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burnring::plan::PlanConfig;
use burnring::train::{Precision, Trainer, TrainerOptions};
use burnring::{CommResult, Handle, ProcessGroup};
use clap::Parser;
use serde_json::{Value, json};
use xtask_trainee::{Size, Transformer, batch};

const SIZE: Size = Size { words: 96, width: 64, heads: 4, layers: 2 };
const STEPS: usize = 20;
const SEQUENCES: usize = 12;
const TOKENS: usize = 32;
const RATE: f64 = 2e-3;
const WEIGHT_DECAY: f32 = 0.1;
const EPSILON: f32 = 1e-8;

#[derive(Parser)]
struct Orders {
    /// It must have no pipeline, whose stages draw their weights apart.
    plan: PlanConfig,
    /// Where rank 0 writes.
    output: PathBuf,
}

fn main() -> Result<(), Box<dyn Error>> {
    let (orders, group) = (Orders::parse(), ProcessGroup::from_env()?);
    let device = Device::flex().autodiff();
    let [f32, bf16] =
        [Precision::F32, Precision::Bf16].map(|it| train(&group, &orders.plan, it, &device));

    let mut weights = Weights::default();
    device.seed(42);
    Transformer::new(SIZE, &PlanConfig::default().init(&group, &device)?, &device)?
        .visit(&mut weights);
    let tokens = |step| {
        let both = batch(SEQUENCES * step..SEQUENCES * (step + 1), TOKENS, SIZE.words, &device);
        both.map(|side| Vec::from_iter(side.into_data().iter::<i64>()))
    };
    let run = json!({
        "size": SIZE,
        "tokens": TOKENS,
        "adamw": { "lr": RATE, "weight_decay": WEIGHT_DECAY, "eps": EPSILON },
        "weights": weights.all,
        "batches": Vec::from_iter((0..STEPS).map(tokens)),
        "f32": f32?,
        "bf16": bf16?,
    });
    if group.rank() == 0 {
        std::fs::write(orders.output, run.to_string())?;
    }
    Ok(())
}

/// The loss and the gradient norm of each step.
fn train(
    group: &ProcessGroup,
    config: &PlanConfig,
    precision: Precision,
    device: &Device,
) -> CommResult<Vec<[f64; 2]>> {
    device.seed(42);
    let plan = config.init(group, device)?;
    let optimizer = AdamWConfig::new().with_weight_decay(WEIGHT_DECAY).with_epsilon(EPSILON).init();
    let options = TrainerOptions::default().precision(precision).clip_norm(f64::INFINITY);
    let mut trainer = Trainer::with_plan(
        &plan,
        Transformer::new(SIZE, &plan, device)?,
        optimizer,
        RATE,
        options,
    )?;
    let (first, ranks) = (plan.data_group().rank(), plan.data_group().world_size());
    let step = |step| {
        let own = (SEQUENCES * step + first..SEQUENCES * (step + 1)).step_by(ranks);
        let own =
            (first < SEQUENCES).then(|| Handle::Existing(batch(own, TOKENS, SIZE.words, device)));
        let step = trainer.step_planned_on(own, Transformer::forward, Transformer::loss)?;
        Ok(step.and_then(|step| Some([step.loss, step.gradient_norm?])).unwrap_or([f64::NAN; 2]))
    };
    (0..STEPS).map(step).collect()
}

#[derive(Default)]
struct Weights {
    path: Vec<String>,
    all: BTreeMap<String, Value>,
}

impl ModuleVisitor for Weights {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let values = Vec::from_iter(param.val().into_data().iter::<f32>());
        self.all.insert(
            self.path.join("."),
            json!({ "shape": param.dims().to_vec(), "values": values }),
        );
    }
}
