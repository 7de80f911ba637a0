//! The state of training, of which every rank has a copy.

mod burnpack;
mod catch_up;
mod change;
mod drift;
mod ema;
mod outer;
mod progress;
mod saves;
mod state;
mod user_state;

use std::collections::{BTreeMap, HashMap};

use burn::Tensor;
use burn::lr_scheduler::LrSchedulerRecord;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burnring_core::Rank;
use burnring_ir::TensorError;
use serde::{Deserialize, Serialize};

use crate::TrainerOptions;
use crate::autograd::Leaf;
use crate::data::ShardLengths;
use crate::floats::bare;
use crate::parameters::{Parameters, Role};
use crate::precision::{LossScale, Precision};
pub(crate) use outer::{OuterSlot, OuterState};
pub(crate) use progress::{Forecast, Progress};
pub(crate) use saves::{Saves, UnderWay};
pub(crate) use state::{OptimizerState, StateScalar, StateTensor};
pub(crate) use user_state::{RankState, SavedStates, UserState};

/// A clone shares the tensors, and keeps their present values when this one is updated.
#[derive(Clone)]
pub(crate) struct Replica<M> {
    /// Absent while it is being replaced, and before a model that the trainer builds is there.
    model: Option<M>,
    pub(crate) optimizer: ModuleOptimizer,
    pub(crate) schedule: ModuleLrScheduler,
    /// The schedule before its first step, from which a resume replays it.
    pub(crate) first_schedule: ModuleLrScheduler,
    /// Its record at that time, since a clone may share its state with the schedule.
    pub(crate) first_record: Option<LrSchedulerRecord>,
    pub(crate) user_state: UserState,
    pub(crate) parameters: Parameters,
    /// The running statistics as the ranks last agreed on them, by slot.
    pub(crate) statistics: Vec<(usize, Tensor<1>)>,
    pub(crate) ema_decay: Option<f64>,
    /// By slot, the flat moving average of all that this rank holds of a weight, from its first update on.
    pub(crate) ema: BTreeMap<usize, Tensor<1>>,
    pub(crate) outer: OuterState,
    pub(crate) progress: Progress,
    pub(crate) saves: Saves,
    /// What this rank knows of the present data, if that is a stream.
    pub(crate) shard_lengths: ShardLengths,
    /// By `ParamId`, the rank whose optimizer has the state of a weight that it updates whole.
    pub(crate) owners: HashMap<u64, Rank>,
    /// Whether copies take their first holder's value after each update.
    pub(crate) shares_updates: bool,
    /// By slot, the sum of its learning rates in the updates that the present ranks have made together.
    pub(crate) sums_of_rates: Vec<f64>,
    /// The same for the rate of no parameter group, which stages with no weight in common also have.
    pub(crate) sum_of_base_rates: f64,
    /// That rate in the latest update.
    pub(crate) last_rate: f64,
    /// On its way to or from a checkpoint.
    pub(crate) forecast: Forecast,
    pub(crate) origin: Origin,
}

/// Whose state a replica holds, from the least to the most worth copying.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Origin {
    /// Its own, in a job that has been running without it.
    Newcomer,
    /// Its own, in a job that is starting.
    Founder,
    Job,
    /// None yet, like all of the ranks that have just built their models anew. They get the job's together.
    Rebuilt,
}

impl<M: Module> Replica<M> {
    /// One with no model yet.
    pub(crate) fn new(
        optimizer: ModuleOptimizer,
        schedule: ModuleLrScheduler,
        options: &TrainerOptions,
        is_newcomer: bool,
    ) -> Self {
        let loss_scale = (options.precision == Precision::F16).then_some(LossScale::FIRST);
        Self {
            statistics: Vec::new(),
            sums_of_rates: Vec::new(),
            sum_of_base_rates: 0.0,
            last_rate: f64::NAN,
            model: None,
            optimizer,
            first_schedule: schedule.clone(),
            // A program that never saves may have left `to_record` unimplemented.
            first_record: TensorError::catching(|| Ok(schedule.to_record())).ok(),
            schedule,
            user_state: UserState::default(),
            parameters: Parameters::default(),
            ema_decay: options.ema,
            ema: BTreeMap::new(),
            outer: OuterState { is_used: options.diloco.is_some(), ..OuterState::default() },
            progress: Progress { loss_scale, ..Progress::default() },
            saves: Saves::default(),
            shard_lengths: ShardLengths::default(),
            owners: HashMap::new(),
            shares_updates: false,
            forecast: Forecast::default(),
            origin: if is_newcomer { Origin::Newcomer } else { Origin::Founder },
        }
    }

