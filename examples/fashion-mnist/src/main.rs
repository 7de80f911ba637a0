//! Trains a small convolutional network on Fashion-MNIST, with Burn's `Learner`:
//!
//! ```text
//! burnring run -n 2 --no-prefix -- burnring-fashion-mnist
//! ```
//!
//! It is an ordinary `Learner` project but for the lines that mention `group`.
//!
//! `--data` is a folder with `train-images-idx3-ubyte`, `train-labels-idx1-ubyte` and the two
//! `t10k-` files, each of up to 1 GiB. The test set serves as the validation set, and decides
//! nothing. `--batch` is rounded up to a multiple of the number of ranks.
//!
//! Fashion-MNIST is the work of Zalando SE, under the MIT licence:
//! <https://github.com/zalandoresearch/fashion-mnist>.

mod data;
mod idx;
mod model;
mod renderer;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Error, Result, ensure};
use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataset::Dataset;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::train::metric::{AccuracyMetric, LossMetric};
use burn::train::{Learner, LearnerSummary, SupervisedTraining};
use burnring::ProcessGroup;
use burnring::learner::DistributedTraining;
use clap::Parser;
use clap::builder::RangedU64ValueParser;

use crate::data::PictureBatcher;
use crate::model::Network;
use crate::renderer::Lines;

/// Trains a small convolutional network on Fashion-MNIST, with Burn's Learner.
#[derive(Parser)]
struct Flags {
    /// A folder with the four IDX files, gzipped or not
    #[arg(long, value_name = "DIR", default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
    /// Where rank 0 keeps the logs and checkpoints
    #[arg(long, value_name = "DIR", default_value = "target/fashion-mnist")]
    artifacts: PathBuf,
    /// Passes over the training set
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count())]
    epochs: usize,
    /// Pictures in a step, over all ranks
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = count())]
    batch: usize,
    /// Seed of the weights and the order of the pictures
    #[arg(long, value_name = "N", default_value_t = 42)]
    seed: u64,
    /// Go on from the checkpoint of this epoch
    #[arg(long, value_name = "EPOCH", value_parser = count())]
    resume: Option<usize>,
    /// End standard output with {"test_accuracy": PERCENT}
    #[arg(long)]
    json: bool,
}

fn count() -> RangedU64ValueParser<usize> {
    (1..=1_000_000).into()
}

fn train(flags: &Flags) -> Result<()> {
    ensure!(flags.resume <= Some(flags.epochs), "--resume is beyond --epochs {}", flags.epochs);
    let [training_set, test_set] = data::read(&flags.data)?;
    let group = ProcessGroup::from_env()?;
    if group.rank() == 0 {
        let folder = &flags.artifacts;
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {folder:?}"))?;
    }

    // A step takes one batch from each rank.
    let batch = flags.batch.div_ceil(group.world_size());
    let steps = flags.epochs * training_set.len().div_ceil(batch * group.world_size());
    let loader = || DataLoaderBuilder::new(PictureBatcher).batch_size(batch);
    let training_loader = loader().shuffle(flags.seed).build(training_set);

    let device = Device::flex().autodiff();
    device.seed(flags.seed);
    let schedule = CosineAnnealingLrSchedulerConfig::new(5e-3, steps).init().map_err(Error::msg)?;
    let learner = Learner::new(Network::new(&device), AdamWConfig::new().init(), schedule);

    let mut training =
        SupervisedTraining::new(&flags.artifacts, training_loader, loader().build(test_set))
            .metrics((LossMetric::new(), AccuracyMetric::new()))
            .renderer(Box::new(Lines::default()))
            .with_default_checkpointers()
            .num_epochs(flags.epochs);
    if let Some(epoch) = flags.resume {
        training = training.checkpoint(epoch);
    }
    training.launch_on(&group, learner)?;

    if group.rank() == 0 { report(flags) } else { Ok(()) }
}

/// Prints the last epoch's accuracy on the test set, from the Learner's logs.
fn report(flags: &Flags) -> Result<()> {
    let summary = LearnerSummary::new(&flags.artifacts, &["Accuracy"]).map_err(Error::msg)?;
    let mut epochs = summary.metrics.valid.iter().flat_map(|metric| &metric.entries);
    let last = epochs.find(|entry| entry.step == flags.epochs);
    let accuracy = last.context("the logs have no accuracy for the last epoch")?.value;
    match flags.json {
        true => println!("{}", serde_json::json!({ "test_accuracy": accuracy })),
        false => println!("test accuracy {accuracy:.2}%"),
    }
    Ok(())
}

fn main() -> ExitCode {
    match train(&Flags::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
