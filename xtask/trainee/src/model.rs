//! A tiny regression, whose weights also keep the books.
//!
//! The books are parameters under plain descent at rate 1, so they add up their gradients. They thus
//! show what really went into each update, whatever any process believes.

use std::hash::{DefaultHasher, Hash, Hasher};

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Param, ParamGroup};
use burn::nn;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burnring::CommResult;
use burnring::plan::{Block, Blocks, Linear, Plan};
use burnring::train::Loss;

pub(crate) const BATCH: usize = 16;
pub(crate) const BATCHES_PER_STEP: usize = 2;
const SAMPLES: usize = 20 * BATCH * BATCHES_PER_STEP;
const FEATURES: usize = 8;
const LAYERS: usize = 2;

#[derive(Module, Debug)]
pub(crate) struct Model {
    layers: Blocks<(Linear, Linear)>,
    line: Block<nn::Linear>,
    /// An entry for each sample, and a last one for the processes' signatures. Every rank has all of it.
    books: Param<Tensor<1>>,
}

impl Model {
    /// Its weights are the same under any plan.
    pub(crate) fn new(plan: &Plan, device: &Device) -> CommResult<Self> {
        let linear = |seed: usize, outputs| {
            let weight = table(
                &Vec::from_iter(FEATURES * seed..FEATURES * (seed + 1)),
                outputs,
                0.9,
                device,
            );
            nn::Linear { weight: Param::from_tensor(weight / 4.0), bias: None }
        };
        let layer = |at: usize| {
            Ok((plan.columns(linear(2 * at, FEATURES))?, plan.rows(linear(2 * at + 1, FEATURES))?))
        };
        let books = Param::from_tensor(Tensor::zeros([SAMPLES + 1], (device, DType::F64)));
        Ok(Self {
            layers: plan.blocks(LAYERS, layer)?,
            line: plan.last(linear(2 * LAYERS, 1))?,
            books,
        })
    }

    pub(crate) fn optimizer(momentum: f32) -> (ModuleOptimizer, ModuleLrScheduler) {
        let books = || ParamGroup::from_any_predicates(vec!["books"]);
        // With a small epsilon, gradients that are only rounding would make whole steps.
        let adam = AdamConfig::new().with_beta_1(momentum).with_epsilon(0.1).init();
        let schedule = CosineAnnealingLrSchedulerConfig::new(0.003, 5000).with_min_lr(0.0003);
        let schedule = schedule.init().expect("the rates are valid");
        (
            adam.with_group(books(), SgdConfig::new().build(), None),
            schedule.with_group(books(), 1.0),
        )
    }

    pub(crate) fn forward(&self, samples: &[usize]) -> Tensor<2> {
        self.layers.forward(
            || table(samples, FEATURES, 1.7, &self.books.device()),
            |(up, down), hidden| hidden.clone() + down.forward(up.forward(hidden).tanh()),
            |hidden| self.line.forward(hidden, |line, hidden| line.forward(hidden)),
        )
    }

    pub(crate) fn loss(&self, samples: &[usize], outputs: Tensor<2>, signature: f64) -> Loss {
        let (count, device) = (samples.len(), self.books.device());
        let error = (outputs - table(samples, 1, 0.3, &device)).square().mean();

        let mut entries = vec![0.0; SAMPLES + 1];
        samples.iter().for_each(|&sample| entries[sample] -= 1.0 / count as f64);
        entries[SAMPLES] = signature;
        let entries = Tensor::from_data(&entries[..], (&device, DType::F64));
        let books = (self.books.val() * entries).sum();
        // The books get their gradient and leave the loss as it is.
        Loss::mean(error + (books.clone() - books.detach()).cast(DType::F32), count)
    }

    /// A hash of how often each sample has been learned from, and the sum of the signatures.
    pub(crate) fn read_books(&self) -> (u64, u64) {
        let books: Vec<f64> = self.books.val().into_data().iter().collect();
        let mut hasher = DefaultHasher::new();
        for entry in &books[..SAMPLES] {
            ((entry * (BATCH * BATCHES_PER_STEP) as f64).round() as i64).hash(&mut hasher);
        }
        (hasher.finish(), books[SAMPLES].to_bits())
    }
}

/// Made-up values for some `rows`.
fn table(rows: &[usize], columns: usize, pitch: f32, device: &Device) -> Tensor<2> {
    let cells = rows.iter().flat_map(|row| row * columns..(row + 1) * columns);
    let cells = cells.map(|cell| (pitch * (cell * cell % 1009) as f32).sin()).collect();
    Tensor::from_data(TensorData::new(cells, [rows.len(), columns]), device)
}

/// Each sample is its own index, moved on by `shift`. One cannot be read, so steps are skipped too.
#[derive(Clone, Copy)]
pub(crate) struct Indices {
    pub shift: usize,
}

impl Dataset<usize> for Indices {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        match index {
            77 => {
                Err(DatasetError::new(std::io::Error::other("sample 77 is unreadable on purpose")))
            }
            _ => Ok((index + self.shift) % SAMPLES),
        }
    }

    fn len(&self) -> usize {
        SAMPLES
    }
}

impl Batcher<usize, Vec<usize>> for Indices {
    fn batch(&self, samples: Vec<usize>, _: &Device) -> Vec<usize> {
        samples
    }
}
