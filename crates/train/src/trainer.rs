use std::fmt;
use std::iter::Peekable;
use std::sync::Arc;
use std::time::Duration;

use burn::Tensor;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, Device, Distribution};
use burnring_core::{CommError, CommResult, ErrorKind, Rank, ReduceOp, warn};
use burnring_group::ProcessGroup;
use burnring_ir::{Handle, TensorError};
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::agreement::{Fact, agree};
use crate::backward::backward;
use crate::parameters::Parameters;
use crate::reducer::{Reducer, Tally, Totals, timed};
use crate::{Loss, Step, TrainerOptions, weights};

/// Trains one Burn module on all ranks of a group, each with its own batches.
///
/// It owns the model, the optimizer, the learning-rate schedule and the step count, and keeps them
/// the same on every rank. Each [`step`](Self::step) follows the gradient of the mean loss over the
/// samples of all ranks, as one process would with all those samples in one batch.
pub struct Trainer<M> {
    /// Private, so that the caller's collectives never fall between the buckets.
    group: ProcessGroup,
    /// Absent only while it is being replaced.
    model: Option<M>,
    optimizer: ModuleOptimizer,
    schedule: ModuleLrScheduler,
    options: TrainerOptions,
    parameters: Parameters,
    /// The running statistics as the ranks last agreed on them, by slot.
    statistics: Vec<(usize, Tensor<1>)>,
    /// Shared with the hook inside backward.
    reducer: Arc<Mutex<Reducer>>,
    steps: u64,
    skipped_in_a_row: u64,
}

impl<M: Module> Trainer<M> {
    /// Starts training with the default [`TrainerOptions`]. Every rank of `group` must call it.
    ///
    /// `model` is on an autodiff device, and takes rank 0's weights. `schedule` is a constant
    /// learning rate or any of Burn's schedulers. The model's devices are seeded anew from their
    /// own generator and the rank, so ranks that had the same seed draw different dropout masks,
    /// and the same ones in every run.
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

    /// Learns from `batches` on all ranks together. Every rank must call it.
    ///
    /// `batches` is this rank's part of one step, and may differ in length between ranks: pass
    /// `iterator.next()` for one batch, or `iterator.by_ref().take(n)` to accumulate gradients over
    /// `n`. An item is a `Result`, as Burn's data loaders yield, or a [`Handle`]. `forward`
    /// computes the loss of one batch.
    ///
    /// Returns `None` when no rank has a batch. Until then a rank that has run out takes part
    /// with no samples. If a batch on any rank is an error, all ranks skip the step and find the
    /// cause in [`Step::skipped`].
    ///
    /// # Errors
    ///
    /// If communication fails, or more than [`TrainerOptions::max_skipped_steps`] steps in a row
    /// are skipped. The model keeps the weights of the last step that this rank finished.
    pub fn step<B>(
        &mut self,
        batches: impl IntoIterator<Item: Into<Handle<B>>>,
        forward: impl FnMut(&M, B) -> Loss,
    ) -> CommResult<Option<Step>> {
        let number = self.steps + 1;
        let step = self.try_step(batches.into_iter().map(Into::into).peekable(), forward);
        // Whatever became of the step, no rank keeps statistics of its own.
        let model = self.model.take().expect(LOST);
        self.model = Some(self.parameters.set_statistics(model, &self.statistics));
        step.map_err(|error| error.context(format_args!("training step {number}")))
    }

    /// The model with the latest weights. Call `valid()` on it for evaluation.
    pub fn model(&self) -> &M {
        self.model.as_ref().expect(LOST)
    }

    /// Ends training and returns the model.
    pub fn into_model(self) -> M {
        self.model.expect(LOST)
    }

    /// How many steps have updated the weights. Skipped steps do not count.
    pub fn steps(&self) -> u64 {
        self.steps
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
        let group = group.duplicate()?;
        let mut parameters = Parameters::of(&model);
        let mut facts = std::mem::take(&mut parameters.facts);
        facts.extend(options.facts());
        facts.push(Fact::new("the first learning rate", schedule.clone().step().base()));
        agree(&group, &facts)?;
        // Now that the ranks agree, these fail on all or none.
        options.check()?;
        parameters.check()?;

        let model = parameters.tie(weights::broadcast(&group, model)?);
        for device in &parameters.devices {
            seed_by_rank(device, group.rank())?;
        }
        let reducer = Reducer::new(group.clone(), parameters.slots.clone(), options.bucket_bytes);
        Ok(Self {
            statistics: parameters.statistics(&model),
            reducer: Arc::new(Mutex::new(reducer)),
            model: Some(model),
            steps: 0,
            skipped_in_a_row: 0,
            group,
            optimizer,
            schedule,
            options,
            parameters,
        })
    }

    fn try_step<B>(
        &mut self,
        mut batches: Peekable<impl Iterator<Item = Handle<B>>>,
        forward: impl FnMut(&M, B) -> Loss,
    ) -> CommResult<Option<Step>> {
        let has_batch = batches.peek().is_some();
        let busy_ranks = self.group.all_reduce_async(vec![u32::from(has_batch)], ReduceOp::Sum);
        self.reducer.lock().begin_step();
        let tally = self.accumulate(&mut batches, forward);
        self.add_statistics(tally.as_ref().map_or(0.0, |tally| tally.samples));
        if tally.is_err() {
            // The next step must start where the other ranks' does. Burn's loaders can repeat an
            // error for ever, so only a known number of batches is dropped.
            let rest = batches.size_hint().1.unwrap_or(0);
            batches.take(rest).for_each(drop);
        }

        let mut waited = Duration::ZERO;
        if timed(&mut waited, || busy_ranks.wait())? == [0] {
            return Ok(None);
        }
        let totals = self.reducer.lock().finish(tally, &mut waited)?;
        let step = match totals {
            Ok(totals) if totals.tally.samples > 0.0 => self.apply(totals, waited),
            Ok(_) => self.skip(TensorError::new("no rank's loss counts any samples"), waited),
            Err(cause) => self.skip(cause, waited),
        };
        step.map(Some)
    }

