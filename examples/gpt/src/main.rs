//! Trains a small byte-level GPT on any number of processes:
//!
//! ```text
//! burnring run -n 2 --no-prefix -- burnring-gpt --steps 100
//! ```
//!
//! Every rank runs this same program, and so does one that joins later. The distributed part is [`train`].

mod data;
mod flags;
mod model;
mod report;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use burn::lr_scheduler::composed::ComposedLrSchedulerConfig;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burnring::train::{DistributedSampler, PREEMPTED_EXIT_CODE, Trainer, TrainerOptions};
use burnring::{CommError, ErrorKind, ProcessGroup, device};

use crate::data::{Text, TextBatcher};
use crate::flags::{Flags, Request};
use crate::model::Gpt;
use crate::report::{Report, Summary};

/// How long a rank may take from SIGTERM or SIGUSR1 to its exit.
const GRACE: Duration = Duration::from_secs(30);

fn train(group: &ProcessGroup, flags: &Flags, text: Text) -> Result<ExitCode> {
    let (device, share) = on_every_rank(group, place(group, flags))?;
    let model = Gpt::seeded(flags.layers, flags.width, flags.seed, &device);
    let optimizer = AdamWConfig::new().with_beta_2(0.99).init();
    let warm_up_then_decay = ComposedLrSchedulerConfig::new()
        .linear(LinearLrSchedulerConfig::new(0.1, 1.0, 20))
        .cosine(CosineAnnealingLrSchedulerConfig::new(3e-3, flags.steps).with_min_lr(3e-4));
    let schedule = warm_up_then_decay.init().map_err(Error::msg)?;

    let prompt = text.opening();
    let sampler = DistributedSampler::new(text, TextBatcher, &device, flags.batch).share(share);
    let mut batches = sampler.training(flags.seed).steps(flags.steps as u64);
    let options = TrainerOptions::default().clip_norm(1.0).stop_on_signal(GRACE);
    let options = options.bf16_gradients(flags.bf16_gradients);
    let mut trainer = Trainer::with_options(group, model, optimizer, schedule, options)?;

    let mut report = Report::new(flags, trainer.model().num_params(), &device);
    while let Some(step) = trainer.step(&mut batches, Gpt::loss)? {
        report.record(trainer.group(), &step);
    }

    // If rank 0 is lost before it is done here, the next rank takes its place.
    trainer.together(|trainer| {
        let summary = report.summarize(trainer)?;
        let is_main = trainer.group().rank() == 0;
        if is_main { conclude(trainer, &summary, &prompt, flags) } else { Ok(()) }
    })?;
    Ok(if trainer.is_preempted() { PREEMPTED_EXIT_CODE.into() } else { ExitCode::SUCCESS })
}

/// This rank's device, and its part of each batch.
fn place(group: &ProcessGroup, flags: &Flags) -> Result<(Device, u32)> {
    let device = device::Options::new().kinds(flags.devices(group)?).pick(group);
    // As plain text, since `main` takes a `CommError` for a sign that the group is broken.
    Ok((device.map_err(|error| anyhow!("{error}"))?.autodiff(), flags.share(group)?))
}

/// Saves the weights and prints the results.
fn conclude(trainer: &Trainer<Gpt>, summary: &Summary, prompt: &[u8], flags: &Flags) -> Result<()> {
    let model = trainer.model().valid();
    if let Some(path) = &flags.save {
        model.clone().save_file(path).with_context(|| format!("cannot save to {path:?}"))?;
    }
    if trainer.is_preempted() {
        eprintln!("stopped for a signal after step {} of {}", trainer.updates(), flags.steps);
        return summary.print(&[], flags.json);
    }
    summary.print(&model.generate(prompt, flags.sample, flags.seed), flags.json)
}

fn main() -> ExitCode {
    // A running job waits for a process from the moment that it joins, so slow work comes first.
    let request = Request::read();
    let group = match ProcessGroup::from_env() {
        Ok(group) => group,
        Err(error) => return fail(error.into()),
    };
    let error = match run(&group, request) {
        Ok(code) => return code,
        Err(error) => error,
    };
    let kind = error.downcast_ref().map(CommError::kind);
    if group.is_newcomer()
        || !matches!(kind, None | Some(ErrorKind::Mismatch | ErrorKind::ErroredInput))
    {
        return fail(error);
    }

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

fn run(group: &ProcessGroup, request: Result<Request>) -> Result<ExitCode> {
    match on_every_rank(group, request)? {
        Request::Train(flags, text) => train(group, &flags, text),
        Request::Help(help) if group.rank() == 0 => Ok(help.print().map(|()| ExitCode::SUCCESS)?),
        Request::Help(_) => Ok(ExitCode::SUCCESS),
    }
}

/// Makes one rank's failure, such as a file that only its host lacks, the failure of all.
fn on_every_rank<T>(group: &ProcessGroup, result: Result<T>) -> Result<T> {
    if group.is_newcomer() {
        // The others did this long ago.
        return result;
    }
    let own = result.as_ref().err().map(|error| format!("{error:#}"));
    // A lost rank is left to the trainer, which may be able to go on without it.
    let errors = group.all_gather_object(&own).unwrap_or_default();
    match errors.iter().enumerate().find_map(|(rank, error)| Some((rank, error.as_ref()?))) {
        Some((rank, error)) if errors.contains(&None) => bail!("on rank {rank}, {error}"),
        _ => result,
    }
}

fn fail(error: Error) -> ExitCode {
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
