//! Finds out whether the ranks' copies of a weight have drifted apart.
//!
//! Each rank names its tensors by a key, which says what region of what parameter it is. So the same
//! comparison serves every strategy: ranks that have the same key must have the same value.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::iter::zip;

use burn::Tensor;
use burn::module::Module;
use burn::tensor::Slice;
use burnring_core::{CommError, CommResult, ErrorKind, Rank, RankList};
use burnring_group::{Payload, ProcessGroup};
use burnring_ir::TensorError;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3DefaultBuilder, xxh3_64};

use super::Replica;
use crate::copies::Copies;
use crate::flat::{joined, read_together};
use crate::optimizer_probe::OptimizerProbe;
use crate::outcome::agreed;
use crate::parameters::{Role, Slot};
use crate::placement::holdings;

/// How many values of each tensor the regular comparison looks at.
const SAMPLES: usize = 8;

impl<M: Module> Replica<M> {
    /// Compares what the ranks' optimizers do. Where each updates a part of the model for all, other
    /// settings leave no copies that differ. Ranks for which that is not so have `is_needed` off.
    pub(crate) fn compare_optimizers(
        &self,
        group: &ProcessGroup,
        is_needed: bool,
    ) -> CommResult<()> {
        let Self { optimizer, parameters, .. } = self;
        let is_tried = |&slot: &usize| is_needed && parameters.slots[slot].role == Role::Weight;
        let slots: Vec<_> = (0..parameters.slots.len()).filter(is_tried).collect();
        let probe = OptimizerProbe { optimizer, model: self.model(), parameters, slots: &slots };
        let results = agreed(group, probe.first_values(1.0, 1.0))?;

        let tolerance = if self.shares_updates || self.outer.is_used { 5e-4 } else { 2e-6 };
        let own = self.by_name(zip(slots, results));
        self.compare(group, own, |a, b| are_within(tolerance, a, b))?.map_or(Ok(()), |it| {
            Err(it.error("the optimizer of", "differs", "Give all ranks the same settings"))
        })
    }

    /// One value on the device, which is above 0 if this rank's `copies` differ from their first holders'.
    /// It looks at a few values of each, which are others in each step. Every rank must call it.
    pub(crate) fn sample_drift(
        &self,
        copies: &Copies,
    ) -> CommResult<Result<Option<Tensor<1>>, TensorError>> {
        let sample = |(values, slot): (Tensor<1>, &Slot)| {
            let (len, count) = (slot.own.len(), slot.own.len().min(SAMPLES));
            let stride = len.checked_div(count)?;
            let span = stride * (count - 1) + 1;
            let start =
                slot.own.start + (key(&self.progress.turns) % (len - span + 1) as u64) as usize;
            let slice = Slice::new(start as isize, Some((start + span) as isize), stride as isize);
            Some(values.slice(slice))
        };
        let samples: Vec<_> = zip(self.values(), &self.parameters.slots).map(sample).collect();
        Ok(copies.of_first_holders(|slot| samples[slot].clone())?.map(|firsts| {
            let own =
                joined(firsts.iter().filter_map(|(slot, _)| samples[*slot].clone()).collect());
            let firsts = joined(firsts.into_iter().map(|(_, first)| first).collect());
            Some(own?.not_equal(firsts?).any().float())
        }))
    }

    /// Refuses learning rates that have differed, and names the copies that differ if any rank `has_drift`.
    pub(crate) fn compare_replicas(&self, group: &ProcessGroup, has_drift: bool) -> CommResult<()> {
        // Where each rank updates only its own rows, other rates leave no copies that differ.
        let rates = self.by_name(self.sums_of_rates.iter().copied().enumerate());
        let base = rates.first().map(|(_, (slot, _))| (key(&()), (*slot, self.sum_of_base_rates)));
        let rates = rates.into_iter().chain(base).collect();
        if let Some(it) = self.compare(group, rates, |a, b| are_within(1e-9 * a.abs(), a, b))? {
            let advice = "Give all ranks the same schedule";
            return Err(it.error("the learning rate of", "has differed", advice));
        }
        if !has_drift {
            return Ok(());
        }
        let digest = |values: Tensor<1>| Ok(xxh3_64(values.into_host()?.0.as_bytes()));
        self.compare_digests(group, agreed(group, self.values().into_iter().map(digest).collect())?)
    }

    /// Refuses copies of a gradient that the program has changed differently, by the sums of their `squares`.
    pub(crate) fn compare_gradients(
        &self,
        group: &ProcessGroup,
        squares: Vec<(usize, f64)>,
    ) -> CommResult<()> {
        let own = squares.into_iter().map(|it| (key(&self.parameters.stepped[it.0]), it)).collect();
        self.compare(group, own, |a, b| are_within(1e-3 * a, a, b))?.map_or(Ok(()), |it| {
            Err(it.error(
                "the gradient of",
                "differs",
                "Have before_update change it alike on all ranks",
            ))
        })
    }

