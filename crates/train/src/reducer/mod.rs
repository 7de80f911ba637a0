//! Sums the slots over all ranks, starting while backward still runs.
//!
//! Every rank sends the same buckets in the same order, with zeros for what it lacks. Ranks differ
//! only in when they send, so timing never changes the result.
//!
//! Nothing says that a contribution to a gradient is its last. A bucket therefore leaves once its
//! slots have had as many as in this rank's previous step. What lands after that is *late*: after
//! backward the ranks agree on which slots have late parts, and sum those parts too.

mod buckets;
mod host;
mod narrowed;
mod packing;
mod queue;

use burn::Tensor;
use burn::tensor::DType;
use burnring_core::{CommResult, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_ir::{Handle, TensorError};
use bytemuck::cast_slice;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::flat::Weighted;
use crate::gradients::Gradients;
use crate::groups::MeshGroups;
use crate::outcome::{StepError, StepResult};
use crate::parameters::{Role, Slot, Split};
use crate::waits::timed;
use crate::{Loss, TrainerOptions};
use buckets::Bucket;
use queue::{Queue, Sums};

/// The first step shows how deep the model is, and the second is the first whose gradients are ordered by that.
const STEPS_TO_LEARN_ORDER: u8 = 2;

pub(crate) struct Reducer {
    group: ProcessGroup,
    bucket_bytes: usize,
    buckets: Vec<Bucket>,
    forecast: BucketForecast,
    queue: Queue,
    round: Round,
}

/// What earlier steps have shown of backward.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct BucketForecast {
    /// The slots in the order of backward, which is the same on all ranks.
    order: Vec<usize>,
    /// In how many steps that has been looked at.
    steps: u8,
    /// How many contributions each slot had in this rank's previous final pass.
    counts: Option<Vec<u32>>,
}

/// The state of one step.
#[derive(Default)]
struct Round {
    slots: Vec<SlotState>,
    /// Whether the step's final backward pass has begun, so that buckets may leave.
    is_final: bool,
    contributions: u64,
    /// How many buckets have been queued.
    queued: usize,
    /// How many slots at the front of the next bucket are complete.
    complete: usize,
    losses: Vec<Weighted>,
    metrics: Vec<(String, Weighted)>,
    own_sums: Vec<(usize, Tensor<1>)>,
}

#[derive(Clone, Default)]
struct SlotState {
    /// The weighted sum of the contributions that have not been sent.
    unsent: Option<Weighted>,
    /// How many contributions came in the final pass.
    count: u32,
    /// The number of the latest contribution among all of this step's, from 1.
    landed_at: Option<u64>,
}

/// What a rank wants to happen after the step. It travels in a message that is sent anyway.
#[derive(Clone, Copy, Default)]
pub(crate) struct StepRequests {
    pub(crate) stop: bool,
    pub(crate) admit: bool,
}

impl StepRequests {
    pub(crate) fn or(self, other: Self) -> Self {
        Self { stop: self.stop || other.stop, admit: self.admit || other.admit }
    }
}

/// The sums over all ranks.
pub(crate) struct Totals {
    /// This rank's own mean losses, which are still on its device, and their numbers of samples.
    pub(crate) losses: Vec<Weighted>,
    pub(crate) metrics: Vec<(String, Weighted)>,
    /// The slot and the sum of the values of each part that this rank sent, in the order of backward.
    pub(crate) own_sums: Vec<(usize, Tensor<1>)>,
    /// What any rank requests.
    pub(crate) requests: StepRequests,
    pub(crate) gradients: Gradients,
}

impl Reducer {
    pub(crate) fn new(groups: &MeshGroups, mut slots: Vec<Slot>, options: &TrainerOptions) -> Self {
        for slot in &mut slots {
            if options.bf16_gradients && slot.role == Role::Weight && slot.dtype == DType::F32 {
                slot.sent = DType::BF16;
            }
        }
        let bucket_bytes = options.bucket_bytes.unwrap_or_else(|| buckets::default_bytes(&slots));
        Self {
            group: groups.averaging.clone(),
            bucket_bytes,
            buckets: buckets::fill(&slots, 0..slots.len(), bucket_bytes),
            forecast: BucketForecast::default(),
            round: Round { slots: vec![SlotState::default(); slots.len()], ..Round::default() },
            queue: Queue::new(slots, &groups.averaging, &groups.sharding),
        }
    }

