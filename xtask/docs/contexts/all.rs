use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::*;
use burn::optim::ModuleOptimizer;
use burn::prelude::*;
use burn::train::{ClassificationOutput, InferenceStep, Learner, SupervisedTraining};
use burn::train::{TrainLoader, TrainOutput, TrainStep, ValidLoader};
use burnring::checkpoint::{Checkpoints, Pretrained, Source};
use burnring::sharding::{Sharded, Zero};
use burnring::train::*;
use burnring::*;

type Error = Box<dyn std::error::Error>;

#[derive(Clone)]
struct Stack;

impl Batcher<f32, Tensor<2>> for Stack {
    fn batch(&self, _: Vec<f32>, _: &Device) -> Tensor<2> {
        given()
    }
}

#[derive(Module, Debug)]
struct Classifier {
    layer: Linear,
}

impl TrainStep for Classifier {
    type Input = Tensor<2>;
    type Output = ClassificationOutput;

    fn step(&self, _: Tensor<2>) -> TrainOutput<ClassificationOutput> {
        given()
    }
}

impl InferenceStep for Classifier {
    type Input = Tensor<2>;
    type Output = ClassificationOutput;

    fn step(&self, _: Tensor<2>) -> ClassificationOutput {
        given()
    }
}

let group: ProcessGroup = given();
let mesh: Mesh = given();
let rank: Rank = given();
let device: Device = given();
let tensor: Tensor<2> = given();

let dataset: std::sync::Arc<InMemDataset<f32>> = given();
let batcher = Stack;
let sampler: DistributedSampler<Tensor<2>> = given();
let mut batches: Batches<Tensor<2>> = given();

let model: Linear = given();
let optimizer: ModuleOptimizer = given();
let schedule = 1e-3;
let options: TrainerOptions = given();
let loss: fn(&Linear, Tensor<2>) -> Loss = given();
let mut trainer: Trainer<Linear> = given();
let mut checkpoints: Checkpoints = given();

let directory: &str = given();
let training_loader: TrainLoader<Classifier> = given();
let validation_loader: ValidLoader<Classifier> = given();
let learner: Learner<Classifier> = given();
