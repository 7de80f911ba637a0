//! A run with every kind of state, and ways to look at its files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::{Param, ParamId};
use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;
use burnring_train::checkpoint::Checkpoints;
use burnring_train::{Batches, Loss, Trainer, TrainerOptions};
use safetensors::SafeTensors;
use tempfile::TempDir;

use crate::fixture::*;

#[derive(Module, Debug)]
pub(super) struct Model {
    pub first: Linear,
    pub second: Linear,
    /// It has no say in the loss, which thus suits any number of ranks.
    pub norm: BatchNorm,
    pub counts: Param<Tensor<1, Int>>,
    pub mask: Param<Tensor<2, Bool>>,
}

impl Model {
    /// No two seeds give the same value to any field but `norm`.
    pub(super) fn new(seed: usize) -> Self {
        let counts = Tensor::from_data([seed as i32, -7, 1 << 30], &device());
        let mask = Tensor::from_data([[seed == 0, true], [false, seed == 1]], &device());
        Self {
            first: layer(2 * seed),
            second: layer(2 * seed + 1),
            norm: BatchNormConfig::new(WIDTH).init(&device()),
            counts: Param::initialized(ParamId::new(), counts),
            mask: Param::initialized(ParamId::new(), mask),
        }
    }

    pub(super) fn loss(&self, samples: Vec<usize>) -> Loss {
        self.norm.forward(rows(samples[0]..samples[0] + 2));
        let inputs = inputs(&samples);
        loss(errors(self.second.forward(self.first.forward(inputs.clone()).tanh()), inputs))
    }
}

pub(super) fn inputs(samples: &[usize]) -> Tensor<2> {
    Tensor::cat(samples.iter().map(|&sample| rows(sample..sample + 1)).collect(), 0)
}

pub(super) fn errors(outputs: Tensor<2>, inputs: Tensor<2>) -> Tensor<1> {
    (outputs - inputs.square()).square().mean_dim(1).flatten(0, 1)
}

pub(super) fn schedule() -> ModuleLrScheduler {
    ExponentialLrSchedulerConfig::new(0.05, 0.8).init().unwrap()
}

/// An epoch has 4 steps.
pub(super) fn batches(steps: u64) -> Batches<Vec<usize>> {
    numbers(22, 6).training(3).steps(steps)
}

pub(super) fn start(group: &ProcessGroup, seed: usize) -> Trainer<Model> {
    start_with(group, seed, TrainerOptions::default())
}

pub(super) fn start_with(
    group: &ProcessGroup,
    seed: usize,
    options: TrainerOptions,
) -> Trainer<Model> {
    let optimizer = AdamConfig::new().init();
    Trainer::with_options(group, Model::new(seed), optimizer, schedule(), options).unwrap()
}

/// The loop that the docs show. It starts from the weights of `seed` and ends after step `steps`.
pub(super) fn train(
    group: &ProcessGroup,
    mut checkpoints: Checkpoints,
    seed: usize,
    steps: u64,
) -> CommResult<Trainer<Model>> {
    let (mut trainer, mut batches) = (start(group, seed), batches(steps));
    checkpoints.resume(&mut trainer, &mut batches)?;
    while trainer.step(&mut batches, Model::loss)?.is_some() {
        checkpoints.save_if_due(&mut trainer)?;
    }
    checkpoints.save(&mut trainer)?;
    Ok(trainer)
}

/// Trains from seed 0 with no checkpoints.
pub(super) fn uninterrupted(group: &ProcessGroup, steps: u64) -> Trainer<Model> {
    let (mut trainer, mut batches) = (start(group, 0), batches(steps));
    while trainer.step(&mut batches, Model::loss).unwrap().is_some() {}
    trainer
}

/// Resumes `directory` on one rank from other weights, and checks it against the uninterrupted run.
#[track_caller]
pub(super) fn assert_resumes_at(directory: &Path, position: u64) {
    on_threads(1, |group| {
        let (mut trainer, mut batches) = (start(&group, 1), batches(position + 2));
        let resumed = Checkpoints::new(directory).resume(&mut trainer, &mut batches);
        assert_eq!(resumed.unwrap(), Some(position));
        while trainer.step(&mut batches, Model::loss).unwrap().is_some() {}
        assert_follows(&trainer, &uninterrupted(&group, position + 2));
    });
}

#[track_caller]
pub(super) fn assert_follows(trainer: &Trainer<Model>, expected: &Trainer<Model>) {
    assert_close(trainer.losses(), expected.losses(), 1e-6);
    let weights = |model: &Model| [values(&model.first), values(&model.second)].concat();
    assert_close(&weights(trainer.model()), &weights(expected.model()), 1e-5);
    assert_eq!(trainer.model().counts.to_data(), expected.model().counts.to_data());
    assert_eq!(trainer.model().mask.to_data(), expected.model().mask.to_data());
}

/// A directory with the checkpoint of step 2 on two ranks.
pub(super) fn saved() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    on_threads(2, |group| drop(train(&group, Checkpoints::new(directory.path()), 0, 2).unwrap()));
    directory
}

pub(super) fn step_folder(directory: &Path, updates: u64) -> PathBuf {
    directory.join(format!("step-{updates:08}"))
}

pub(super) fn manifest_in(folder: &Path) -> serde_json::Value {
    serde_json::from_slice(&fs::read(folder.join("manifest.json")).unwrap()).unwrap()
}

pub(super) fn names_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

/// Each tensor's shape and bytes.
pub(super) type Contents = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

/// Reads a file with the `safetensors` crate.
pub(super) fn contents_of(file: &Path) -> Contents {
    let bytes = fs::read(file).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    tensors.map(|(name, view)| (name, (view.shape().to_vec(), view.data().to_vec()))).collect()
}

/// What Burn itself stores of `model`.
pub(super) fn record_of(model: impl Module) -> Contents {
    let record = burn_pack::Reader::from_bytes(model.into_record().into_bytes().unwrap()).unwrap();
    let parts = record.into_tensors().unwrap().into_iter().map(|it| it.into_parts().unwrap());
    parts.map(|(name, _, shape, _, bytes)| (name, (shape.to_vec(), bytes.to_vec()))).collect()
}
