//! One rank of `cargo xtask bench-train`: times a step of the trainer against the same step in plain
//! Burn, and against sending its gradients with nothing else to do.

mod round;

use std::error::Error;
use std::path::PathBuf;
use std::time::Instant;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput, TransformerEncoderLayer,
};
use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig};
use burn::optim::{AdamWConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::Distribution;
use burnring::plan::{Block, Blocks, Plan, PlanConfig};
use burnring::train::{Loss, Trainer, TrainerOptions};
use burnring::{CommResult, Handle, ProcessGroup, ReduceOp, SharedBuffer, bf16};
use clap::Parser;

use round::Round;

const VOCABULARY: usize = 256;
const WIDTH: usize = 256;
const CONTEXT: usize = 64;
const RATE: f64 = 1e-3;

/// The trainer learns the order of the gradients in one step, and makes its buffers in the next.
const WARM_UP_ROUNDS: usize = 3;

#[derive(Parser)]
struct Orders {
    #[arg(long)]
    rounds: usize,
    #[arg(long)]
    batch: usize,
    #[arg(long)]
    bf16: bool,
    #[arg(long, default_value = "ddp")]
    parallel: PlanConfig,
    /// Where rank 0 writes the rounds.
    #[arg(long)]
    output: PathBuf,
}

fn main() -> Result<(), Box<dyn Error>> {
    let (orders, group) = (Orders::parse(), ProcessGroup::from_env()?);
    let device = Device::flex().autodiff();
    device.seed(group.rank() as u64);
    let any_byte = Distribution::Uniform(0.0, VOCABULARY as f64);
    let tokens = Tensor::<2, Int>::random([orders.batch, CONTEXT + 1], any_byte, &device);

    let (mut plain, mut optimizer) = (Some(Model::new(&device)), AdamWConfig::new().init());
    let options = TrainerOptions::default().bf16_gradients(orders.bf16);
    // FSDP cuts each rank's shard from its own model, so all must draw the same weights.
    device.seed(0);
    let (plan, model) = (orders.parallel.init(&group, &device)?, Model::new(&device));
    let mut transfer = transfer(&group, model.num_params(), orders.bf16)?;
    let model = Planned::new(&plan, model)?;
    let mut trainer = Trainer::with_plan(&plan, model, optimizer.clone(), RATE, options)?;

    let mut rounds = Vec::new();
    for number in 0..WARM_UP_ROUNDS + orders.rounds {
        let mut round = Round::default();
        // Whichever goes second finds the allocator as the other left it, so they take turns.
        for is_synced in [number % 2 == 0, number % 2 == 1] {
            if is_synced {
                let forward = |model: &Planned, tokens| {
                    Loss::mean(model.loss(tokens), orders.batch * CONTEXT)
                };
                let step = || trainer.step_on([Handle::Existing(tokens.clone())], forward);
                round.synced = time(&group, step)?;
                continue;
            }
            round.alone = time(&group, || {
                let model = plain.take().expect("each step puts it back");
                let (loss, start) = (model.loss(tokens.clone()), Instant::now());
                let gradients = GradientsParams::from_grads(loss.backward(), &model);
                round.backward = start.elapsed().as_secs_f64();
                plain = Some(optimizer.step(RATE, model, gradients));
                Ok(())
            })?;
        }
        round.transfer = time(&group, &mut transfer)?;
        rounds.push(round);
    }

    let digests = group.all_gather_object(&trainer.weight_digest()?)?;
    let losses = trainer.losses();
    let have_drifted = plan.is_replicated() && digests.iter().any(|digest| *digest != digests[0]);
    if have_drifted || losses.last() >= losses.first() {
        return Err(format!("training went wrong: digests {digests:x?}, losses {losses:?}").into());
    }
    if group.rank() == 0 {
        std::fs::write(orders.output, serde_json::to_string(&rounds[WARM_UP_ROUNDS..])?)?;
    }
    Ok(())
}

/// The seconds until all ranks have done `work`.
fn time<T>(group: &ProcessGroup, work: impl FnOnce() -> CommResult<T>) -> CommResult<f64> {
    group.barrier()?;
    let start = Instant::now();
    work()?;
    group.barrier()?;
    Ok(start.elapsed().as_secs_f64())
}

type Transfer<'a> = Box<dyn FnMut() -> CommResult<()> + 'a>;

/// One all-reduce of `len` gradients.
fn transfer(group: &ProcessGroup, len: usize, is_bf16: bool) -> CommResult<Transfer<'_>> {
    Ok(if is_bf16 {
        let mut values = SharedBuffer::<bf16>::new(len)?;
        Box::new(move || group.all_reduce_in_place(&mut values, ReduceOp::Sum))
    } else {
        let mut values = SharedBuffer::<f32>::new(len)?;
        Box::new(move || group.all_reduce_in_place(&mut values, ReduceOp::Sum))
    })
}

/// A transformer of 3.3 million parameters.
#[derive(Module, Debug)]
struct Model {
    embedding: Embedding,
    transformer: TransformerEncoder,
    output: Linear,
}

impl Model {
    fn new(device: &Device) -> Self {
        let transformer = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 4, 4);
        Self {
            embedding: EmbeddingConfig::new(VOCABULARY, WIDTH).init(device),
            transformer: transformer.with_norm_first(true).with_dropout(0.0).init(device),
            output: LinearConfig::new(WIDTH, VOCABULARY).init(device),
        }
    }

    fn loss(&self, tokens: Tensor<2, Int>) -> Tensor<1> {
        let embedded = self.embedding.forward(tokens.clone().slice(s![.., ..CONTEXT]));
        let hidden = self.transformer.forward(TransformerEncoderInput::new(embedded));
        cross_entropy(self.output.forward(hidden), tokens)
    }
}

/// The same in the blocks of a plan.
#[derive(Module, Debug)]
struct Planned {
    embedding: Block<Embedding>,
    layers: Blocks<TransformerEncoderLayer>,
    output: Block<Linear>,
}

impl Planned {
    fn new(plan: &Plan, Model { embedding, transformer, output }: Model) -> CommResult<Self> {
        let layers = transformer.valid().train().layers;
        Ok(Self {
            embedding: plan.first(embedding)?,
            layers: plan.blocks(layers.len(), |index| Ok(layers[index].clone()))?,
            output: plan.last(output)?,
        })
    }

    fn loss(&self, tokens: Tensor<2, Int>) -> Tensor<1> {
        let logits = self.layers.forward(
            || self.embedding.forward(tokens.clone().slice(s![.., ..CONTEXT]), Embedding::forward),
            |layer, hidden| layer.forward(hidden, None, None),
            |hidden| self.output.forward(hidden, Linear::forward),
        );
        cross_entropy(logits, tokens)
    }
}

fn cross_entropy(logits: Tensor<3>, tokens: Tensor<2, Int>) -> Tensor<1> {
    let loss = CrossEntropyLossConfig::new().init(&logits.device());
    loss.forward(logits.flatten(0, 1), tokens.slice(s![.., 1..]).flatten(0, 1))
}
