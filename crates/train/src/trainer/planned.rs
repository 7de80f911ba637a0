//! Training a model that a [`Plan`] has divided.

use burn::Tensor;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burnring_core::CommResult;
use burnring_ir::Handle;

use super::{Trainer, UNSTARTED};
use crate::accumulator::Accumulator;
use crate::floats::widened;
use crate::plan::{Plan, run_stage, unpadded};
use crate::{Batches, Loss, Step, TrainerOptions};

impl<M: Module> Trainer<M> {
    /// Starts training a `model` that was built with `plan`. Every rank must call it.
    ///
    /// # Errors
    ///
    /// As [`on_mesh`](Self::on_mesh), and if the plan has a strategy for which the model has no part. A plan
    /// of data parallelism alone may be elastic.
    #[track_caller]
    pub fn with_plan(
        plan: &Plan,
        model: M,
        optimizer: impl Into<ModuleOptimizer>,
        schedule: impl Into<ModuleLrScheduler>,
        options: TrainerOptions,
    ) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        let ranks = (plan.group(), plan.mesh(), Some(plan));
        let options = TrainerOptions { zero: options.zero.or(plan.zero()), ..options };
        plan.begin_training(&model)
            .and_then(|()| Self::start(ranks, model, optimizer.into(), schedule.into(), options))
            .map_err(|error| error.context(UNSTARTED))
    }

    /// Like [`step`](Self::step), under any [plan](Self::with_plan).
    ///
    /// This rank's part of each batch is loaded as the plan's micro-batches. `forward` runs the model on one,
    /// on every stage of a pipeline. `loss` runs only on the last, and gets that output in at least `f32`.
    #[track_caller]
    pub fn step_planned<B: Send + 'static, L: Into<CommResult<Loss>>, const D: usize>(
        &mut self,
        batches: &mut Batches<B>,
        forward: impl FnMut(&M, &B) -> Tensor<D>,
        loss: impl FnMut(&M, B, Tensor<D>) -> L,
    ) -> CommResult<Option<Step>> {
        let _line = crate::user_line::here().enter();
        let micro_batches = self.plan.as_ref().map_or(1, Plan::micro_batches);
        self.step_with(
            batches,
            micro_batches,
            |all| all,
            schedule(self.plan.clone(), forward, loss),
        )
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
            schedule(self.plan.clone(), forward, loss),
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