    /// A replica of `model` that has come as far as this one. It keeps the optimizer, and nothing else that
    /// belongs to a weight.
    pub(crate) fn with_model(&self, model: M, options: &TrainerOptions) -> Self {
        let model = options.precision.with_master_weights(model);
        let parameters = Parameters::of(&model);
        Self {
            statistics: parameters.statistics(&model),
            sums_of_rates: vec![0.0; parameters.slots.len()],
            model: Some(parameters.tie(model)),
            parameters,
            ema: BTreeMap::new(),
            outer: OuterState { slots: BTreeMap::new(), ..self.outer },
            forecast: Forecast::default(),
            ..self.clone()
        }
    }

    /// What is left to a rank that no longer trains.
    pub(crate) fn without_state(&self) -> Self {
        let mut left = Self { origin: Origin::Newcomer, ema: BTreeMap::new(), ..self.clone() };
        left.forget_optimizer_state();
        left.outer.slots.clear();
        left
    }

    pub(crate) fn forget_optimizer_state(&mut self) {
        self.optimizer = self.optimizer.clone().load_record(OptimizerRecord::default());
    }

    pub(crate) fn model(&self) -> &M {
        self.model.as_ref().expect(LOST)
    }

    pub(crate) fn take_model(&mut self) -> M {
        self.model.take().expect(LOST)
    }

    /// Lets `change` put other values in the model, and takes them as agreed.
    pub(crate) fn replace_model(&mut self, change: impl FnOnce(M) -> M) {
        let model = change(self.take_model());
        self.statistics = self.parameters.statistics(&model);
        self.model = Some(self.parameters.tie(model));
    }

    /// The weights, keyed by slot.
    pub(crate) fn weights(&self) -> Vec<Leaf> {
        self.parameters.leaves(self.model())
    }

    /// Puts `weights`, which may have other shapes, in their slots.
    pub(crate) fn replace_weights(&mut self, weights: Vec<Leaf>) {
        let model = self.take_model();
        self.model =
            Some(self.parameters.tie(self.parameters.replace(model, weights, |_, new| new)));
    }

    /// The flat value of each slot: a weight, or a running statistic as it was last agreed.
    pub(crate) fn values(&self) -> Vec<Tensor<1>> {
        let weights = self.weights().into_iter();
        let mut values: Vec<_> = weights.map(|(slot, leaf)| (slot, bare(leaf))).collect();
        values.extend(self.statistics.iter().cloned());
        values.sort_by_key(|(slot, _)| *slot);
        values.into_iter().map(|(_, value)| value).collect()
    }

    /// Replaces some of the [`values`](Self::values), keyed by slot.
    pub(crate) fn set_values(&mut self, mut values: Vec<(usize, Tensor<1>)>) {
        let slots = &self.parameters.slots;
        for statistic in values.extract_if(.., |(slot, _)| slots[*slot].role == Role::Statistic) {
            let at = self.statistics.partition_point(|(slot, _)| *slot < statistic.0);
            self.statistics[at] = statistic;
        }
        let model = self.take_model();
        self.model = Some(self.parameters.tie(self.parameters.set(model, &values)));
    }

    /// Takes one step of the optimizer and the schedule. `means` has, by slot, the flat gradients
    /// of the weights and the changes of the running statistics.
    pub(crate) fn update(&mut self, mut means: Vec<Option<Tensor<1>>>) {
        for (slot, agreed) in &mut self.statistics {
            if let Some(change) = means[*slot].take() {
                *agreed = agreed.clone() + change;
            }
        }
        self.step_optimizer(means);
    }

    /// Runs `update`, and undoes it if it fails. Meanwhile the old state takes memory too.
    pub(crate) fn atomically<E>(
        &mut self,
        update: impl FnOnce(&mut Self) -> Result<(), E>,
    ) -> Result<(), E> {
        let before = self.clone();
        update(self).inspect_err(|_| *self = before)
    }

    /// Puts the agreed running statistics in the model.
    pub(crate) fn restore_statistics(&mut self) {
        // Reading settles the updates that Burn holds back, which would otherwise show up later.
        let Some(model) = self.model.take() else { return };
        self.parameters.statistics(&model);
        self.model = Some(self.parameters.set(model, &self.statistics));
    }
}

const LOST: &str = "the model was lost to an earlier panic in the optimizer";