    pub(crate) fn forecast(&self) -> BucketForecast {
        self.forecast.clone()
    }

    /// Goes on with an earlier run's forecast, unless that was for other slots on any rank. Every rank
    /// must call it.
    pub(crate) fn resume(&mut self, saved: BucketForecast) -> CommResult<()> {
        let (mut sorted, slots) = (saved.order.clone(), self.queue.slots.len());
        sorted.sort_unstable();
        let fits = sorted.into_iter().eq(0..slots)
            && saved.counts.as_ref().is_none_or(|counts| counts.len() == slots);
        let own = fits.then(|| (xxh3_64(cast_slice(&saved.order)), saved.steps));
        if self.group.all_gather_object(&own)?.iter().all(|it| it.is_some() && *it == own) {
            self.forecast = saved;
            self.refill();
        }
        Ok(())
    }

    /// Forgets whatever an earlier step left behind.
    pub(crate) fn begin_step(&mut self) {
        let slots = vec![SlotState::default(); self.queue.slots.len()];
        self.round = Round { slots, ..Round::default() };
        self.queue.clear();
    }

    /// Lets buckets leave as the contributions from now on complete them.
    pub(crate) fn begin_final_pass(&mut self) {
        self.round.is_final = true;
    }

    /// Adds `weight` times `contribution` to a slot.
    pub(crate) fn add(&mut self, slot: usize, contribution: Tensor<1>, weight: f64) {
        let weighted = Weighted { tensor: contribution.cast(self.queue.slots[slot].dtype), weight };
        self.note_use(slot);
        let state = &mut self.round.slots[slot];
        state.unsent = state.unsent.take().into_iter().chain([weighted]).reduce(Weighted::plus);
        if self.round.is_final {
            state.count += 1;
            while self.next_bucket_is_complete() {
                self.queue_next_bucket();
            }
        }
    }

    /// Takes the sum of the values of this rank's `own` gradient, which a sharded block has sent itself.
    pub(crate) fn add_shard(&mut self, slot: usize, own: Tensor<1>) {
        self.note_use(slot);
        self.round.own_sums.push((slot, own));
    }

    /// Keeps `loss` for after the buckets have left.
    pub(crate) fn add_loss(&mut self, Loss { mean, samples, metrics }: Loss) {
        let weighted = || Weighted { tensor: mean.without_autodiff(), weight: samples as f64 };
        self.round.losses.extend((samples > 0).then(weighted));
        self.round.metrics.extend(metrics);
    }

    /// A slot that was given a contribution, although no bucket would carry it.
    pub(crate) fn used_shard(&self) -> Option<usize> {
        let mut slots = self.queue.slots.iter().zip(&self.round.slots);
        slots.position(|(slot, state)| slot.split == Split::Weight && state.unsent.is_some())
    }

    /// Sends what is left and returns the sums. The step is skipped if a rank has no `samples`.
    pub(crate) fn finish(
        &mut self,
        samples: Result<f64, TensorError>,
        requests: StepRequests,
    ) -> StepResult<Totals> {
        while self.round.queued < self.buckets.len() {
            self.queue_next_bucket();
        }
        self.queue.flush();
        let summary = Handle::from(samples.map(|samples| self.summary(samples, requests)));
        let summary = self.group.all_reduce_async(summary, ReduceOp::Sum);
        let arrived = self.queue.wait();
        let summary = timed(|| summary.wait());
        let samples = if let Ok(Handle::Existing(summary)) = &summary { summary[0] } else { 1.0 };
        let sums = self.queue.sums(arrived, samples.recip())?;
        let summary = summary?.into_result().map_err(StepError::Skipped)?;
        let flags: Vec<_> = summary[1..].iter().map(|&ranks| ranks > 0.0).collect();
        let (used, is_late) = flags[2..].split_at(self.queue.slots.len());
        let late = self.sum_late_parts(is_late, samples)?;

        let means = vec![None; used.len()];
        let mut gradients =
            Gradients { samples, means, used: used.to_vec(), checks: Vec::new(), failure: None };
        let sums = [sums, late].map(|sums| gradients.unless_failed(sums)).into_iter().flatten();
        sums.for_each(|(slot, sum)| gradients.add(slot, sum));
        if used.contains(&true) {
            self.learn()?;
        }
        let mut own_sums = std::mem::take(&mut self.round.own_sums);
        own_sums.sort_by_key(|(slot, _)| self.round.slots[*slot].landed_at);
        Ok(Totals {
            losses: std::mem::take(&mut self.round.losses),
            metrics: std::mem::take(&mut self.round.metrics),
            own_sums,
            requests: StepRequests { stop: flags[0], admit: flags[1] },
            gradients,
        })
    }

