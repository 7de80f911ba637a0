mod elastic;
mod learn;

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_ir::{Handle, TensorError};
use parking_lot::Mutex;

use crate::agreement::Fact;
use crate::reducer::{Reducer, Wishes};
use crate::replica::Replica;
use crate::{Batches, Loss, Step, TrainerOptions, preemption, weights};
use elastic::Membership;

/// Trains one Burn module on all ranks of a group, each with its own batches.
///
/// It owns the model, the optimizer, the learning-rate schedule and the step count, and keeps them
/// the same on every rank. Each [`step`](Self::step) follows the gradient of the mean loss over the
/// samples of all ranks, as one process would with all those samples in one batch.
///
/// In an [elastic](ProcessGroup::min_ranks) job it also goes on without ranks that are lost, and
/// lets new ones in.
pub struct Trainer<M> {
    /// The caller's, or what shrinking and growing have made of it.
    group: ProcessGroup,
    /// A duplicate, so that the caller's collectives never fall between the buckets.
    private: ProcessGroup,
    /// Shared with the hook inside backward.
    reducer: Arc<Mutex<Reducer>>,
    replica: Replica<M>,
    membership: Membership,
    options: TrainerOptions,
    /// What every rank must have in common, newcomers too.
    facts: Vec<Fact>,
}

impl<M: Module> Trainer<M> {
    /// Starts training with the default [`TrainerOptions`]. Every rank of `group` must call it.
    ///
    /// `model` is on an autodiff device, and takes rank 0's weights. `schedule` is a constant
    /// learning rate or any of Burn's schedulers. The model's devices are seeded anew from their
    /// own generator and the rank, so ranks that had the same seed draw different dropout masks,
    /// and the same ones in every run.
    ///
    /// In an elastic job, the next rank's weights count if rank 0 is lost during this call. So to
    /// resume, load the checkpoint on every rank.
    ///
    /// A process that joins a running job takes over that job's state instead. It must make no
    /// collective call before this one, and the job waits for it from the moment that it has `group`.
    ///
    /// # Errors
    ///
    /// If the ranks differ in the name, shape, type or role of a parameter, in the first learning
    /// rate or in their options, all get an error that names the difference.
    pub fn new(
        group: &ProcessGroup,
        model: M,
        optimizer: impl Into<ModuleOptimizer>,
        schedule: impl Into<ModuleLrScheduler>,
    ) -> CommResult<Self> {
        Self::with_options(group, model, optimizer, schedule, TrainerOptions::default())
    }

    /// Like [`new`](Self::new), with options such as clipping.
    pub fn with_options(
        group: &ProcessGroup,
        model: M,
        optimizer: impl Into<ModuleOptimizer>,
        schedule: impl Into<ModuleLrScheduler>,
        options: TrainerOptions,
    ) -> CommResult<Self> {
        Self::start(group, model, optimizer.into(), schedule.into(), options)
            .map_err(|error| error.context("cannot start training"))
    }

