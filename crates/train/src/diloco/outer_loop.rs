//! What the replicas do between their own steps.
//!
//! A replica's *pseudo-gradient* is the global weights less its own. When a fragment's turn comes, each replica
//! sends its own to all others. Some steps later all work out the same mean, step the outer optimizer, and put the
//! new global weights under what they have learned since sending.

use std::collections::{HashMap, VecDeque};
use std::iter::zip;
use std::sync::Arc;

use burn::Tensor;
use burn::module::Module;
use burn::tensor::{DType, TensorData};
use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp};
use burnring_group::{Payload, Pending, ProcessGroup};
use bytemuck::cast_slice;
use xxhash_rust::xxh3::xxh3_64;

use super::fragments;
use super::quantize::{decode, encode};
use crate::parameters::Role;
use crate::reducer::StepRequests;
use crate::replica::{OuterSlot, Replica};
use crate::waits::timed;
use crate::{Diloco, Step, flat};

pub(crate) struct OuterLoop {
    options: Diloco,
    /// The ranks that have this one's place in each replica.
    across: ProcessGroup,
    /// The slots of each.
    fragments: Vec<Vec<usize>>,
    /// `None` until this replica has taken a step from the state that it was given.
    run: Option<Run>,
    /// Whether all replicas are known to have the same weights.
    is_averaged: bool,
}

#[derive(Default)]
struct Run {
    /// After how many updates the fragments were last seen to.
    advanced_to: u64,
    /// By fragment, how many samples this replica has learned from since it last sent that.
    samples: Vec<f64>,
    /// Those of each step whose loss is still this replica's own.
    samples_of_losses: Vec<f64>,
    /// By slot, what quantisation has left out so far.
    residuals: HashMap<usize, Vec<f32>>,
    under_way: VecDeque<Exchange>,
    /// What this replica has requested. The others hear of it with the next fragment.
    requests: StepRequests,
}

struct Exchange {
    fragment: usize,
    kind: Kind,
    /// After how many updates it is waited for.
    due: u64,
    /// This replica's values of each slot when it left.
    sent: Vec<Vec<f32>>,
    messages: Pending<Vec<Vec<u8>>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    OuterStep,
    /// Gives all replicas the mean of their weights. The global ones stay, so it does not disturb the outer optimizer.
    Average,
}

