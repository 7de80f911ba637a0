//! Burn's `Learner` on all ranks of a group.
//!
//! Change `launch` to [`launch_on`](DistributedTraining::launch_on), and start the program with
//! `burnring run -n 4 -- PROGRAM`:
//!
//! ```
//! # use burn::train::{ClassificationOutput, InferenceStep, Learner, LearnerModel};
//! # use burn::train::{SupervisedTraining, TrainStep};
//! # use burnring_core::CommResult;
//! # use burnring_group::ProcessGroup;
//! # use burnring_train::learner::DistributedTraining;
//! # fn train<M>(training: SupervisedTraining<M>, learner: Learner<M>) -> CommResult<M>
//! # where
//! #     M: LearnerModel + TrainStep<Output = ClassificationOutput>,
//! #     M: InferenceStep<Output = ClassificationOutput>,
//! # {
//! let group = ProcessGroup::from_env()?;
//! let result = training.launch_on(&group, learner)?;
//! # Ok(result.model)
//! # }
//! ```
//!
//! Rank 0 *leads*. It alone runs the metrics, on the outputs of all ranks, so it alone draws, logs,
//! saves and decides on early stopping.
//!
//! # What the ranks do
//!
//! | Topic | Behaviour |
//! |---|---|
//! | Start | The ranks compare their parameters, the datasets' lengths, the epochs, the accumulation and the first learning rate. Training runs on the model's first device |
//! | Data | Each rank takes one contiguous run of a loader's batches, and the first ranks one more if they do not divide. No sample is repeated or left out. A rank may have no batch, and shares cannot be unequal on purpose |
//! | Gradients | Weighting by batch size is right for a loss that is a mean over samples. `grads_accumulation(n)` sums `n` such means, as Burn does, and communicates once. They are never sent as `bf16` |
//! | Dropout | Masks differ between ranks. The first epoch's come from the program's seed, and each later epoch's from a hash of the weights that it starts with |
//! | BatchNorm | It normalises with each rank's own batch. Running statistics are averaged after each step |
//! | Skipped steps | The schedule stays where it is, and rank 0 warns with the parameter and the rank. The metrics still see those batches |
//! | Metrics | They see every batch once, and the same validation batches as on one process. So precision or AUROC is that of the whole epoch, and not a mean over ranks |
//! | Files | Only rank 0 writes any, though Burn's `with_default_checkpointers` makes an empty folder on every rank |
//! | Interrupts | All ranks find a stop in `result.interrupted` |
//! | Unlike devices | They round differently within an epoch. After it, all ranks take rank 0's weights |
//!
//! For gradient checkpointing, build the model on `device.autodiff().gradient_checkpointing()`. The
//! batches get the same device, and a resumed run keeps it. The builder's
//! `gradient_checkpointing()` is not needed. It is not enough under Burn's own `launch` either,
//! where it never changes the weights' strategy.
//!
//! Burn's `Evaluator` is not distributed.
//!
//! # Resuming
//!
//! `checkpoint(epoch)` loads on rank 0, which sends the model, the optimizer and the schedule to
//! the others. With the same number of ranks, the order of samples and the dropout masks are those
//! of a run that never stopped. A loader with several workers gives its batches as they are ready,
//! so its runs are never repeatable.
//!
//! Burn loads its records unchecked, so keep the kind of optimizer and the schedule's settings. A
//! resume is refused if there are no checkpointers, or if the optimizer has state and a weight's
//! type is not the one in which Burn loads that state. That type is `f32`, unless the model is on
//! Burn's default device and you have configured another type there. So to resume `f16`, `bf16` or
//! `f64` weights, configure that device for them, or use a [`Trainer`](crate::Trainer).

mod averaging;
mod division;
mod epochs;
mod handover;
mod output;
mod strategy;
mod workers;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use burn::train::renderer::CliMetricsRenderer;
use burn::train::{
    InferenceStep, Learner, LearnerModel, LearningResult, SupervisedTraining, TrainStep,
    TrainingStrategy,
};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use burnring_ir::TensorError;

use crate::record_device::RecordDevice;
pub use output::PortableOutput;
use strategy::{Following, Together};

