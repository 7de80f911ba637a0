//! The loop.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use burn::data::dataset::InMemDataset;
use burn::module::{Initializer, Param, ParamGroup};
use burn::optim::{AdamWConfig, ModuleOptimizer};
use burn::prelude::*;
use burnring::ProcessGroup;
use burnring::checkpoint::{Checkpoints, Pretrained, Source};
use burnring::plan::Plan;
use burnring::train::{
    Diloco, DistributedSampler, Logger, Loss, PREEMPTED_EXIT_CODE, Precision, Trainer,
    TrainerOptions,
};
use serde_json::json;

use crate::data::{Batch, SequenceBatcher};
use crate::evaluation::Evaluation;
use crate::export;
use crate::job::Job;
use crate::llama::{Llama, is_unused, model_source};
use crate::ranks::{on_every_rank, patiently};
use crate::schedule::WarmUpThenCosine;

/// How long a rank may take from a signal to its exit, which must allow for two steps and a save.
const GRACE: Duration = Duration::from_secs(600);

/// Far fewer than a trainer's default, which a whole run may not reach.
const MAX_SKIPPED_STEPS: u64 = 3;

pub(crate) fn train(group: &ProcessGroup, job: &Job) -> Result<ExitCode> {
    let (settings, device) = (&job.settings, job.device.clone().autodiff());
    let plan = job.plan.init(group, &device)?;
    device.seed(settings.seed);
    let options = TrainerOptions::default()
        .precision(job.precision)
        .clip_norm(1.0)
        .diloco(settings.sync_every.map(Diloco::every))
        .max_skipped_steps(MAX_SKIPPED_STEPS);
    let options = if cfg!(unix) { options.stop_on_signal(GRACE) } else { options };
    let (model, schedule) =
        (load(group, job, &plan, &device)?, WarmUpThenCosine::new(settings.lr, job.steps));
    let mut trainer =
        Trainer::with_plan(&plan, model, optimizer(settings.weight_decay), schedule, options)?;

    let (sequences, batcher) = (
        InMemDataset::new(job.data.training.clone()),
        SequenceBatcher::new(&plan, job.config.window),
    );
    let mut batches = DistributedSampler::new(sequences, batcher, &device, settings.batch)
        .training(settings.seed)
        .steps(job.steps);
    let checkpoints = Checkpoints::new(job.checkpoints()).every(settings.save_every).keep(1);
    let mut checkpoints = checkpoints.gathered(settings.no_shared_disk);
    let resumed = checkpoints.resume(&mut trainer, &mut batches);
    let resumed =
        resumed.map_err(|error| error.context("--out holds another run, or a damaged one"))?;
    let recorded = (group.rank() == 0).then(|| job.identity.record(&settings.out));
    on_every_rank(group, recorded.unwrap_or(Ok(())))?;
    ensure!(
        batches.position() <= job.steps,
        "--out holds a run that has taken {} steps already",
        batches.position()
    );
    if let (Some(step), 0) = (resumed, group.rank()) {
        eprintln!("resuming after step {step}");
    }

    let logger =
        Logger::new(&mut trainer).every((job.steps / 100).clamp(1, 10)).unit("counted_tokens");
    let mut logger =
        on_every_rank(group, logger.tensorboard(settings.out.join("logs")).map_err(Into::into))?;
    let (evaluation, mut held_out_loss) = (Evaluation::new(job, &plan), None);
    let mut evaluate = |trainer: &Trainer<Llama>, logger: &mut Logger| {
        if held_out_loss.is_none_or(|(updates, _)| updates != trainer.updates()) {
            held_out_loss =
                evaluation.held_out_loss(trainer)?.map(|loss| (trainer.updates(), loss));
            held_out_loss.inspect(|(_, loss)| logger.scalar("held_out_loss", *loss));
        }
        anyhow::Ok(held_out_loss.map(|(_, loss)| loss))
    };
    evaluate(&trainer, &mut logger)?;

    let forward = |model: &Llama, batch: &Batch| model.loss(&batch.tokens, &batch.targets);
    let loss = |_: &Llama, batch: Batch, mean| Loss::mean(mean, batch.targets.count);
    let (mut seconds, mut start, mut device_bytes) = (Vec::new(), Instant::now(), None);
    while let Some(step) = trainer.step_planned(&mut batches, forward, loss)? {
        seconds.push(start.elapsed().as_secs_f64());
        // Burn tells only what its pools hold now. They seldom shrink, so that is near their peak.
        device_bytes = device_bytes.max(device.memory_pool_usage().map(|it| it.bytes_reserved));
        logger.log(&trainer, &step);
        if checkpoints.save_if_due(&mut trainer)? {
            evaluate(&trainer, &mut logger)?;
        }
        start = Instant::now();
    }
    checkpoints.save(&mut trainer)?;
    if trainer.is_preempted() {
        if group.rank() == 0 {
            eprintln!(
                "stopped for a signal after step {} of {}. The same command goes on",
                batches.position(),
                job.steps
            );
        }
        return Ok(PREEMPTED_EXIT_CODE.into());
    }

    check_skipped(group, job, trainer.losses())?;
    let record = json!({
        "plan": job.plan.to_string(),
        "precision": job.precision.to_string(),
        "data": job.data.summary,
        "losses": trainer.losses(),
        "held_out_loss": evaluate(&trainer, &mut logger)?,
        "step_seconds": seconds,
        "gpu_bytes": group.all_gather_object(&device_bytes)?.into_iter().max(),
    });
    drop(logger);
    patiently(group, group.rank() == 0, || export::write(job, &record))?;
    evaluation.show_sample(group, &trainer)?;
    if group.rank() == 0 {
        eprintln!("saved to {}", settings.out.display());
    }
    Ok(ExitCode::SUCCESS)
}