impl OuterLoop {
    /// Every rank must call it, with the ranks of its own replica and those across the replicas.
    pub(crate) fn new<M: Module>(
        options: Diloco,
        (within, across): (&ProcessGroup, ProcessGroup),
        replica: &mut Replica<M>,
    ) -> CommResult<Self> {
        let parameters = &replica.parameters;
        let fragments = fragments::deal(within, parameters, options.fragment_count() as usize)?;
        if let Some(slot) = parameters.slots.iter().position(|slot| slot.dtype == DType::F64) {
            let name = &parameters.stepped[slot].name;
            let message = format!("`{name}` is f64, and DiLoCo's outer optimizer works in f32");
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        replica.outer.replica = across.rank();
        Ok(Self { options, across, fragments, run: None, is_averaged: true })
    }

    /// Forgets the steps so far, for replicas that have all loaded one checkpoint.
    pub(crate) fn restart(&mut self) {
        (self.run, self.is_averaged) = (None, true);
    }

    /// Goes on with replicas that have kept or copied their own weights. A lost rank may have kept some from an
    /// outer step that others took, so all take the first one's outer state where theirs differ.
    pub(crate) fn reconcile<M: Module>(&mut self, replica: &mut Replica<M>) -> CommResult<()> {
        self.is_averaged = false;
        self.begin(replica)?;
        let digest =
            |slot: &OuterSlot| [&slot.weights, &slot.momentum].map(|it| xxh3_64(cast_slice(it)));
        let all = self
            .across
            .all_gather_object(&Vec::from_iter(replica.outer.slots.values().map(digest)))?;
        for (index, slot) in replica.outer.slots.values_mut().enumerate() {
            if all.iter().any(|digests| digests[index] != all[0][index]) {
                slot.weights = self.across.broadcast(slot.weights.to_vec(), 0)?.into();
                slot.momentum = self.across.broadcast(slot.momentum.to_vec(), 0)?.into();
            }
        }
        Ok(())
    }

    /// Whether the replicas wait for each other anyway after this many `updates`.
    pub(crate) fn meets_after(&self, updates: u64) -> bool {
        let sent_after = updates.saturating_sub(self.options.steps_of_overlap());
        self.options.fragment_after(sent_after).is_some()
    }

    /// Sends and takes in the fragments that are due before the next step. Returns what any replica has requested.
    pub(crate) fn advance<M: Module>(
        &mut self,
        replica: &mut Replica<M>,
    ) -> CommResult<StepRequests> {
        let (updates, options) = (replica.progress.updates(), self.options);
        if std::mem::replace(&mut self.begin(replica)?.advanced_to, updates) == updates {
            return Ok(StepRequests::default());
        }
        if let Some(fragment) = options.fragment_after(updates) {
            self.send(replica, fragment, Kind::OuterStep, updates + options.steps_of_overlap())?;
        }
        self.receive(replica, updates)
    }

    /// Notes a `step` of this replica. One that was skipped counts as an update that changes nothing, so that all
    /// replicas keep one count and one schedule.
    pub(crate) fn note<M: Module>(
        &mut self,
        replica: &mut Replica<M>,
        step: &Step,
        requests: StepRequests,
    ) {
        if step.skipped.is_some() {
            replica.update(vec![None; replica.parameters.slots.len()]);
            replica.progress.losses.push(f64::NAN);
        }
        let run = self.run.as_mut().expect("a step comes after `advance`");
        run.samples.iter_mut().for_each(|samples| *samples += step.samples as f64);
        run.samples_of_losses.push(step.samples as f64);
        (run.requests, self.is_averaged) = (run.requests.or(requests), false);
    }

    /// Gives all replicas the same weights and losses. Returns what any has requested.
    pub(crate) fn average<M: Module>(
        &mut self,
        replica: &mut Replica<M>,
    ) -> CommResult<StepRequests> {
        if self.is_averaged {
            return Ok(StepRequests::default());
        }
        let requests = self.advance(replica)?.or(self.receive(replica, u64::MAX)?);
        for fragment in 0..self.fragments.len() {
            self.send(replica, fragment, Kind::Average, 0)?;
        }
        let requests = requests.or(self.receive(replica, 0)?);

        let samples = std::mem::take(&mut self.begin(replica)?.samples_of_losses);
        let first = replica.progress.losses.len() - samples.len();
        let losses = &mut replica.progress.losses[first..];
        let terms = zip(&*losses, samples)
            .flat_map(|(loss, it)| [if it > 0.0 { loss * it } else { 0.0 }, it]);
        let sums = timed(|| self.across.all_reduce(Vec::from_iter(terms), ReduceOp::Sum))?;
        zip(losses, sums.as_chunks().0).for_each(|(loss, [sum, samples])| *loss = sum / samples);
        self.is_averaged = true;
        Ok(requests)
    }

    /// Where there are no global weights yet, they are the present ones.
    fn begin<M: Module>(&mut self, replica: &mut Replica<M>) -> CommResult<&mut Run> {
        if self.run.is_none() {
            let mut slots = self.fragments.concat();
            slots.retain(|slot| !replica.outer.slots.contains_key(slot));
            for (slot, weights) in zip(&slots, read(replica, &slots)?) {
                let momentum = vec![0.0; weights.len()].into();
                replica.outer.slots.insert(*slot, OuterSlot { momentum, weights: weights.into() });
            }
        }
        let (advanced_to, count) = (replica.progress.updates(), self.fragments.len());
        Ok(self.run.get_or_insert_with(|| Run {
            advanced_to,
            samples: vec![0.0; count],
            ..Run::default()
        }))
    }

    fn send<M: Module>(
        &mut self,
        replica: &Replica<M>,
        fragment: usize,
        kind: Kind,
        due: u64,
    ) -> CommResult<()> {
        let run = self.run.as_mut().expect("it has begun");
        let StepRequests { stop, admit } = std::mem::take(&mut run.requests);
        let mut message = vec![stop.into(), admit.into()];
        message.extend(std::mem::take(&mut run.samples[fragment]).to_le_bytes());
        let sent = read(replica, &self.fragments[fragment])?;
        for (&slot, own) in zip(&self.fragments[fragment], &sent) {
            let bits = bits(self.options, kind, replica.parameters.slots[slot].role);
            let residual = run.residuals.entry(slot).or_insert_with(|| vec![0.0; own.len()]);
            for ((residual, global), own) in
                zip(zip(&mut *residual, &*replica.outer.slots[&slot].weights), own)
            {
                *residual += difference(*global, *own);
            }
            if !residual.iter().all(|value| value.is_finite()) {
                let name = &replica.parameters.stepped[slot].name;
                let message = format!(
                    "`{name}` has become NaN or infinite in this replica. Check the learning rate"
                );
                return Err(CommError::new(ErrorKind::InvalidCall, message));
            }
            let start = message.len();
            encode(residual, bits, &mut message);
            zip(residual, decode(&mut &message[start..], own.len(), bits))
                .for_each(|(rest, sent)| *rest -= sent);
        }
        let messages = self.across.all_gather_async(message);
        run.under_way.push_back(Exchange { fragment, kind, due, sent, messages });
        Ok(())
    }

    /// Takes in what is due after this many `updates`.
    fn receive<M: Module>(
        &mut self,
        replica: &mut Replica<M>,
        updates: u64,
    ) -> CommResult<StepRequests> {
        let (run, mut requests) =
            (self.run.as_mut().expect("it has begun"), StepRequests::default());
        while let Some(exchange) = run.under_way.pop_front_if(|it| it.due <= updates) {
            let Exchange { fragment, kind, due, sent, messages } = exchange;
            let (messages, mut parts) = (timed(|| messages.wait())?, Vec::new());
            for message in &messages {
                let (&[stop, admit, ref samples @ ..], rest) =
                    message.split_first_chunk::<10>().expect("it has a head");
                requests = requests.or(StepRequests { stop: stop > 0, admit: admit > 0 });
                parts.push((f64::from_le_bytes(*samples), rest));
            }
            let total: f64 = parts.iter().map(|(samples, _)| samples).sum();
            let share = |samples: f64| {
                if total > 0.0 { samples / total } else { 1.0 / messages.len() as f64 }
            };

            let (slots, mut updated) = (&self.fragments[fragment], Vec::new());
            for (&index, (now, sent)) in zip(slots, zip(read(replica, slots)?, sent)) {
                let (slot, mut mean) = (&replica.parameters.slots[index], vec![0.0; sent.len()]);
                for (samples, rest) in &mut parts {
                    let (theirs, share) = (
                        decode(rest, sent.len(), bits(self.options, kind, slot.role)),
                        share(*samples),
                    );
                    zip(&mut mean, theirs)
                        .for_each(|(mean, theirs)| *mean += share as f32 * theirs);
                }
                let outer = replica.outer.slots.get_mut(&index).expect("it has begun");
                let mut new = match (kind, slot.role) {
                    (Kind::OuterStep, Role::Weight) => {
                        descend(outer, &mean, self.options.outer_sgd_after(due))
                    }
                    (Kind::OuterStep, Role::Statistic) => descend(outer, &mean, [1.0, 0.0]),
                    (Kind::Average, _) => {
                        zip(&*outer.weights, mean).map(|(global, mean)| global - mean).collect()
                    }
                };
                // A running variance must stay above 0, and so keeps none of its latest change.
                if slot.role == Role::Weight {
                    let since = zip(now, sent).map(|(now, then)| difference(now, then));
                    zip(&mut new, since).for_each(|(new, since)| *new += since);
                }
                let new = TensorData::new(new, [slot.len]);
                updated.push((index, Tensor::from_data(new, (&slot.device, slot.dtype))));
            }
            replica.set_values(updated);
            replica.restore_statistics();
        }
        Ok(requests)
    }
}

/// Takes a step of SGD with Nesterov momentum, and returns the new global weights.
fn descend(outer: &mut OuterSlot, gradient: &[f32], [rate, momentum]: [f32; 2]) -> Vec<f32> {
    let state = zip(Arc::make_mut(&mut outer.weights), Arc::make_mut(&mut outer.momentum));
    for ((weight, velocity), gradient) in zip(state, gradient) {
        *velocity = momentum * *velocity + gradient;
        *weight -= rate * (gradient + momentum * *velocity);
    }
    outer.weights.to_vec()
}

fn bits(options: Diloco, kind: Kind, role: Role) -> u8 {
    match (kind, role) {
        (_, Role::Statistic) => 32,
        // Its result may be final, with no later message to make up for rounding.
        (Kind::Average, _) => options.bits.max(8),
        (Kind::OuterStep, _) => options.bits,
    }
}

/// It is 0 for a mask's infinities too.
fn difference(a: f32, b: f32) -> f32 {
    if a == b { 0.0 } else { a - b }
}

/// The values of each of `slots`, in few reads of the device.
fn read<M: Module>(replica: &Replica<M>, slots: &[usize]) -> CommResult<Vec<Vec<f32>>> {
    let (tensors, described, mut all) = (replica.values(), &replica.parameters.slots, Vec::new());
    for run in flat::runs(slots, |&slot| (described[slot].dtype, described[slot].len)) {
        let joined = flat::joined(run.iter().map(|&slot| tensors[slot].clone()).collect());
        let (data, _) = joined.expect("no run is empty").into_host()?;
        let mut values = data.iter();
        all.extend(run.iter().map(|&slot| values.by_ref().take(described[slot].len).collect()));
    }
    Ok(all)
}