    /// Learns from the next of `batches` on all ranks together. Every rank must call it. `forward`
    /// computes the loss of one batch.
    ///
    /// Returns `None` when `batches` have run out or the job [is pre-empted](Self::is_preempted).
    /// If a batch on any rank fails to load, all ranks skip the step and find the cause in
    /// [`Step::skipped`].
    ///
    /// In an elastic job a step that loses a rank is done again by the survivors, unless one of them
    /// finished it. Either way each of them returns each step once.
    ///
    /// # Errors
    ///
    /// If the ranks' `batches` differ, if more than [`TrainerOptions::max_skipped_steps`] steps in a
    /// row are skipped, or if communication fails. For a lost rank an elastic job fails only with
    /// [`ErrorKind::NoQuorum`]: this rank is on the losing side, or too few ranks are left and no
    /// more came. The model keeps the weights of the last step that this rank finished.
    pub fn step<B: Send + 'static>(
        &mut self,
        batches: &mut Batches<B>,
        mut forward: impl FnMut(&M, B) -> Loss,
    ) -> CommResult<Option<Step>> {
        if self.membership.is_newcomer {
            batches.position = self.replica.progress.position;
        }
        self.replica.progress.position = batches.position;
        let step = self.step_in_turn(|trainer| {
            trainer.muster(batches)?;
            // A stop that comes with the last step leaves nothing to resume.
            trainer.replica.progress.is_preempted &= !batches.is_exhausted();
            let own = (!trainer.is_preempted()).then(|| batches.own_part());
            trainer.learn(own.into_iter().flatten(), &mut forward)
        })?;
        Ok(step.inspect(|step| batches.position = step.number))
    }

    /// Like [`step`](Self::step), for data that the caller divides among the ranks.
    ///
    /// `batches` is this rank's part of one step, and may differ in length between ranks: pass
    /// `iterator.next()` for one batch, or `iterator.by_ref().take(n)` to accumulate gradients over
    /// `n`. An item is a `Result`, as Burn's data loaders yield, or a [`Handle`].
    ///
    /// Returns `None` when no rank has a batch. Until then a rank that has run out takes part with
    /// no samples.
    ///
    /// # Errors
    ///
    /// Also in an elastic job, which could not deal a lost rank's batches to the others.
    pub fn step_on<B>(
        &mut self,
        batches: impl IntoIterator<Item: Into<Handle<B>>>,
        mut forward: impl FnMut(&M, B) -> Loss,
    ) -> CommResult<Option<Step>> {
        if self.group.min_ranks().is_some() {
            let message = "step_on cannot divide its batches anew when ranks come or go. Use `step` \
                           with a DistributedSampler, or run without --min-ranks";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        let mut own = (!self.is_preempted()).then(|| batches.into_iter().map(Into::into));
        self.step_in_turn(|trainer| trainer.learn(own.take().into_iter().flatten(), &mut forward))
    }

    /// Runs `work` on all ranks between steps or after the last, to evaluate or to save. Every rank
    /// must call it, and `work` may make collective calls on [`group`](Self::group).
    ///
    /// If an elastic job loses a rank before all have finished `work`, the survivors run it again.
    /// So what it leaves to rank 0 is done at least once, whichever ranks die.
    ///
    /// # Errors
    ///
    /// If `work` fails on any rank, all get its cause, as [`ErrorKind::ErroredInput`]. Also as
    /// [`step`](Self::step) fails, and on a newcomer before its first step, since the other ranks are
    /// then waiting in that step.
    pub fn together<T, E>(&mut self, mut work: impl FnMut(&Self) -> Result<T, E>) -> CommResult<T>
    where
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        if self.membership.is_newcomer {
            let message = "a process that has joined a running job must take a step first. Leave \
                           out what comes before the loop if `group.is_newcomer()`";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        let mut result = None;
        self.take_turn(|trainer| {
            let outcome = match work(trainer).map_err(Into::into) {
                Ok(value) => {
                    result = Some(value);
                    Handle::Existing(Vec::<u8>::new())
                }
                Err(error) => match error.downcast_ref::<CommError>() {
                    Some(error) if elastic::ends_group(error) => return Err(error.clone()),
                    _ => Handle::Errored(TensorError::from_error(&*error)),
                },
            };
            Ok(trainer.private.all_reduce(outcome, ReduceOp::Max)?.into_result().map(drop)?)
        })?;
        // No rank may exit before all know that the work is done, or they would do it again.
        self.take_turn(|trainer| trainer.private.barrier())?;
        Ok(result.expect("no rank passes the reduction before all have done the work"))
    }

    /// The ranks that train now. In an elastic job, any step may change them and this rank's number,
    /// and ends the group that the trainer had before.
    pub fn group(&self) -> &ProcessGroup {
        &self.group
    }

    /// Whether the ranks have agreed to [stop for a signal](TrainerOptions::stop_on_signal). Steps
    /// then return `None`. Save, and exit with [`PREEMPTED_EXIT_CODE`](crate::PREEMPTED_EXIT_CODE).
    pub fn is_preempted(&self) -> bool {
        self.replica.progress.is_preempted
    }

    /// Whether each parameter is [updated by one rank](TrainerOptions::share_updates) and sent to
    /// the others.
    pub fn shares_updates(&self) -> bool {
        self.replica.owners.is_some()
    }

    /// The model with the latest weights. Call `valid()` on it for evaluation.
    pub fn model(&self) -> &M {
        self.replica.model()
    }

    /// Ends training and returns the model.
    pub fn into_model(mut self) -> M {
        self.replica.take_model()
    }

    /// The optimizer with its latest state, for saving.
    pub fn optimizer(&self) -> &ModuleOptimizer {
        &self.replica.optimizer
    }

    /// The learning-rate schedule as it stands, for saving.
    pub fn schedule(&self) -> &ModuleLrScheduler {
        &self.replica.schedule
    }

    /// How many steps have updated the weights. Skipped steps do not count.
    pub fn updates(&self) -> u64 {
        self.losses().len() as u64
    }

    /// The loss of each step that has updated the weights, also from before this rank joined.
    pub fn losses(&self) -> &[f64] {
        &self.replica.progress.losses
    }

    /// A hash of the bits of this rank's weights and running statistics, to compare between ranks
    /// or runs. It involves no other rank.
    pub fn weight_digest(&self) -> CommResult<u64> {
        weights::digest(self.model())
    }

    fn start(
        group: &ProcessGroup,
        model: M,
        optimizer: ModuleOptimizer,
        schedule: ModuleLrScheduler,
        options: TrainerOptions,
    ) -> CommResult<Self> {
        let mut replica = Replica::new(model, optimizer, schedule, group.is_newcomer());
        let mut facts = std::mem::take(&mut replica.parameters.facts);
        facts.extend(options.facts());
        facts.push(Fact::new("the first learning rate", replica.schedule.clone().step().base()));
        if let Some(grace) = options.grace {
            preemption::watch(grace)?;
        }
        // Settling replaces the private group and the reducer.
        let mut trainer = Self {
            group: group.clone(),
            private: group.clone(),
            reducer: Arc::new(Mutex::new(Reducer::new(group.clone(), Vec::new(), &options))),
            membership: Membership::new(group.is_newcomer()),
            replica,
            options,
            facts,
        };
        trainer.settle().or_else(|error| trainer.recover(error))?;
        if group.min_ranks().is_some() {
            trainer.replica.check_copyable()?;
        }
        trainer.replica.seed_devices(trainer.group.rank())?;
        Ok(trainer)
    }

    fn step_in_turn(
        &mut self,
        attempt: impl FnMut(&mut Self) -> CommResult<()>,
    ) -> CommResult<Option<Step>> {
        let number = self.replica.progress.position + 1;
        self.take_turn(attempt)
            .map_err(|error| error.context(format_args!("training step {number}")))?;
        Ok(self.replica.progress.last_step.clone())
    }

    fn wishes(&self) -> Wishes {
        let stop = self.options.grace.is_some() && preemption::is_requested();
        Wishes { stop, admit: self.group.newcomers() > 0 }
    }
}

impl<M> fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("group", &self.group)
            .field("updates", &self.replica.progress.losses.len())
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
