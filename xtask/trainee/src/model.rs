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
use burn::nn::{Linear, LinearConfig};
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burnring::train::Loss;

pub(crate) const BATCH: usize = 16;
pub(crate) const BATCHES_PER_STEP: usize = 2;
const SAMPLES: usize = 20 * BATCH * BATCHES_PER_STEP;
const FEATURES: usize = 8;

#[derive(Module, Debug)]
pub(crate) struct Model {
    line: Linear,
    /// An entry for each sample, and a last one for the processes' signatures.
    books: Param<Tensor<1>>,
}

impl Model {
    pub(crate) fn new(device: &Device) -> Self {
        let books = Param::from_tensor(Tensor::zeros([SAMPLES + 1], (device, DType::F64)));
        Self { line: LinearConfig::new(FEATURES, 1).init(device), books }
    }

    pub(crate) fn optimizer(&self, momentum: f32) -> (ModuleOptimizer, ModuleLrScheduler) {
        let books = || ParamGroup::from_ids(vec![self.books.id]);
        let adam = AdamConfig::new().with_beta_1(momentum).init();
        let schedule = CosineAnnealingLrSchedulerConfig::new(0.01, 5000).with_min_lr(0.001);
        let schedule = schedule.init().expect("the rates are valid");
        (
            adam.with_group(books(), SgdConfig::new().build(), None),
            schedule.with_group(books(), 1.0),
        )
    }

    pub(crate) fn loss(&self, samples: &[usize], signature: f64) -> Loss {
        let (count, device) = (samples.len(), self.books.device());
        let table = |columns: usize, pitch: f32| {
            let cells = samples.iter().flat_map(|row| row * columns..(row + 1) * columns);
            let cells = cells.map(|cell| (pitch * (cell * cell % 1009) as f32).sin()).collect();
            Tensor::<2>::from_data(TensorData::new(cells, [count, columns]), &device)
        };
        let error = (self.line.forward(table(FEATURES, 1.7)) - table(1, 0.3)).square().mean();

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
