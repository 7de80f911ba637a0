//! The loop around the step, which keeps training going while ranks come and go.
//!
//! All ranks go through the same *turns*: steps, and the caller's work between them. A turn ends in
//! a collective, which no rank finishes before all have begun it. So when one fails, a survivor is
//! at most one turn behind another. It copies the state of one that is ahead, which finishes its
//! turn. The others try theirs again.
//!
//! Newcomers are let in only at the start of a step, which is where their own program first gets to.

use burn::module::Module;
use burnring_core::{CommError, CommResult, Counters, ErrorKind};
use burnring_ir::Handle;
use parking_lot::Mutex;

use super::Trainer;
use crate::accumulator::Accumulator;
use crate::reducer::StepRequests;
use crate::step::{Needs, StepState, step};
use crate::{Batches, Step};

impl<M: Module> Trainer<M> {
    /// Tries until `attempt` passes here, or turns out to have passed on another rank.
    pub(super) fn take_turn(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> CommResult<()>,
    ) -> CommResult<()> {
        let turn = self.replica.progress.turns;
        while self.replica.progress.turns == turn {
            match attempt(self) {
                Ok(()) => self.replica.progress.turns += 1,
                Err(error) if self.membership.can_recover_from(&error) => {
                    // Shrinking ends only the caller's group, and a survivor may be waiting in this one.
                    self.parallelism.groups.whole.abort(&error);
                    self.parallelism = self.membership.shrink(error, &mut self.replica)?;
                }
                Err(error) => return Err(error),
            }
        }
        self.membership.finish_turn();
        Ok(())
    }

    /// [`step`](Self::step) with a `schedule` of its own. Each batch is loaded as up to `micro_batches`, and
    /// `prepare` counts as a part of that.
    pub(super) fn step_with<B: Send + 'static, P>(
        &mut self,
        batches: &mut Batches<B>,
        micro_batches: usize,
        mut prepare: impl FnMut(Vec<B>) -> P,
        mut schedule: impl FnMut(&M, P, &mut Accumulator) -> CommResult<f64>,
    ) -> CommResult<Option<Step>> {
        if self.membership.is_newcomer {
            batches.position = self.replica.progress.position;
        } else if self.awaits_batches && batches.position < self.replica.progress.position {
            let message =
                "this trainer was resumed, and its batches were not. Call `resume_batches`";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        (self.replica.progress.position, self.awaits_batches) = (batches.position, false);
        self.replica.shard_lengths = batches.shard_lengths();
        batches.follow(self.replica.progress.data_order);
        self.replica.progress.data_order = Some(batches.data_order());
        let step = self.step_in_turn(|trainer| {
            trainer.assemble(batches)?;
            // A stop that comes with the last step leaves nothing to resume.
            trainer.replica.progress.is_preempted &= !batches.is_exhausted();
            let own = (!trainer.is_preempted()).then(|| batches.own_part(micro_batches));
            trainer.attempt(own.into_iter().flatten().map(|it| it.map(&mut prepare)), &mut schedule)
        })?;
        if step.is_none() && !self.is_preempted() {
            batches.check_end()?;
        }
        Ok(step.inspect(|step| batches.position = step.number))
    }

    /// [`step_on`](Self::step_on) with a `schedule` of its own.
    pub(super) fn step_on_with<B>(
        &mut self,
        batches: impl IntoIterator<Item: Into<Handle<B>>>,
        mut schedule: impl FnMut(&M, B, &mut Accumulator) -> CommResult<f64>,
    ) -> CommResult<Option<Step>> {
        if self.group().min_ranks().is_some() {
            let message = "step_on cannot divide its batches anew when ranks come or go. Use `step` \
                           with a DistributedSampler, or run without --min-ranks";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        self.replica.progress.data_order = None;
        let mut own = (!self.is_preempted()).then(|| batches.into_iter().map(Into::into));
        self.step_in_turn(|trainer| {
            trainer.attempt(own.take().into_iter().flatten(), &mut schedule)
        })
    }

    fn step_in_turn(
        &mut self,
        attempt: impl FnMut(&mut Self) -> CommResult<()>,
    ) -> CommResult<Option<Step>> {
        let number = self.replica.progress.position + 1;
        let (outcome, counters) = Counters::during(|| self.take_turn(attempt));
        outcome.map_err(|error| error.context(format_args!("training step {number}")))?;
        self.streams().seed_between_steps();
        Ok(self.replica.progress.last_step.clone().map(|step| Step { counters, ..step }))
    }

    fn attempt<B>(
        &mut self,
        batches: impl Iterator<Item = Handle<B>>,
        schedule: impl FnMut(&M, B, &mut Accumulator) -> CommResult<f64>,
    ) -> CommResult<()> {
        let Self { replica, parallelism, membership, hook, is_logged, .. } = self;
        let (options, own_requests) = (&membership.options, &|| membership.requests());
        let (requests, hook) = (StepRequests::default(), hook.as_mut().map(Mutex::get_mut));
        let norm = options.clip_norm.is_some() || *is_logged || hook.is_some();
        let needs = Needs { norm, hook: hook.is_some() };
        let mut state =
            StepState { replica, parallelism, options, own_requests, requests, hook, needs };
        state.replica.progress.last_step = step(&mut state, batches, schedule)?;
        membership.newcomers_wait = state.requests.admit;
        Ok(())
    }

    /// Before a step: lets newcomers in, and sees that there are enough ranks with the same data.
    fn assemble<B: Send + 'static>(&mut self, batches: &mut Batches<B>) -> CommResult<()> {
        loop {
            if batches.compared_in != Some(self.membership.generation) {
                let divided = batches.divide_on(&self.parallelism.groups);
                divided.map_err(|error| self.membership.blame_newcomer(error))?;
                batches.compared_in = Some(self.membership.generation);
            }
            let Some(min_ranks) = self.group().min_ranks() else { return Ok(()) };
            if batches.is_exhausted() || self.is_preempted() {
                return Ok(());
            } else if self.membership.newcomers_wait {
                self.parallelism = self.membership.grow(&mut self.replica)?;
            } else if self.group().world_size() < min_ranks {
                let requests =
                    self.membership.await_requests(&self.parallelism.groups.whole, min_ranks)?;
                // Should only some ranks hear of a stop, they are the ones to copy from.
                self.replica.progress.is_preempted = requests.stop;
                self.membership.newcomers_wait = requests.admit;
            } else {
                return Ok(());
            }
        }
    }
}
