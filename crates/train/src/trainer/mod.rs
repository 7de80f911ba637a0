mod between_steps;
mod control;
mod membership;
mod pipelined;
mod planned;
mod recovery;

use std::fmt;

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::{Mesh, ProcessGroup};
use burnring_ir::Handle;
use parking_lot::Mutex;

use crate::agreement::Fact;
use crate::hook::Hook;
use crate::parallelism::Parallelism;
use crate::plan::{Plan, PlanConfig};
use crate::random::Streams;
use crate::replica::Replica;
use crate::step::streams;
use crate::unwinding::try_forward;
use crate::{Batches, Loss, Step, TrainerOptions, preemption, weights};
use membership::{Membership, Rebuilding};

const UNSTARTED: &str = "cannot start training";

/// Trains one Burn module on all ranks of a group, each with its own batches.
///
/// It owns the model, the optimizer, the learning-rate schedule and the step count, and keeps them
/// the same on every rank. Each [`step`](Self::step) follows the gradient of the mean loss over the
/// samples of all ranks, as one process would with all those samples in one batch.
///
/// In an [elastic](ProcessGroup::min_ranks) job it also goes on without ranks that are lost, and
/// lets new ones in.
pub struct Trainer<M> {
    replica: Replica<M>,
    pub(crate) parallelism: Parallelism<M>,
    membership: Membership<M>,
    /// The lock only keeps the trainer `Sync`.
    hook: Option<Mutex<Hook>>,
    pub(crate) is_logged: bool,
    /// Whether a checkpoint has put it at a position in its data, which its batches have not been told.
    pub(crate) awaits_batches: bool,
}

