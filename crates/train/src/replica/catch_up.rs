//! Copies the state of the rank that has come furthest to those that have not.

use std::collections::HashMap;
use std::fmt::Display;

use burn::Tensor;
use burn::backend::TensorMetadata;
use burn::lr_scheduler::LrSchedulerRecord;
use burn::module::Module;
use burn::tensor::Bytes;
use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use burnring_group::ProcessGroup;
use serde::{Deserialize, Serialize};

use super::burnpack::Record;
use super::{Origin, Progress, RankState, Replica};
use crate::outcome::confirm_queued;
use crate::parameters::Slot;
use crate::weights::Weights;

#[derive(Serialize, Deserialize)]
struct Header {
    progress: Progress,
    /// The sender's `ParamId`s, by position.
    ids: Vec<u64>,
    /// The slots that have a moving average.
    averaged: Vec<usize>,
    /// For newcomers. The other ranks keep their own.
    user_state: RankState,
}

impl<M: Module> Replica<M> {
    /// Makes all replicas of `group` the same. If it fails, this one is as it was.
    pub(crate) fn catch_up(&mut self, group: &ProcessGroup) -> CommResult<()> {
        let own = (self.origin, self.progress.turns, self.progress.is_preempted);
        let all = group.all_gather_object(&own)?;
        let best = *all.iter().max().unwrap_or(&own);
        let leader = all.iter().position(|standing| *standing == best).unwrap_or(0);
        match best.0 {
            Origin::Newcomer => {
                let message = "every rank that had the state of training was lost before this one \
                               got it. Start the job anew";
                Err(CommError::new(ErrorKind::TooFewRanks, message))
            }
            Origin::Rebuilt => Ok(()),
            Origin::Job if all.iter().all(|standing| *standing == best) => Ok(()),
            origin => self.copy_from(group, leader, origin == Origin::Founder || own < best),
        }
    }

    /// Refuses an optimizer whose state would not survive a copy, now and not at the first loss.
    pub(crate) fn check_copyable(&self) -> CommResult<()> {
        let weights = self.parameters.leaves(self.model());
        if self.check_loadable(weights.iter().map(|(_, leaf)| leaf.dtype())).is_ok() {
            return Ok(());
        }
        // Only a step shows which weights the optimizer keeps state for.
        let zeros = |slot: &Slot| Some(Tensor::zeros([slot.len], (&slot.device, slot.dtype)));
        let zeros = self.parameters.slots.iter().map(zeros).collect();
        let zeros = self.parameters.shape_gradients(self.model(), zeros);
        let mut optimizer = self.optimizer.clone();
        optimizer.step(0.0, self.model().clone(), zeros);
        let record = Record::from_bytes(optimizer.into_bytes().map_err(unusable)?);
        let state = record.map_err(unusable)?.tensors;
        let loadable = self.check_loadable(state.iter().map(|(_, data)| data.dtype()));
        loadable.map_err(|error| error.context("an elastic job must copy the optimizer's state"))
    }

    /// Gives each rank that `is_behind` the state of `leader`, except for shards.
    pub(crate) fn copy_from(
        &mut self,
        group: &ProcessGroup,
        leader: Rank,
        is_behind: bool,
    ) -> CommResult<()> {
        let leads = group.rank() == leader;
        let ids = &self.parameters.ids;
        let header = leads.then(|| Header {
            progress: self.progress.clone(),
            ids: ids.clone(),
            averaged: self.ema.keys().copied().collect(),
            user_state: self.user_state.for_newcomer(),
        });
        let header = group.broadcast_object(header.as_ref(), leader)?;
        let release = |error: &CommError| group.abort(error);
        let optimizer = leads.then(|| self.optimizer.into_bytes()).transpose().map_err(unusable);
        let optimizer = broadcast_bytes(group, optimizer.inspect_err(release)?, leader)?;
        let schedule = leads.then(|| self.schedule.to_record().into_bytes()).transpose();
        let schedule = schedule.map_err(unusable).inspect_err(release)?;
        let schedule = broadcast_bytes(group, schedule, leader)?;
        let weights = Weights::broadcast(group, self.model(), leader)?;
        // They may be more precise than the model's copy.
        let statistics = self.statistics.iter().cloned();
        let statistics = statistics.map(|(slot, own)| Ok((slot, group.broadcast(own, leader)?)));
        let statistics = statistics.collect::<CommResult<_>>()?;
        let average = |&index: &usize| {
            let Slot { len, device, dtype, .. } = &self.parameters.slots[index];
            let own = self.ema.get(&index).cloned();
            let own = own.unwrap_or_else(|| Tensor::zeros([*len], (device, *dtype)));
            Ok((index, group.broadcast(own, leader)?))
        };
        let ema = header.averaged.iter().map(average).collect::<CommResult<_>>()?;
        confirm_queued(group)?;
        if !is_behind {
            return Ok(());
        }

        let ids = header.ids.into_iter().zip(ids.iter().copied()).collect();
        let optimizer = with_ids(Record::from_bytes(optimizer).map_err(unusable)?, &ids);
        self.check_loadable(optimizer.tensors.iter().map(|(_, data)| data.dtype()))?;
        let optimizer = self.optimizer_with(optimizer)?;
        let schedule = LrSchedulerRecord::from_bytes(schedule).map_err(unusable)?;
        let model = weights.load_into(self.take_model());
        self.model = Some(self.parameters.tie(model));
        (self.optimizer, self.ema) = (optimizer, ema);
        self.schedule = self.schedule.clone().load_record(schedule);
        if self.origin == Origin::Newcomer {
            self.user_state.restore(header.user_state);
        }
        (self.statistics, self.progress, self.origin) = (statistics, header.progress, Origin::Job);
        tracing::debug!(target: "burnring", leader, "copied the state of training");
        Ok(())
    }
}

fn broadcast_bytes(group: &ProcessGroup, own: Option<Bytes>, root: Rank) -> CommResult<Bytes> {
    let len = group.broadcast_object(own.as_ref().map(|bytes| bytes.len()).as_ref(), root)?;
    let mut bytes = own.unwrap_or_else(|| Bytes::from_bytes_vec(vec![0; len]));
    group.broadcast_in_place(&mut bytes[..], root)?;
    Ok(bytes)
}

/// Renames the parameters in an optimizer's record, whose keys start with a `ParamId`. The model
/// cannot take the sender's ids instead, since parameter groups may be made of its own.
fn with_ids(record: Record, ids: &HashMap<u64, u64>) -> Record {
    let own = |id: u64| ids.get(&id).copied().unwrap_or(id);
    let renamed = |key: &str| {
        let (id, field) = key.split_at(key.find('.').unwrap_or(key.len()));
        id.parse().map_or_else(|_| key.to_owned(), |id| format!("{}{field}", own(id)))
    };
    Record {
        tensors: record.tensors.into_iter().map(|(key, it)| (renamed(&key), it)).collect(),
        scalars: record.scalars.into_iter().map(|(key, it)| (renamed(&key), it)).collect(),
        paths: record.paths.into_iter().map(|(key, it)| (renamed(&key), it)).collect(),
    }
}

fn unusable(error: impl Display) -> CommError {
    let message = format!("cannot copy the state of the optimizer and the schedule: {error}");
    CommError::new(ErrorKind::Backend, message)
}