/// A run that has diverged skips its steps, and may end before the trainer gives up.
fn check_skipped(group: &ProcessGroup, job: &Job, losses: &[f64]) -> Result<()> {
    let updates = losses.iter().filter(|loss| loss.is_finite()).count() as u64;
    let (steps, skipped) = (job.steps, job.steps - updates);
    // `f16` skips steps to find the scale of the loss.
    let allowed =
        if job.precision == Precision::F16 { steps.saturating_sub(1) } else { steps / 10 };
    ensure!(
        skipped <= allowed,
        "{skipped} of {steps} steps were skipped. If values were NaN or infinite, lower --lr"
    );
    if skipped > 0 && group.rank() == 0 {
        eprintln!("warning: {skipped} of {steps} steps were skipped");
    }
    Ok(())
}

/// Each rank reads only its share of the weights.
fn load(group: &ProcessGroup, job: &Job, plan: &Plan, device: &Device) -> Result<Llama> {
    let model = on_every_rank(
        group,
        Llama::new(&job.config, job.settings.lora, plan, device).map_err(Into::into),
    )?;
    if job.settings.from_scratch {
        return Ok(model);
    }
    let weights = Pretrained::open(&job.folder)
        .map_err(|error| anyhow::anyhow!("{error}. For random weights, add --from-scratch"));
    let weights =
        on_every_rank(group, weights)?.ignoring(|name| is_unused(name, job.config.is_tied));
    let has_both = group.rank() == 0 && job.config.is_tied && weights.contains("lm_head.weight");
    on_every_rank(group, if has_both { check_tied(job) } else { Ok(()) })?;
    Ok(weights.load_stage(group, model, model_source)?)
}

/// `transformers` unties a head that the files have other values for.
fn check_tied(Job { folder, config, .. }: &Job) -> Result<()> {
    let table: Param<Tensor<2>> =
        Initializer::Zeros.init([config.words, config.width], &Device::flex());
    let source = |field: &str| {
        Source::named(if field == "0" { "model.embed_tokens.weight" } else { "lm_head.weight" })
    };
    let loaded =
        Pretrained::open(folder)?.ignoring(|_| true).load_with([table.clone(), table], source);
    loaded
        .map(drop)
        .context("config.json has `tie_word_embeddings`, but `lm_head.weight` is not the embedding")
}

/// Norms and biases do not decay.
fn optimizer(weight_decay: f32) -> ModuleOptimizer {
    let adamw = |decay| AdamWConfig::new().with_epsilon(1e-8).with_weight_decay(decay);
    adamw(weight_decay).init().with_group(
        ParamGroup::from_any_predicates(vec!["norm.", ".bias"]),
        adamw(0.0).build(),
        None,
    )
}
