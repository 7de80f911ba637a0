//! One attempt at one step. Until its last collective has passed, it changes nothing for good.

use std::iter::Peekable;
use std::time::Duration;

use burn::Tensor;
use burn::module::Module;
use burn::tensor::DType;
use burnring_core::{CommError, CommResult, ReduceOp, device_memory_for, warn};
use burnring_group::Payload;
use burnring_ir::{Handle, TensorError};

use super::Trainer;
use crate::backward::backward;
use crate::parameters::Role;
use crate::reducer::{Tally, Totals, Wishes, timed};
use crate::{Loss, Step};

impl<M: Module> Trainer<M> {
    /// Learns from `batches` and records the step, or records none if no rank has a batch.
    pub(super) fn learn<B>(
        &mut self,
        batches: impl Iterator<Item = Handle<B>>,
        forward: impl FnMut(&M, B) -> Loss,
    ) -> CommResult<()> {
        let step = self.try_step(batches.peekable(), forward);
        // Whatever became of the step, no rank keeps statistics of its own.
        self.replica.restore_statistics();
        let progress = &mut self.replica.progress;
        progress.last_step = step?;
        progress.position += u64::from(progress.last_step.is_some());
        Ok(())
    }

    fn try_step<B>(
        &mut self,
        mut batches: Peekable<impl Iterator<Item = Handle<B>>>,
        forward: impl FnMut(&M, B) -> Loss,
    ) -> CommResult<Option<Step>> {
        let Wishes { stop, admit } = self.wishes();
        let opening = [batches.peek().is_some(), stop, admit].map(u8::from).to_vec();
        let opening = self.private.all_reduce_async(opening, ReduceOp::Max);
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
        let opening = timed(&mut waited, || opening.wait())?;
        let [is_busy, stop, admit] = [0, 1, 2].map(|index| opening[index] > 0);
        if !is_busy {
            return Ok(None);
        }
        let totals = self.reducer.lock().finish(tally, self.wishes(), &mut waited)?;
        // The later wishes are lost with a failed batch, and batches may fail for a long time.
        let wishes = totals.as_ref().map_or(Wishes { stop, admit }, |totals| totals.wishes);
        let step = match totals {
            Ok(totals) if totals.tally.samples > 0.0 => self.apply(totals, waited)?,
            Ok(_) => self.skip(TensorError::new("no rank's loss counts any samples"), waited)?,
            Err(cause) => self.skip(cause, waited)?,
        };
        self.replica.progress.is_preempted = wishes.stop;
        self.membership.newcomers_wait = wishes.admit;
        Ok(Some(step))
    }

    /// Runs forward and backward on this rank's batches, and hands the gradients to the reducer.
    fn accumulate<B>(
        &self,
        batches: &mut Peekable<impl Iterator<Item = Handle<B>>>,
        mut forward: impl FnMut(&M, B) -> Loss,
    ) -> Result<Tally, TensorError> {
        let leaves = self.replica.parameters.leaves(self.model());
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
            tally.loss += weight * read(mean)?;
            tally.samples += weight;
        }
        Ok(tally)
    }

    /// Hands the reducer the change in the running statistics. Averaging the change, and not the
    /// value, leaves a frozen layer's statistics exactly as they are.
    fn add_statistics(&self, samples: f64) {
        // Read even with no samples: reading settles the updates that Burn holds back.
        let statistics = self.replica.parameters.statistics(self.model());
        if samples > 0.0 {
            for ((slot, own), (_, agreed)) in statistics.into_iter().zip(&self.replica.statistics) {
                self.reducer.lock().add(slot, own - agreed.clone(), samples);
            }
        }
    }

    fn apply(&mut self, totals: Totals, mut waited: Duration) -> CommResult<Step> {
        let Totals { tally: Tally { loss, samples }, mut means, .. } = totals;
        let mut gradient_norm = None;
        if let Some(max_norm) = self.options.clip_norm {
            let slots = means.iter_mut().zip(&self.replica.parameters.slots);
            let gradients: Vec<_> =
                slots.filter(|(_, slot)| slot.role == Role::Weight).map(|(mean, _)| mean).collect();
            // The last bits of a sum depend on a rank's device and thread count.
            let own = norm(gradients.iter().filter_map(|gradient| gradient.as_ref()));
            let own = Handle::from(own).map(|norm| vec![norm]);
            let norm = timed(&mut waited, || self.private.all_reduce(own, ReduceOp::Max))?;
            let norm = match norm.into_result() {
                Ok(norm) => norm[0],
                Err(cause) => return self.skip(cause, waited),
            };
            if norm > max_norm {
                for gradient in gradients {
                    *gradient = gradient.take().map(|whole| whole.mul_scalar(max_norm / norm));
                }
            }
            gradient_norm = Some(norm);
        }

        if let Err(cause) = self.replica.update_together(&self.private, means, &mut waited)? {
            return self.skip(cause, waited);
        }
        let progress = &mut self.replica.progress;
        let (number, loss, samples) = (progress.position + 1, loss / samples, samples as u64);
        progress.losses.push(loss);
        progress.skipped_in_a_row = 0;
        Ok(Step { number, loss, samples, gradient_norm, skipped: None, waited })
    }

    fn skip(&mut self, cause: TensorError, waited: Duration) -> CommResult<Step> {
        // Such a device would fail every step. An elastic job goes on once this rank has left.
        let devices = self.replica.parameters.devices.iter();
        if let Some(failure) = devices.filter_map(|it| device_memory_for(it)?.failure()).next() {
            let error = CommError::from(failure).context("this rank's device has failed for good");
            self.private.abort(&error);
            return Err(error);
        }
        let (progress, allowed) = (&mut self.replica.progress, self.options.max_skipped_steps);
        progress.skipped_in_a_row += 1;
        if progress.skipped_in_a_row > allowed {
            let limit = format!("more than {allowed} steps in a row were skipped");
            return Err(CommError::from(cause).context(limit));
        }
        if self.group.rank() == 0 {
            warn(format_args!("all ranks skip a training step: {cause}"));
        }
        let (number, skipped) = (progress.position + 1, Some(cause));
        Ok(Step { number, loss: f64::NAN, samples: 0, gradient_norm: None, skipped, waited })
    }
}

/// The L2 norm of all `tensors` together, read from the device once.
fn norm<'a>(tensors: impl Iterator<Item = &'a Tensor<1>>) -> Result<f64, TensorError> {
    let squares = tensors.map(|t| t.clone().square().sum().cast(DType::F32));
    let total = squares.reduce(|total, next| next.to_device(&total.device()) + total);
    total.map_or(Ok(0.0), read).map(f64::sqrt)
}

/// Reads one value as a collective does, which a lost device cannot hold up.
fn read(scalar: Tensor<1>) -> Result<f64, TensorError> {
    Ok(scalar.into_host()?.0.iter::<f64>().sum())
}
