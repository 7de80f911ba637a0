//! Trains a small byte-level GPT on any number of processes:
//!
//! ```text
//! burnring run -n 2 --no-prefix -- burnring-gpt --steps 100
//! ```
//!
//! Every rank runs this same program, and so does one that joins later. The distributed part is [`train`],
//! and [`model`] is the same for every way to divide the work.
//!
//! `cargo xtask demo` builds it with the features that its flags need, and starts it. Beyond what
//! `--help` says:
//!
//! - A checkpoint resumes in any mode on any number of ranks, and with more `--steps`. The last two
//!   are kept. Without `--resume`, a folder that has one is refused.
//! - Ctrl-C, SIGTERM or SIGUSR1 stops it, with exit code 75.
//! - A sequence has 64 bytes, and `--data` takes a file of 65 bytes to 1 GiB, which every rank
//!   reads. The limits are 1,024 sequences in a step, 24 layers and a width of 1,024.
//! - `tensor` takes at most 4 ranks, and `ring` 32. `--shares` is for `ddp`, `zero` and `fsdp`,
//!   `--bf16-gradients` for those and `ring`, and `--save` for `ddp`, `zero` and `ring`.
//! - `--device wgpu` takes a software adapter if there is no other. A process that joins a running
//!   job takes the last entry of `--device` and of `--shares`.
//! - `--json` ends standard output with an object of `losses`, `held_out_loss`,
//!   `tokens_per_second`, `waiting`, `weight_digests` and `per_step`. The last has the medians of
//!   rank 0's counters: `host_bytes`, `blocking_reads`, `rounds` and `gathered_bytes`.
//!
//! With `--steps 20` on 2 ranks of one x86-64 host, no mode's loss differs from that of one process
//! by more than a relative 3.3e-7 at any step.

mod data;
mod flags;
mod model;
mod report;
mod writer;

use std::fmt::Display;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail};
use burn::lr_scheduler::LrSchedulerConfig;
use burn::lr_scheduler::composed::ComposedLrSchedulerConfig;
use burn::lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig;
use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::lr_scheduler::sequential::SequentialLrSchedulerConfig;
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burnring::checkpoint::Checkpoints;
use burnring::plan::Plan;
use burnring::train::{DistributedSampler, Logger, PREEMPTED_EXIT_CODE, Trainer, TrainerOptions};
use burnring::{CommError, CommResult, ErrorKind, ProcessGroup, ReduceOp, device};

use crate::data::{Batch, Text, TextBatcher};
use crate::flags::{DEFAULT_STEPS, Flags, Request};
use crate::model::Gpt;
use crate::report::{Report, Summary};
use crate::writer::Writer;

/// How long a rank may take from SIGTERM or SIGUSR1 to its exit.
const GRACE: Duration = Duration::from_secs(30);

fn train(
    group: &ProcessGroup,
    flags: &Flags,
    text: Text,
    held_out: Option<Text>,
) -> Result<ExitCode> {
    let (device, share) = on_every_rank(group, place(group, flags))?;
    let Flags { layers, width, seed, .. } = *flags;
    let model = move |plan: &Plan, device: &Device| Gpt::new(plan, layers, width, seed, device);
    let writer = Writer::new(text.opening(), flags, &device);

    let sampler = DistributedSampler::new(text, TextBatcher, &device, flags.batch).share(share);
    let held_out = held_out.map(|text| {
        DistributedSampler::new(text, TextBatcher, &device.clone().without_autodiff(), flags.batch)
    });
    let mut batches = sampler.training(flags.seed).steps(flags.steps as u64);
    let optimizer = AdamWConfig::new().with_beta_2(0.99).init();
    let trainer = Trainer::build(
        group,
        &flags.parallel,
        &device,
        model,
        optimizer,
        schedule()?,
        options(flags),
    );
    let is_refusal = |error: &CommError| error.kind() == ErrorKind::InvalidCall;
    let mut trainer = trainer.map_err(|it| if is_refusal(&it) { shared(it) } else { it.into() })?;
    flags.check_fits(plan_of(&trainer))?;

    let mut checkpoints = flags.checkpoint.as_ref().map(|folder| checkpoints(folder, flags));
    if let Some(checkpoints) = &mut checkpoints {
        let step = checkpoints.resume(&mut trainer, &mut batches).map_err(shared)?;
        announce_start(group, flags, step)?;
    }
    let logger = Logger::new(&mut trainer).unit("tokens").quiet(true);
    let logger = flags.tensorboard.as_ref().map(|folder| logger.tensorboard(folder));
    let mut logger = logger.transpose()?;
    let mut report = Report::new(flags, &device);
    let forward = |model: &Gpt, batch: &Batch| model.forward(batch.inputs.clone());
    while let Some(step) = trainer.step_planned(&mut batches, forward, Gpt::loss)? {
        report.record(&trainer, &step);
        logger.iter_mut().for_each(|logger| logger.log(&trainer, &step));
        if let Some(checkpoints) = &mut checkpoints {
            checkpoints.save_if_due(&mut trainer).map_err(shared)?;
        }
    }
    if let Some(checkpoints) = &mut checkpoints {
        checkpoints.save(&mut trainer).map_err(shared)?;
    }

    // If rank 0 is lost before it is done here, the next rank takes its place.
    trainer.together(|trainer| {
        let held_out_loss =
            held_out.as_ref().map(|sampler| mean_loss(trainer, sampler)).transpose()?;
        let summary = report.summarize(trainer, held_out_loss)?;
        let is_main = trainer.group().rank() == 0;
        let sample = match !trainer.is_preempted() && (is_main || plan_of(trainer).mesh().is_some())
        {
            true => trainer.evaluate(|model| Ok(writer.write(model)))?,
            false => Vec::new(),
        };
        if is_main { conclude(trainer, &summary, &sample, flags) } else { Ok(()) }
    })?;
    Ok(if trainer.is_preempted() { PREEMPTED_EXIT_CODE.into() } else { ExitCode::SUCCESS })
}

