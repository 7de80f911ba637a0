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
///
/// # What the model may hold
///
/// | In the model | What happens |
/// |---|---|
/// | A parameter that some ranks do not use in a step | Its gradient counts as zero there |
/// | A parameter that no rank uses in a step | It has no gradient, so the optimizer leaves it alone |
/// | A tied weight | It may be used any number of times. Clones of one `Param` stay tied |
/// | Frozen, quantized, integer and boolean parameters | They are broadcast once. Freeze layers before [`new`](Self::new), or in [`change_model`](Self::change_model) |
/// | `f16` and `bf16` weights | Gradients are summed and sent as `f32`, and the optimizer updates the weights and keeps its state in `f32`. `f64` stays `f64` |
/// | BatchNorm and other `RunningState`s | They are averaged after each step, weighted by sample count |
/// | A bare `Tensor` field, or one marked `#[module(skip)]` | Burn's visitors do not see it, so it is not synchronised |
///
/// A model with BatchNorm or dropout trains differently on different numbers of ranks.
///
/// So that gradients arrive in the order of the layers, forward gets a copy of the model that reads
/// each weight through an extra operation. There `param.val()` is no leaf of the graph, and
/// `param.base()` is. Weights with a reparameterization of their own, such as LoRA, and models with
/// sharded blocks keep Burn's order.
///
/// # Checks for drift
///
/// All ranks get the same gradients, so their copies of a weight stay identical as long as their
/// optimizers compute the same bits or they [share updates](TrainerOptions::share_updates). The
/// trainer checks this under every strategy. A difference is a `Mismatch` error on all ranks, which
/// names the parameter and the ranks that differ from the majority.
///
/// | When | The ranks compare |
/// |---|---|
/// | After 1, 2, 4, 8 and 16 updates, after every 32nd, and when the batches run out | The learning rates so far, and 8 values, different ones each time, of each weight and running statistic that several ranks update. This adds no read of the device to a step |
/// | Before every save | All bits of those tensors |
/// | At the start, if each rank updates only a part of the model or the job is elastic | What their optimizers do to each weight that they have in common, in four steps on tiny tensors. Stages may thus have other settings for their own layers |
/// | In every step on a `"tensor"` axis | The gradient of each weight that all of them hold whole |
///
/// If the optimizer itself makes a weight NaN or infinite, as with far too high a learning rate, a
/// save is refused so that the earlier checkpoints stay, and the step that finds no more batches is
/// an error. Minus infinity is allowed, since masks hold it.
///
/// # A model that communicates
///
/// If forward uses [differentiable collectives](crate::parallel), each loss is weighted by its
/// count before backward, and backward also runs on a rank whose count is 0. If the model
/// communicates along `"data"`, those ranks need equally many batches, and only the first batch of
/// a step may fail to load. Otherwise all get a deadlock error.
///
/// A batch that fails to load, or an errored tensor in backward, skips the step. Any other failure,
/// including an `Err` from the loss function, is an error of the step on all ranks, since others
/// may be waiting. It ends the trainer, the mesh's `"tensor"` and `"sequence"` groups, and any
/// group that this forward pass or the last one used. In the very first pass, ranks that wait in
/// another group get an error only when the failed rank exits, drops that group or waits for them.
///
/// An elastic job fails in its first step that communicates, unless it [builds](Self::build) its
/// model anew.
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
    /// Clipping counts each value of the model once, and [`group`](Self::group) is the whole mesh.
    /// Ranks that hold the same part of a parameter start from the first one's values. Dropout
    /// masks are the same along `"tensor"`, and differ along every other axis.
    ///
    /// ```no_run
    /// # use burn::{nn::Linear, optim::AdamConfig};
    /// # use burnring_group::ProcessGroup;
    /// # use burnring_train::{Trainer, TrainerOptions};
    /// # fn train(split_model: fn(&ProcessGroup) -> Linear) -> burnring_core::CommResult<()> {
    /// let group = ProcessGroup::from_env()?;
    /// let mesh = group.mesh(&[("data", 2), ("tensor", 2)])?;
    /// let (model, optimizer) = (split_model(mesh.group("tensor")?), AdamConfig::new().init());
    /// let options = TrainerOptions::default();
    /// let trainer = Trainer::on_mesh(&mesh, model, optimizer, 1e-3, options)?;
    /// # Ok(())
    /// # }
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
    /// They also skip it if a device fails, if no loss counts a sample, or if a hook vetoes it. For
    /// a value that is not finite, the cause names the rank and the first such parameter that
    /// backward reached. A rank whose GPU is lost gets an error instead, and the others see a lost
    /// rank once its process has ended.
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
    /// For a batch that is not a `Result`, pass `[Handle::Existing(batch)]`. To take part with no
    /// data, pass an empty iterator.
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
