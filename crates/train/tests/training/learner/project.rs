//! A project as it would be written for Burn's `Learner` alone.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::InMemDataset;
use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::prelude::*;
use burn::train::metric::{AccuracyMetric, ClassReduction, LossMetric, PrecisionMetric};
use burn::train::{
    ClassificationOutput, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep,
};

use crate::fixture::{AsIs, WIDTH, device, layer, rows};

pub(super) const BATCH: usize = 3;

pub(super) type Loader = Arc<dyn DataLoader<Vec<usize>>>;

#[derive(Module, Debug)]
pub(super) struct Classifier {
    pub layers: [Linear; 2],
    /// It only watches the inputs: in their way it would make the weights depend on the ranks.
    pub norm: BatchNorm,
}

impl Classifier {
    fn classify(&self, samples: &[usize]) -> ClassificationOutput {
        let device = self.layers[0].weight.device();
        let inputs = Tensor::cat(samples.iter().map(|&at| rows(at..at + 1)).collect(), 0);
        let inputs = Tensor::<2>::from_data(inputs.into_data(), &device);
        let targets =
            Vec::from_iter(samples.iter().map(|sample| (sample * sample / 2 % WIDTH) as i32));
        let targets = Tensor::<1, Int>::from_data(&targets[..], &device);

        self.norm.forward(inputs.clone().unsqueeze_dim::<3>(2));
        let logits = self.layers[1].forward(self.layers[0].forward(inputs).tanh());
        let loss = CrossEntropyLossConfig::new().init(&device);
        ClassificationOutput::new(loss.forward(logits.clone(), targets.clone()), logits, targets)
    }
}

impl TrainStep for Classifier {
    type Input = Vec<usize>;
    type Output = ClassificationOutput;

    fn step(&self, samples: Vec<usize>) -> TrainOutput<ClassificationOutput> {
        let output = self.classify(&samples);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Classifier {
    type Input = Vec<usize>;
    type Output = ClassificationOutput;

    fn step(&self, samples: Vec<usize>) -> ClassificationOutput {
        self.classify(&samples)
    }
}

/// Its optimizer and schedule both have state.
pub(super) fn learner(seed: usize) -> Learner<Classifier> {
    let layers = [layer(2 * seed), layer(2 * seed + 1)];
    let model = Classifier { layers, norm: BatchNormConfig::new(WIDTH).init(&device()) };
    let optimizer = SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init();
    Learner::new(model, optimizer, ExponentialLrSchedulerConfig::new(0.2, 0.9).init().unwrap())
}

/// Two epochs, validated on 11 samples. A mean of the batches' precisions is not that of the epoch.
pub(super) fn training(folder: &Path, loader: Loader) -> SupervisedTraining<Classifier> {
    let precision = PrecisionMetric::multiclass(1, ClassReduction::Macro);
    SupervisedTraining::new(folder, loader, batches(100..111))
        .metrics((LossMetric::new(), AccuracyMetric::new(), precision))
        .num_epochs(2)
        // It would take over the warnings of the other tests.
        .with_application_logger(None)
}

pub(super) fn builder() -> DataLoaderBuilder<usize, Vec<usize>> {
    DataLoaderBuilder::new(AsIs).batch_size(BATCH).set_device(device())
}

pub(super) fn batches(samples: Range<usize>) -> Loader {
    builder().build(InMemDataset::new(samples.collect()))
}

/// For one process: each round of `ranks` ranks over `len` samples, as one batch.
pub(super) fn rounds(len: usize, ranks: usize) -> Loader {
    struct Joined;

    impl Batcher<Vec<usize>, Vec<usize>> for Joined {
        fn batch(&self, items: Vec<Vec<usize>>, _: &Device) -> Vec<usize> {
            items.concat()
        }
    }

    let samples = Vec::from_iter(0..len);
    let mut batches = samples.chunks(BATCH);
    let count = batches.len();
    let mut rounds = vec![Vec::new(); count.div_ceil(ranks)];
    for rank in 0..ranks {
        for round in &mut rounds[..(rank..count).step_by(ranks).len()] {
            round.extend(batches.next().unwrap());
        }
    }
    DataLoaderBuilder::new(Joined).set_device(device()).build(InMemDataset::new(rounds))
}

/// Every file below `folder`, by its path from there.
pub(super) fn files(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = PathBuf::from(entry.file_name());
        match entry.path().is_dir() {
            true => found.extend(files(&entry.path()).iter().map(|file| name.join(file))),
            false => found.push(name),
        }
    }
    found.sort();
    found
}

/// A metric's log: a value for each batch, and then that of the epoch.
pub(super) fn logged(file: PathBuf) -> Vec<f64> {
    let value = |line: &str| line.split(',').next().unwrap().parse().unwrap();
    fs::read_to_string(file).unwrap().lines().map(value).collect()
}