fn plan_of(trainer: &Trainer<Gpt>) -> &Plan {
    trainer.plan().expect("it was built with one")
}

/// The loss of all of a text. Every rank must call it.
fn mean_loss(trainer: &Trainer<Gpt>, sampler: &DistributedSampler<Batch>) -> CommResult<f64> {
    let (plan, mut sums) = (plan_of(trainer), vec![0.0; 2]);
    // A plan with no mesh is not made anew when ranks come or go.
    let [data, averaging] = match plan.mesh() {
        Some(_) => [plan.data_group(), plan.averaging_group()],
        None => [trainer.group(); 2],
    };
    let batches = sampler.evaluation(data)?;
    trainer.evaluate(|model| {
        for batch in batches {
            let batch = batch.map_err(|error| CommError::new(ErrorKind::Storage, error))?;
            sums.iter_mut().zip(model.score(batch)).for_each(|(sum, term)| *sum += term);
        }
        Ok(())
    })?;
    averaging.all_reduce(sums, ReduceOp::Sum).map(|sums| sums[0] / sums[1])
}

/// Warms up, decays and then stays low. It ignores `--steps`, so that a run which is resumed with
/// more of them goes on as if it had never stopped.
fn schedule() -> Result<ModuleLrScheduler> {
    let warm_up_then_decay = ComposedLrSchedulerConfig::new()
        .linear(LinearLrSchedulerConfig::new(0.1, 1.0, 20))
        .cosine(CosineAnnealingLrSchedulerConfig::new(3e-3, DEFAULT_STEPS).with_min_lr(3e-4));
    let phases = vec![warm_up_then_decay.into(), LrSchedulerConfig::Constant(3e-4)];
    SequentialLrSchedulerConfig::new(phases, vec![DEFAULT_STEPS]).init().map_err(Error::msg)
}

fn options(flags: &Flags) -> TrainerOptions {
    let options = TrainerOptions::default().clip_norm(1.0).stop_on_signal(GRACE);
    options.bf16_gradients(flags.bf16_gradients).precision(flags.precision).diloco(flags.diloco())
}

fn checkpoints(folder: &Path, flags: &Flags) -> Checkpoints {
    Checkpoints::new(folder).every(flags.checkpoint_every as u64).keep(2)
}

/// Says after which step training goes on. An earlier run's checkpoints are never written over.
fn announce_start(group: &ProcessGroup, flags: &Flags, resumed: Option<u64>) -> Result<()> {
    match (resumed, flags.resume) {
        (Some(step), false) => {
            bail!("--checkpoint already holds step {step}: add --resume, or name another folder")
        }
        (Some(step), true) if group.rank() == 0 => eprintln!("resuming after step {step}"),
        (None, true) if group.rank() == 0 => eprintln!("there is no checkpoint to resume yet"),
        _ => {}
    }
    Ok(())
}

/// This rank's device, and its part of each batch.
fn place(group: &ProcessGroup, flags: &Flags) -> Result<(Device, u32)> {
    let device = device::Options::new().kinds(flags.devices(group)?).pick(group);
    Ok((device.map_err(shared)?.autodiff(), flags.share(group)?))
}

/// Saves the weights and prints the results.
fn conclude(trainer: &Trainer<Gpt>, summary: &Summary, sample: &[u8], flags: &Flags) -> Result<()> {
    if let Some(path) = &flags.save {
        // The plan may have changed with the ranks.
        flags.check_fits(plan_of(trainer))?;
        let model = trainer.model().valid();
        model.save_file(path).with_context(|| format!("cannot save to {path:?}"))?;
    }
    if trainer.is_preempted() {
        eprintln!("stopped for a signal after step {} of {}", trainer.updates(), flags.steps);
    }
    summary.print(sample, flags.json)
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
    // In an elastic job other ranks may be elsewhere, as spares are, and no exit ends the job.
    if group.min_ranks().is_some()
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
        Request::Train(flags, text, held_out) => train(group, &flags, text, held_out),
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

/// Turns an error that all ranks get into plain text, since `main` takes most kinds of `CommError`
/// for a sign that the group is broken.
fn shared(error: impl Display) -> Error {
    anyhow!("{error}")
}

fn fail(error: Error) -> ExitCode {
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
