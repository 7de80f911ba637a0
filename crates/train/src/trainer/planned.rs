//! Training a model that a [`Plan`] has divided.

use burn::Tensor;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::tensor::Device;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;

use super::membership::{Membership, Rebuilding};
use super::{Trainer, UNSTARTED};
use crate::accumulator::Accumulator;
use crate::floats::widened;
use crate::outcome::agreed;
use crate::plan::{Plan, PlanConfig, run_stage, unpadded};
use crate::{Batches, Loss, Step, TrainerOptions};

impl<M: Module> Trainer<M> {
    /// Starts training the model that `build` makes for a plan. Every rank of `group` must call it.
    ///
    /// It is [`PlanConfig::init`] and [`with_plan`](Self::with_plan) in one, and it lets every plan be elastic. When
    /// ranks come or go, the trainer fits `config` to those that it has, calls `build` again, and fills the new model
    /// from the survivors. If they lack a part of the state, training goes back to the newest
    /// [checkpoint](crate::checkpoint::Checkpoints).
    ///
    /// ```no_run
    /// # use burn::{nn::{Linear, LinearConfig}, optim::AdamConfig, prelude::*};
    /// # use burnring_train::{Trainer, TrainerOptions, plan::Plan};
    /// # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default().autodiff());
    /// # let (optimizer, options) = (AdamConfig::new().init(), TrainerOptions::default());
    /// let model = |plan: &Plan, device: &Device| plan.block(LinearConfig::new(8, 8).init(device));
    /// let trainer = Trainer::build(&group, &"fsdp=2".parse()?, &device, model, optimizer, 1e-3, options)?;
    /// # burnring_core::CommResult::Ok(())
    /// ```
    ///
    /// A rank for which the plan has no place is a *spare*. It waits in this call or in a step until there is one.
    /// Start more ranks than the plan needs to have spares from the beginning.
    ///
    /// # In an elastic job
    ///
    /// - `data=N` means at most N. The job must start with a whole replica, and the model must fit each size that it may
    ///   shrink to.
    /// - Whole replicas keep their places and copy nothing. The other ranks fetch what they lack through host memory,
    ///   and meanwhile hold a second set of weights and optimizer state. If `build` loads pretrained weights, leave that
    ///   out when `plan.is_rebuilt()`.
    /// - State is copied as Burn's records, so a custom scheduler must implement `to_record` and `load_record`. Burn
    ///   converts an optimizer's record to its device's float type, so wider state, such as Adam's for `f64` weights, is
    ///   refused at the start until the device is configured for it. Both hold for any elastic trainer.
    /// - Only a step goes back to a checkpoint, and then returns the steps since that one again. `together` and `save`
    ///   fail with `TooFewRanks` in its place, as they do on a rank that becomes a spare in them. The program may go on
    ///   to its next step, and `save_if_due` does so by itself.
    /// - Every process loads the initial weights, since any may be the first that survives. One that comes during the
    ///   last step or later is not let in, and its `from_env` fails.
    ///
    /// # Errors
    ///
    /// As those two, and if `build` fails on any rank. A rank that is a spare when training ends gets
    /// [`TooFewRanks`](burnring_core::ErrorKind::TooFewRanks).
    #[track_caller]
    pub fn build(
        group: &ProcessGroup,
        config: &PlanConfig,
        device: &Device,
        build: impl Fn(&Plan, &Device) -> CommResult<M> + Send + Sync + 'static,
        optimizer: impl Into<ModuleOptimizer>,
        schedule: impl Into<ModuleLrScheduler>,
        options: TrainerOptions,
    ) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        let is_replicated =
            config.fits_any_ranks() && options.zero.is_none() && options.diloco.is_none();
        let mut membership = Membership::new(group, options);
        if membership.is_elastic() && !is_replicated {
            membership.rebuilding =
                Some(Rebuilding::new(config.clone(), device.clone(), Some(Box::new(build))));
            return Self::start(membership, None, optimizer.into(), schedule.into());
        }
        let plan = config.init(group, device).map_err(|error| error.context(UNSTARTED))?;
        // The others of an elastic job may be in a step, and take a rank that fails for lost.
        let model = if membership.is_elastic() {
            build(&plan, device)
        } else {
            agreed(group, build(&plan, device))
        };
        let model = model.map_err(|error| error.context(UNSTARTED))?;
        Self::with_plan(&plan, model, optimizer, schedule, membership.options)
    }

    /// Starts training a `model` that was built with `plan`. Every rank must call it.
    ///
    /// # Errors
    ///
    /// As [`on_mesh`](Self::on_mesh), and if the plan has a strategy for which the model has no part. Only
    /// a plan of data parallelism alone may be elastic, and others need [`build`](Self::build).
    #[track_caller]
    pub fn with_plan(
        plan: &Plan,
        model: M,
        optimizer: impl Into<ModuleOptimizer>,
        schedule: impl Into<ModuleLrScheduler>,
        options: TrainerOptions,
    ) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        plan.begin_training(&model).map_err(|error| error.context(UNSTARTED))?;
        let mut membership = Membership::new(plan.group(), options);
        (membership.mesh, membership.plan) = (plan.mesh().cloned(), Some(plan.clone()));
        Self::start(membership, Some(model), optimizer.into(), schedule.into())
    }

    /// Like [`step`](Self::step), under any [plan](Self::with_plan).
    ///
    /// This rank's part of each batch is loaded as the plan's micro-batches. `forward` runs the model on one,
    /// on every stage of a pipeline. `loss` runs only on the last, and gets that output in at least `f32`.
    #[track_caller]
    pub fn step_planned<B: Send + 'static, L: Into<CommResult<Loss>>, const D: usize>(
        &mut self,
        batches: &mut Batches<B>,
        mut forward: impl FnMut(&M, &B) -> Tensor<D>,
        mut loss: impl FnMut(&M, B, Tensor<D>) -> L,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        self.step_through(batches, |trainer, batches| {
            let plan = trainer.plan().cloned();
            let own = batches.own_part(plan.as_ref().map_or(1, Plan::micro_batches));
            trainer.attempt(own, schedule(plan, &mut forward, &mut loss))
        })
    }

    /// Like [`step_planned`](Self::step_planned), for data that the caller divides as for
    /// [`step_on`](Self::step_on). The items are this rank's `micro_batches` of one step.
    #[track_caller]
    pub fn step_planned_on<B, L: Into<CommResult<Loss>>, const D: usize>(
        &mut self,
        micro_batches: impl IntoIterator<Item: Into<Handle<B>>>,
        forward: impl FnMut(&M, &B) -> Tensor<D>,
        loss: impl FnMut(&M, B, Tensor<D>) -> L,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        let load = || {
            let all = Vec::from_iter(micro_batches.into_iter().map(|it| it.into().into_result()));
            (!all.is_empty()).then(|| Handle::from(all.into_iter().collect::<Result<Vec<B>, _>>()))
        };
        self.step_on_with(
            std::iter::once_with(load).flatten(),
            schedule(self.plan().cloned(), forward, loss),
        )
    }
}

fn schedule<M, B, L: Into<CommResult<Loss>>, const D: usize>(
    plan: Option<Plan>,
    mut forward: impl FnMut(&M, &B) -> Tensor<D>,
    mut loss: impl FnMut(&M, B, Tensor<D>) -> L,
) -> impl FnMut(&M, Vec<B>, &mut Accumulator) -> CommResult<f64> {
    move |model, micro_batches, accumulator| {
        let Some(pipeline) = plan.as_ref().and_then(Plan::pipeline) else {
            let learn = |batch| {
                accumulator.forward_backward(|| {
                    let output = widened(forward(model, &batch));
                    loss(model, batch, output).into()
                })
            };
            return micro_batches.into_iter().map(learn).sum();
        };
        pipeline.stages.learn(
            pipeline.chunks,
            model,
            micro_batches,
            accumulator,
            |model, chunk, batch, input| run_stage(chunk, input, || forward(model, batch)),
            |model, batch, output| loss(model, batch, widened(unpadded(output))).into(),
        )
    }
}