/// Lets Burn's `SupervisedTraining` run on several processes. See the [module](self).
pub trait DistributedTraining<M: LearnerModel>: private::Sealed {
    /// Like `launch`, on all ranks of `group`. Every rank must call it, with loaders of the whole
    /// datasets. It replaces any `TrainingStrategy`.
    ///
    /// Each rank takes a run of its loaders' batches, so a step learns from as many batches as there
    /// are ranks. Gradients and running statistics are averaged, weighted by the batches' sizes.
    /// The ranks start from rank 0's weights or checkpoint, and all return the same model.
    ///
    /// All ranks skip a step in which any has a gradient or a running statistic that is not finite.
    /// A stop through any rank's `Interrupter` stops all after the same step.
    ///
    /// # Errors
    ///
    /// If the ranks differ in their parameters, the datasets' lengths, the number of epochs or their
    /// updates, if more than 100 steps in a row are skipped, if the job is elastic, if Burn cannot
    /// resume the optimizer's state in its own type, or if a rank is lost, fails or panics. What Burn
    /// would put in `LearningResult::error` is an error here, on every rank.
    ///
    /// That covers a batch that cannot be loaded, a failed metric and a checkpoint that cannot be
    /// saved. A missing checkpoint is a panic in Burn, and so an error too. So are weights that end
    /// an epoch further from rank 0's than 1/1,000 of their size, or 1/8 for half floats, as they
    /// do if the ranks' optimizers differ.
    ///
    /// An error names the rank where it arose. It holds no model, so resume from a checkpoint. Only
    /// rank 0 hears of a failure after the ranks' last exchange, such as a renderer's panic.
    #[track_caller]
    fn launch_on(self, group: &ProcessGroup, learner: Learner<M>) -> CommResult<LearningResult<M>>;
}

impl<M> DistributedTraining<M> for SupervisedTraining<M>
where
    M: LearnerModel + TrainStep<Output: PortableOutput> + InferenceStep<Output: PortableOutput>,
{
    #[track_caller]
    fn launch_on(self, group: &ProcessGroup, learner: Learner<M>) -> CommResult<LearningResult<M>> {
        let _line = crate::user_line::here().enter();
        if group.min_ranks().is_some() {
            let message = "Burn's Learner cannot go on when ranks come or go. Use a Trainer, or \
                           run without --min-ranks";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        // The caller's collectives, such as a metric's, must not fall between ours.
        let private = group.duplicate()?;
        // Burn panics on a missing checkpoint, where the other ranks are waiting for this one.
        let launched = TensorError::catching(|| Ok(launch(self, &private, learner)));
        let outcome = launched.unwrap_or_else(|panic| {
            private.abort(&panic);
            let error = CommError::from(panic.on_rank(group.job_ranks()[group.rank()]));
            Err(error.about([group.rank()]).context("the Learner panicked"))
        });
        // The other ranks learn of a lost one by themselves, but not of this rank's error.
        outcome.inspect_err(|error| {
            if error.kind() != ErrorKind::RankLost {
                private.abort(error);
            }
        })
    }
}

fn launch<M>(
    mut training: SupervisedTraining<M>,
    group: &ProcessGroup,
    learner: Learner<M>,
) -> CommResult<LearningResult<M>>
where
    M: LearnerModel + TrainStep<Output: PortableOutput> + InferenceStep<Output: PortableOutput>,
{
    let outcome = Rc::new(Cell::new(Ok(None)));
    let record_device = Rc::new(Cell::new(None));
    let together = Together {
        group: group.clone(),
        outcome: outcome.clone(),
        record_device: record_device.clone(),
    };
    #[expect(clippy::arc_with_non_send_sync, reason = "Burn asks for an `Arc`, on one thread")]
    let strategy = if group.rank() == 0 {
        TrainingStrategy::Custom(Arc::new(together))
    } else {
        // This renderer is silent without events, where the default may take the terminal at once.
        training = handover::receive(group, training)?
            .renderer(Box::new(CliMetricsRenderer::new()))
            .with_application_logger(None);
        TrainingStrategy::Custom(Arc::new(Following(together)))
    };
    record_device.set(Some(RecordDevice::for_model_on(&learner.model().devices())));
    let result = training.with_training_strategy(strategy).launch(learner);
    let interrupted = outcome.replace(Ok(None))?;
    match result.error {
        Some(error) => Err(TensorError::from_error(&*error).into()),
        None => Ok(LearningResult { interrupted, ..result }),
    }
}

mod private {
    use burn::train::{LearnerModel, SupervisedTraining};

    pub trait Sealed {}

    impl<M: LearnerModel> Sealed for SupervisedTraining<M> {}
}