    /// Runs forward and backward on this rank's batches, and hands the gradients to the reducer.
    fn accumulate<B>(
        &self,
        batches: &mut Peekable<impl Iterator<Item = Handle<B>>>,
        mut forward: impl FnMut(&M, B) -> Loss,
    ) -> Result<Tally, TensorError> {
        let leaves = self.parameters.leaves(self.model());
        let mut tally = Tally::default();
        while let Some(batch) = batches.next() {
            let Loss { mean, samples } = forward(self.model(), batch.into_result()?);
            if samples == 0 {
                continue;
            }
            if batches.peek().is_none() {
                self.reducer.lock().begin_final_pass();
            }
            // Weighting the gradients, and not the loss, keeps half floats in their range.
            let (reducer, weight) = (self.reducer.clone(), samples as f64);
            backward(mean.clone(), &leaves, move |slot, gradient| {
                reducer.lock().add(slot, gradient, weight);
            });
            tally.loss += weight * Handle::from(mean.try_into_scalar::<f64>()).into_result()?;
            tally.samples += weight;
        }
        Ok(tally)
    }

    /// Hands the reducer the change in the running statistics. Averaging the change, and not the
    /// value, leaves a frozen layer's statistics exactly as they are.
    fn add_statistics(&self, samples: f64) {
        // Read even with no samples: reading settles the updates that Burn holds back.
        let statistics = self.parameters.statistics(self.model());
        if samples > 0.0 {
            for ((slot, own), (_, agreed)) in statistics.into_iter().zip(&self.statistics) {
                self.reducer.lock().add(slot, own - agreed.clone(), samples);
            }
        }
    }

    fn apply(&mut self, totals: Totals, mut waited: Duration) -> CommResult<Step> {
        let Totals { tally: Tally { loss, samples }, mut sums } = totals;
        let changes: Vec<_> = self.statistics.iter().map(|(slot, _)| sums[*slot].take()).collect();

        let mut scale = samples.recip();
        let mut gradient_norm = None;
        if let Some(max_norm) = self.options.clip_norm {
            // The last bits of a sum depend on a rank's processor and thread count.
            let own = Handle::from(norm(&sums)).map(|norm| vec![norm / samples]);
            let norm = timed(&mut waited, || self.group.all_reduce(own, ReduceOp::Max))?;
            let norm = match norm.into_result() {
                Ok(norm) => norm[0],
                Err(cause) => return self.skip(cause, waited),
            };
            scale *= (max_norm / norm).min(1.0);
            gradient_norm = Some(norm);
        }

        for ((_, agreed), change) in self.statistics.iter_mut().zip(changes) {
            if let Some(change) = change {
                *agreed = agreed.clone() + change.div_scalar(samples);
            }
        }
        let gradients = sums.into_iter().map(|sum| Some(sum?.mul_scalar(scale))).collect();
        let gradients = self.parameters.shape_gradients(self.model(), gradients);
        let model = self.model.take().expect(LOST);
        let model = self.optimizer.step(self.schedule.step(), model, gradients);
        self.model = Some(self.parameters.tie(model));
        self.steps += 1;
        self.skipped_in_a_row = 0;
        let (loss, samples) = (loss / samples, samples as u64);
        Ok(Step { loss, samples, gradient_norm, skipped: None, waited })
    }

    fn skip(&mut self, cause: TensorError, waited: Duration) -> CommResult<Step> {
        self.skipped_in_a_row += 1;
        let allowed = self.options.max_skipped_steps;
        if self.skipped_in_a_row > allowed {
            let limit = format!("more than {allowed} steps in a row were skipped");
            return Err(CommError::from(cause).context(limit));
        }
        if self.group.rank() == 0 {
            warn(format_args!("all ranks skip a training step: {cause}"));
        }
        Ok(Step { loss: f64::NAN, samples: 0, gradient_norm: None, skipped: Some(cause), waited })
    }
}

impl<M> fmt::Debug for Trainer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("steps", &self.steps)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

const LOST: &str = "the model was lost to an earlier panic in the optimizer";

/// The L2 norm of all `tensors` together, read from the device once.
fn norm(tensors: &[Option<Tensor<1>>]) -> Result<f64, TensorError> {
    let squares = tensors.iter().flatten().map(|t| t.clone().square().sum().cast(DType::F32));
    let total = squares.reduce(|total, next| next.to_device(&total.device()) + total);
    let total = total.map_or(Ok(0.0), |total| total.try_into_scalar::<f64>());
    Handle::from(total).into_result().map(f64::sqrt)
}

/// Gives `device` a stream of random numbers that depends on its present one and on `rank`.
fn seed_by_rank(device: &Device, rank: Rank) -> CommResult<()> {
    let drawn = Tensor::<1>::random([8], Distribution::Default, device).try_into_data();
    let drawn = drawn.map_err(|error| CommError::new(ErrorKind::Backend, error))?;
    device.seed(xxh3_64_with_seed(drawn.as_bytes(), rank as u64));
    Ok(())
}
