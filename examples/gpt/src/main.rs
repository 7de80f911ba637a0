//! Trains a small byte-level GPT on any number of processes:
//!
//! ```text
//! burnring run -n 2 --no-prefix -- burnring-gpt --steps 100
//! ```
//!
//! Every rank runs this same program. The distributed part is [`train`].

mod data;
mod flags;
mod model;
mod report;

use std::process::ExitCode;

use anyhow::{Error, Result, bail};
use burn::data::dataloader::DataLoaderBuilder;
use burn::lr_scheduler::composed::ComposedLrSchedulerConfig;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burnring::ProcessGroup;
use burnring::train::{DistributedSampler, Trainer, TrainerOptions};

use crate::data::{Text, TextBatcher};
use crate::flags::Flags;
use crate::model::Gpt;
use crate::report::Report;

fn train(group: &ProcessGroup, flags: &Flags, text: Text) -> Result<()> {
    let device = Device::flex().autodiff();
    device.seed(flags.seed);
    let model = Gpt::new(flags.layers, flags.width, &device);
    let optimizer = AdamWConfig::new().with_beta_2(0.99).init();
    let warm_up_then_decay = ComposedLrSchedulerConfig::new()
        .linear(LinearLrSchedulerConfig::new(0.1, 1.0, 20))
        .cosine(CosineAnnealingLrSchedulerConfig::new(3e-3, flags.steps).with_min_lr(3e-4));
    let schedule = warm_up_then_decay.init().map_err(Error::msg)?;

    let prompt = text.opening();
    let sampler = DistributedSampler::training(group, text, flags.batch, flags.seed)?;
    let options = TrainerOptions::default().clip_norm(1.0);
    let mut trainer = Trainer::with_options(group, model, optimizer, schedule, options)?;

    let mut report = Report::start(group, flags, trainer.model().num_params());
    'training: for epoch in 0.. {
        let builder = DataLoaderBuilder::new(TextBatcher).set_device(device.clone());
        let loader = sampler.loader(builder, epoch);
        let mut batches = loader.iter();
        while let Some(step) = trainer.step(batches.next(), Gpt::loss)? {
            report.record(&step);
            if trainer.steps() == flags.steps as u64 {
                break 'training;
            }
        }
    }

    let summary = report.finish(group, trainer.weight_digest()?)?;
    if group.rank() == 0 {
        let sample = trainer.model().valid().generate(&prompt, flags.sample, flags.seed);
        summary.print(&sample, flags.json)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let group = match ProcessGroup::from_env() {
        Ok(group) => group,
        Err(error) => return fail(error.into()),
    };
    let Err(error) = run(&group) else { return ExitCode::SUCCESS };

    // All ranks have the same error, so one prints it. The others wait for that, because the
    // launcher ends the job at the first exit. In a broken group each rank speaks for itself.
    if group.rank() == 0 {
        let code = fail(error);
        group.barrier().ok();
        code
    } else if group.barrier().is_ok() {
        ExitCode::FAILURE
    } else {
        fail(error)
    }
}

fn run(group: &ProcessGroup) -> Result<()> {
    let Some(flags) = on_every_rank(group, Flags::read(group.rank() == 0))? else { return Ok(()) };
    let text = on_every_rank(group, Text::load(flags.data.as_deref()))?;
    train(group, &flags, text)
}

/// Makes one rank's failure, such as a file that only its host lacks, the failure of all.
fn on_every_rank<T>(group: &ProcessGroup, result: Result<T>) -> Result<T> {
    let errors =
        group.all_gather_object(&result.as_ref().err().map(|error| format!("{error:#}")))?;
    match errors.iter().enumerate().find_map(|(rank, error)| Some((rank, error.as_ref()?))) {
        Some((rank, error)) if errors.contains(&None) => bail!("on rank {rank}, {error}"),
        _ => result,
    }
}

fn fail(error: Error) -> ExitCode {
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