impl<M: Module> Trainer<M> {
    /// Starts training with the default [`TrainerOptions`]. Every rank of `group` must call it.
    ///
    /// `model` is on an autodiff device, and takes rank 0's weights. `schedule` is a constant
    /// learning rate or any of Burn's schedulers. The run's [seed](Self::reseed) is drawn from
    /// rank 0's device. Each step seeds the devices anew from it, so ranks draw different dropout
    /// masks, and the same ones in every run, resumed or not.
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
    #[track_caller]
    pub fn new(
        group: &ProcessGroup,
        model: M,
        optimizer: impl Into<ModuleOptimizer>,
        schedule: impl Into<ModuleLrScheduler>,
    ) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        Self::with_options(group, model, optimizer, schedule, TrainerOptions::default())
    }

    /// Like [`new`](Self::new), with options such as clipping.
    #[track_caller]
    pub fn with_options(
        group: &ProcessGroup,
        model: M,
        optimizer: impl Into<ModuleOptimizer>,
        schedule: impl Into<ModuleLrScheduler>,
        options: TrainerOptions,
    ) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        Self::start(Membership::new(group, options), Some(model), optimizer.into(), schedule.into())
    }

    /// Starts training a model that is split over a `mesh`. Every rank must call it.
    ///
    /// An axis's name gives its role, and any of them may be left out:
    ///
    /// | Axis | Its ranks have | Gradients |
    /// |---|---|---|
    /// | `"data"` | Their own batches | Averaged |
    /// | `"shard"` | Their own batches, and their own rows of what is [sharded](crate::sharding) | Averaged |
    /// | `"sequence"` | The same batch, and each the loss of its own tokens | Averaged |
    /// | `"tensor"` | The same batch and loss, and their own parts of layers | Their own |
    /// | `"pipeline"` | The same batch, and their own layers | Their own, but summed where stages have a parameter of one name |
    ///
    /// Skipped steps, stops and the norm for clipping are those of the whole mesh.
    ///
    /// ```no_run
    /// # use burn::{nn::Linear, optim::AdamConfig};
    /// # use burnring_group::ProcessGroup;
    /// # use burnring_train::{Trainer, TrainerOptions};
    /// # fn split_model(_: &ProcessGroup) -> Linear { unimplemented!() }
    /// let group = ProcessGroup::from_env()?;
    /// let mesh = group.mesh(&[("data", 2), ("tensor", 2)])?;
    /// let (model, optimizer) = (split_model(mesh.group("tensor")?), AdamConfig::new().init());
    /// let options = TrainerOptions::default();
    /// let trainer = Trainer::on_mesh(&mesh, model, optimizer, 1e-3, options)?;
    /// # Ok::<(), burnring_core::CommError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new) fails, for an axis of another name, and in an elastic job, which needs
    /// [`build`](Self::build).
    #[track_caller]
    pub fn on_mesh(
        mesh: &Mesh,
        model: M,
        optimizer: impl Into<ModuleOptimizer>,
        schedule: impl Into<ModuleLrScheduler>,
        options: TrainerOptions,
    ) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        let mut membership = Membership::new(mesh.whole(), options);
        membership.mesh = Some(mesh.clone());
        Self::start(membership, Some(model), optimizer.into(), schedule.into())
    }

    /// Learns from the next of `batches` on all ranks together. Every rank must call it. `forward`
    /// computes the [`Loss`] of one batch, or a `CommResult` of it.
    ///
    /// Returns `None` when `batches` have run out or the job [is pre-empted](Self::is_preempted).
    /// All ranks skip the step, and find the cause in [`Step::skipped`], if on any rank a batch fails
    /// to load or a loss, gradient or running statistic is not finite, or if no weight has a gradient.
    ///
    /// In an elastic job a step that loses a rank is done again by the survivors, unless one of them
    /// finished it. Either way each of them returns each step once. Only a job that has lost a part of its state
    /// [goes back](Self::build), and returns the steps since its checkpoint again.
    ///
    /// # Errors
    ///
    /// If the ranks' `batches` differ, if their copies of a weight have drifted apart, if more than
    /// [`TrainerOptions::max_skipped_steps`] steps in a row are skipped, or if communication fails.
    /// For a lost rank an elastic job fails only with
    /// [`ErrorKind::NoQuorum`], if this rank is on the losing side, or with
    /// [`ErrorKind::TooFewRanks`]. The model keeps the weights of the last step that this rank finished.
    ///
    /// [`ErrorKind::NoQuorum`]: burnring_core::ErrorKind::NoQuorum
    /// [`ErrorKind::TooFewRanks`]: burnring_core::ErrorKind::TooFewRanks
    #[track_caller]
    pub fn step<B: Send + 'static, L: Into<CommResult<Loss>>>(
        &mut self,
        batches: &mut Batches<B>,
        mut forward: impl FnMut(&M, B) -> L,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        self.step_with(batches, 1, only, |model, batch, accumulator| {
            accumulator.forward_backward(|| forward(model, batch).into())
        })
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
    #[track_caller]
    pub fn step_on<B, L: Into<CommResult<Loss>>>(
        &mut self,
        batches: impl IntoIterator<Item: Into<Handle<B>>>,
        mut forward: impl FnMut(&M, B) -> L,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        self.step_on_with(batches, |model, batch, accumulator| {
            accumulator.forward_backward(|| forward(model, batch).into())
        })
    }

    /// Gives `work` the model's `valid()` copy, in the [precision](TrainerOptions::precision) of the steps.
    /// With [sharded](crate::sharding::Sharded) blocks
    /// every rank must call it, and ranks may then evaluate unequal numbers of batches: one that has
    /// finished lends its shards until all have. So add up the ranks' scores after it, not in it.
    ///
    /// An error of `work` ends a mesh's `"tensor"` and `"sequence"` groups, in whose layers other
    /// ranks may be waiting.
    #[track_caller]
    pub fn evaluate<T>(&self, work: impl FnOnce(&M) -> CommResult<T>) -> CommResult<T> {
        let _line = crate::user_line::here().enter();
        self.evaluate_copy(self.model().valid(), work)
    }

    /// The ranks that train now. In an elastic job, any step may change them and this rank's number,
    /// and ends the group that the trainer had before.
    pub fn group(&self) -> &ProcessGroup {
        self.membership.training()
    }

    /// The plan that the model was built with, if any. In an elastic job, any step may [change](Self::build) it.
    pub fn plan(&self) -> Option<&Plan> {
        self.membership.plan.as_ref()
    }

    /// Whether this rank has entered a job that was training already, and is yet to take its first step there.
    /// Until then it must make no collective call.
    pub fn is_newcomer(&self) -> bool {
        self.membership.is_newcomer
    }

    /// Whether the ranks have agreed to [stop for a signal](TrainerOptions::stop_on_signal). Steps
    /// then return `None`. Save, and exit with [`PREEMPTED_EXIT_CODE`](crate::PREEMPTED_EXIT_CODE).
    pub fn is_preempted(&self) -> bool {
        self.replica.progress.is_preempted
    }

    /// Whether each parameter is [updated by one rank](TrainerOptions::share_updates) and sent to
    /// the others.
    pub fn shares_updates(&self) -> bool {
        self.replica.shares_updates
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

    /// How many steps have updated the weights. Skipped steps count only under [`Diloco`](crate::Diloco).
    pub fn updates(&self) -> u64 {
        self.replica.progress.updates()
    }

    /// The loss of each step that has updated the weights, also from before this rank joined.
    pub fn losses(&self) -> &[f64] {
        &self.replica.progress.losses
    }

    /// A hash of the bits of this rank's weights and running statistics, to compare between ranks
    /// or runs. It involves no other rank, so ranks that hold different parts of the model differ.
    pub fn weight_digest(&self) -> CommResult<u64> {
        weights::digest(self.model())
    }

    /// The library through which gradients stay on their cards, such as `NCCL 2.30.7`, or `None` if they
    /// go through the host. It is known once the first step is done.
    pub fn card_backend(&self) -> Option<String> {
        let groups = self.parallelism.own_groups();
        groups.iter().find_map(ProcessGroup::card_backend)
    }

    /// There is no `model` if the job builds its own.
    fn start(
        mut membership: Membership<M>,
        model: Option<M>,
        optimizer: ModuleOptimizer,
        schedule: ModuleLrScheduler,
    ) -> CommResult<Self> {
        let start = || {
            membership
                .settings
                .push(Fact::new("the first learning rate", schedule.clone().step().base()));
            let mut replica =
                Replica::new(optimizer, schedule, &membership.options, membership.is_newcomer);
            if let Some(model) = model {
                replica = membership.with_model(&replica, model);
                prepare_for_losses(&mut membership, &replica)?;
            }
            let config =
                membership.config().map_or_else(|| "not set".to_owned(), PlanConfig::to_string);
            membership.settings.insert(0, Fact::new("the plan", config));
            membership.options.grace.map(preemption::watch).transpose()?;
            let parallelism = membership.start(&mut replica)?;
            // A model that is rebuilt has been checked before it got any state.
            if membership.is_elastic() && membership.rebuilding.is_none() {
                replica.check_copyable()?;
            }
            let mut trainer = Self {
                replica,
                parallelism,
                membership,
                hook: None,
                is_logged: false,
                awaits_batches: false,
            };
            trainer.reseed().map(|()| trainer)
        };
        start().map_err(|error| error.context(UNSTARTED))
    }

    fn evaluate_copy<T>(&self, model: M, work: impl FnOnce(&M) -> CommResult<T>) -> CommResult<T> {
        let precision = self.membership.options.precision;
        let model = precision.narrowed(model);
        let Parallelism { groups, session, .. } = &self.parallelism;
        let work = || {
            let outcome = precision.during(|| try_forward(|| work(&model)).flatten());
            outcome.inspect_err(|error| groups.abort(&groups.of_layers, error))
        };
        match session {
            Some(session) => session.evaluate(&model, work).flatten(),
            None => work(),
        }
    }

    fn streams(&self) -> Streams {
        streams(&self.replica, &self.parallelism.all)
    }
}

/// A batch that was loaded as one micro-batch.
fn only<B>(mut micro_batches: Vec<B>) -> B {
    micro_batches.pop().expect("a batch has samples")
}

/// Decides how an elastic job goes on with a model that the program has built once.
fn prepare_for_losses<M: Module>(
    membership: &mut Membership<M>,
    replica: &Replica<M>,
) -> CommResult<()> {
    let TrainerOptions { zero, diloco, .. } = membership.options;
    if !membership.is_elastic() {
        return Ok(());
    } else if replica.parameters.is_split() || membership.mesh.is_some() {
        let message = "an elastic job must build sharded blocks, split layers and meshes anew when ranks come or \
                       go. Use `Trainer::build`, or run without --min-ranks";
        return Err(CommError::new(ErrorKind::InvalidCall, message));
    } else if zero.is_some() || diloco.is_some() {
        let config = membership.config().cloned().unwrap_or_default();
        let device = replica.parameters.devices.first().cloned().unwrap_or_default();
        membership.rebuilding = Some(Rebuilding::new(config, device, None));
    }
    Ok(())
}

impl<M> fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("group", self.membership.training())
            .field("updates", &self.replica.progress.losses.len())
            .field("options", &self.membership.options)
            .finish_non_exhaustive()
    }
}