    /// The samples and the requests, then for each slot whether it was used, then whether it is late.
    fn summary(&self, samples: f64, requests: StepRequests) -> Vec<f64> {
        let used = self.round.slots.iter().map(|slot| slot.landed_at.is_some());
        let late = self.round.slots.iter().map(|slot| slot.unsent.is_some());
        let flags = [requests.stop, requests.admit].into_iter().chain(used).chain(late);
        [samples].into_iter().chain(flags.map(f64::from)).collect()
    }

    fn sum_late_parts(
        &mut self,
        is_late: &[bool],
        samples: f64,
    ) -> CommResult<Result<Sums, TensorError>> {
        let late = (0..is_late.len()).filter(|&slot| is_late[slot]);
        for bucket in buckets::fill(&self.queue.slots, late, self.bucket_bytes) {
            self.queue(bucket);
        }
        self.queue.flush();
        let arrived = self.queue.wait();
        self.queue.sums(arrived, samples.recip())
    }

    /// Takes this step as the forecast for the next.
    fn learn(&mut self) -> CommResult<()> {
        if self.round.is_final {
            self.forecast.counts = Some(self.round.slots.iter().map(|slot| slot.count).collect());
        }
        if self.forecast.steps < STEPS_TO_LEARN_ORDER {
            // The order of declaration is a poor guess, and one slow slot holds up all buckets
            // behind it. A slot that no rank used goes last.
            let landed_at = self.round.slots.iter().map(|slot| slot.landed_at.unwrap_or(0));
            let landed_at: Vec<u64> = landed_at.collect();
            let landed_at = timed(|| self.group.all_reduce(landed_at, ReduceOp::Max))?;
            self.forecast.order = (0..landed_at.len()).collect();
            self.forecast.order.sort_by_key(|&slot| (landed_at[slot] == 0, landed_at[slot]));
            self.forecast.steps += 1;
            self.refill();
        }
        Ok(())
    }

    fn refill(&mut self) {
        let order = self.forecast.order.iter().copied();
        self.buckets = buckets::fill(&self.queue.slots, order, self.bucket_bytes);
        tracing::debug!(target: "burnring", buckets = self.buckets.len(), "ordered gradients");
    }

    fn note_use(&mut self, slot: usize) {
        self.round.contributions += 1;
        self.round.slots[slot].landed_at = Some(self.round.contributions);
    }

    fn next_bucket_is_complete(&mut self) -> bool {
        let Round { slots, queued, complete, .. } = &mut self.round;
        let (Some(bucket), Some(expected)) = (self.buckets.get(*queued), &self.forecast.counts)
        else {
            return false;
        };
        let is_complete = |&&slot: &&usize| slots[slot].count >= expected[slot];
        *complete += bucket[*complete..].iter().take_while(is_complete).count();
        *complete == bucket.len()
    }

    fn queue_next_bucket(&mut self) {
        self.queue(self.buckets[self.round.queued].clone());
        (self.round.queued, self.round.complete) = (self.round.queued + 1, 0);
    }

    fn queue(&mut self, bucket: Bucket) {
        let parts: Vec<_> =
            bucket.iter().map(|&slot| self.round.slots[slot].unsent.take()).collect();
        let sum = |(&slot, part): (_, &Option<Weighted>)| Some((slot, part.clone()?.tensor.sum()));
        self.round.own_sums.extend(bucket.iter().zip(&parts).filter_map(sum));
        self.queue.push(bucket, parts);
    }
}

#[cfg(test)]
mod tests;