    /// Checks a model that the caller is about to use, since its batches have run out.
    pub(crate) fn check_at_end(&self, group: &ProcessGroup, copies: &Copies) -> CommResult<()> {
        let drift =
            self.sample_drift(copies)?.and_then(|it| read_together(|| [Vec::from_iter(it)]));
        let [own] = agreed(group, self.check_finite().and_then(|()| Ok(drift?)))?;
        let has_drift = group.all_gather_object(&own.iter().any(|&drift| drift > 0.0))?;
        self.compare_replicas(group, has_drift.contains(&true))
    }

    /// Refuses to save copies that differ in any bit, or weights that an update has ruined.
    pub(crate) fn check_before_saving(&self, group: &ProcessGroup) -> CommResult<()> {
        agreed(group, self.check_finite())?;
        self.compare_replicas(group, group.world_size() > 1)
    }

    fn check_finite(&self) -> CommResult<()> {
        let values = self.values();
        let sum = |(values, slot): (Tensor<1>, &Slot)| values.cast(slot.dtype).sum();
        let [sums] = read_together(|| [zip(values, &self.parameters.slots).map(sum).collect()])?;
        // A mask may hold minus infinity on purpose.
        let Some(slot) = sums.iter().position(|sum| sum.is_nan() || *sum == f64::INFINITY) else {
            return Ok(());
        };
        let message = format!(
            "`{}` is NaN or infinite. Check the learning rate and the optimizer's settings, and \
             resume from an earlier checkpoint",
            self.parameters.stepped[slot].name
        );
        Err(CommError::new(ErrorKind::InvalidCall, message))
    }

    fn compare_digests(&self, group: &ProcessGroup, digests: Vec<u64>) -> CommResult<()> {
        let holdings = holdings(self.model());
        // Under ZeRO a rank holds more than it updates, and a stage may have its own name for a tie.
        let held = zip(&self.parameters.stepped, &self.parameters.slots);
        let keys = held.map(|(it, slot)| key(&(&it.name, &holdings[slot.position].region)));
        let own = zip(keys, digests.into_iter().enumerate()).collect();
        self.compare(group, own, |a, b| a == b)?.map_or(Ok(()), |it| {
            let advice = "Give all ranks the same optimizer settings. If they have them, their \
                          devices round differently: set `TrainerOptions::share_updates(true)`";
            Err(it.error("the copies of", "have drifted apart", advice))
        })
    }

    /// Gives values of slots the same key on all ranks that hold any part of their parameter.
    fn by_name<T>(&self, values: impl Iterator<Item = (usize, T)>) -> Vec<Entry<T>> {
        values.map(|it| (key(&self.parameters.stepped[it.0].name), it)).collect()
    }

    /// Gives all ranks the first entry on which those that have its key do not `agree`.
    fn compare<T: Copy + Serialize + DeserializeOwned>(
        &self,
        group: &ProcessGroup,
        own: Vec<Entry<T>>,
        agree: impl Fn(T, T) -> bool,
    ) -> CommResult<Option<Difference>> {
        let entries = Vec::from_iter(own.iter().map(|&(key, (_, value))| (key, value)));
        let all = group.all_gather_object(&(self.origin, entries))?;
        let mut holders: HashMap<u64, Vec<(Rank, T)>> = HashMap::new();
        for (rank, (_, entries)) in all.iter().enumerate() {
            for &(key, value) in entries {
                holders.entry(key).or_default().push((rank, value));
            }
        }
        let differ = |key: &u64| holders[key].iter().any(|it| !agree(holders[key][0].1, it.1));
        if !holders.keys().any(differ) {
            return Ok(None);
        }
        // Only a holder knows the name.
        let first = own.iter().find(|(key, _)| differ(key)).and_then(|(key, (slot, _))| {
            let sides = |value: T| -> (Vec<_>, Vec<_>) {
                holders[key].iter().copied().partition(|(_, other)| agree(value, *other))
            };
            // Newcomers cannot outvote the job.
            let weight = |(rank, value): &&(Rank, T)| (all[*rank].0, sides(*value).0.len());
            let (usual, odd) = sides(holders[key].iter().rev().max_by_key(weight)?.1);
            let [usual, odd] = [usual, odd].map(|side| side.iter().map(|it| it.0).collect());
            Some(Difference { name: self.parameters.stepped[*slot].name.clone(), usual, odd })
        });
        Ok(group.all_gather_object(&first)?.into_iter().flatten().next())
    }
}

/// A key, and a slot with its value.
type Entry<T> = (u64, (usize, T));

#[derive(Serialize, Deserialize)]
struct Difference {
    name: String,
    usual: Vec<Rank>,
    odd: Vec<Rank>,
}

impl Difference {
    fn error(self, subject: &str, verb: &str, advice: &str) -> CommError {
        let (name, usual, odd) = (self.name, RankList(&self.usual), RankList(&self.odd));
        let message = format!("{subject} `{name}` {verb} between {usual} and {odd}. {advice}");
        CommError::new(ErrorKind::Mismatch, message).about(self.odd)
    }
}

fn are_within(tolerance: f64, a: f64, b: f64) -> bool {
    a.to_bits() == b.to_bits() || (a - b).abs() <= tolerance
}

fn key(subject: &impl Hash) -> u64 {
    Xxh3DefaultBuilder.hash_one(subject)
}
