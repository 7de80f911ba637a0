//! The loop around the step, which keeps training going while ranks come and go.
//!
//! All ranks go through the same *turns*: steps, and the caller's work between them. A turn ends in
//! a collective, which no rank finishes before all have begun it. So when one fails, a survivor is
//! at most one turn behind another. It gets the state of those that are ahead, which finishes its
//! turn. The others try theirs again.
//!
//! Newcomers are let in only at the start of a step, which is where their own program first gets to.

use burn::module::Module;
use burnring_core::{CommError, CommResult, Counters, ErrorKind};
use burnring_ir::Handle;
use parking_lot::Mutex;

use super::Trainer;
use super::membership::Turn;
use crate::accumulator::Accumulator;
use crate::diloco::OuterLoop;
use crate::outcome::let_all_hear;
use crate::reducer::StepRequests;
use crate::replica::Replica;
use crate::step::{Needs, StepState, step};
use crate::waits::{self, timed};
use crate::{Batches, Step};

impl<M: Module> Trainer<M> {
    /// [`step`](Self::step) with a `schedule` of its own. Each batch is loaded as up to `micro_batches`, and
    /// `prepare` counts as a part of that.
    pub(super) fn step_with<B: Send + 'static, P>(
        &mut self,
        batches: &mut Batches<B>,
        micro_batches: usize,
        mut prepare: impl FnMut(Vec<B>) -> P,
        mut schedule: impl FnMut(&M, P, &mut Accumulator) -> CommResult<f64>,
    ) -> CommResult<Option<Step>> {
        self.step_through(batches, |trainer, batches| {
            let own = batches.own_part(micro_batches);
            trainer.attempt(own.map(|it| it.map(&mut prepare)), &mut schedule)
        })
    }

    /// Has `attempt` take the next step of `batches`, once it is known which ranks do.
    pub(super) fn step_through<B: Send + 'static>(
        &mut self,
        batches: &mut Batches<B>,
        mut attempt: impl FnMut(&mut Self, &mut Batches<B>) -> CommResult<()>,
    ) -> CommResult<Option<Step>> {
        if self.membership.is_newcomer {
            batches.position = self.replica.progress.position;
        } else if self.awaits_batches && batches.position < self.replica.progress.position {
            return Err(refusal(
                "this trainer was resumed, and its batches were not. Call `resume_batches`",
            ));
        } else if self.parallelism.outer.is_some() && !batches.has_known_end() {
            return Err(refusal(
                "under DiLoCo the replicas must know their last step. Give the stream `steps`",
            ));
        }
        (self.replica.progress.position, self.awaits_batches) = (batches.position, false);
        self.replica.shard_lengths = batches.shard_lengths();
        batches.follow(self.replica.progress.data_order);
        self.replica.progress.data_order = Some(batches.data_order());
        let step = self.step_in_turn(|trainer| {
            trainer.assemble(batches)?;
            trainer.commit(Turn::Step, |trainer| {
                trainer.in_outer_loop(OuterLoop::advance)?;
                // A stop that comes with the last step leaves nothing to resume.
                trainer.replica.progress.is_preempted &= !batches.is_exhausted();
                let is_end = batches.is_exhausted() || trainer.is_preempted();
                if is_end {
                    trainer.in_outer_loop(OuterLoop::average)?;
                    trainer.replica.progress.is_preempted &= !batches.is_exhausted();
                }
                attempt(trainer, batches)?;
                match trainer.replica.progress.last_step {
                    None if !is_end && trainer.parallelism.outer.is_some() => Err(refusal(
                        "under DiLoCo each replica needs samples in every step, and this one has none. Raise the \
                         batch size, or its share",
                    )),
                    _ => Ok(()),
                }
            })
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
        if self.membership.is_elastic() {
            return Err(refusal(
                "step_on cannot divide its batches anew when ranks come or go. Use `step` with a \
                 DistributedSampler, or run without --min-ranks",
            ));
        } else if self.parallelism.outer.is_some() {
            return Err(refusal(
                "under DiLoCo the replicas must know their last step. Use `step` with a sampler",
            ));
        }
        self.replica.progress.data_order = None;
        let mut own = Some(batches.into_iter().map(Into::into));
        self.step_in_turn(|trainer| {
            trainer.commit(Turn::Step, |trainer| {
                trainer.attempt(own.take().into_iter().flatten(), &mut schedule)
            })
        })
    }

    /// Takes a turn for `work`, whose error means that the group has ended.
    pub(super) fn turn_between_steps(
        &mut self,
        mut work: impl FnMut(&mut Self) -> CommResult<()>,
    ) -> CommResult<()> {
        let has_recovered = self.take_turn(|trainer| {
            trainer.meet(Turn::BetweenSteps)?;
            trainer.commit(Turn::BetweenSteps, |trainer| {
                trainer.in_outer_loop(OuterLoop::average)?;
                work(trainer)
            })
        })?;
        if has_recovered { Ok(()) } else { self.confirm() }
    }

    /// One try at a step on this rank's `batches`, of which it takes none once the job is pre-empted.
    pub(super) fn attempt<B>(
        &mut self,
        batches: impl Iterator<Item = Handle<B>>,
        schedule: impl FnMut(&M, B, &mut Accumulator) -> CommResult<f64>,
    ) -> CommResult<()> {
        let batches = (!self.is_preempted()).then_some(batches).into_iter().flatten();
        let Self { replica, parallelism, membership, hook, is_logged, .. } = self;
        let (options, own_requests) = (&membership.options, &|| membership.requests());
        let (requests, hook) = (StepRequests::default(), hook.as_mut().map(Mutex::get_mut));
        let norm = options.clip_norm.is_some() || *is_logged || hook.is_some();
        let needs = Needs { norm, hook: hook.is_some() };
        let outlives_groups = membership.is_elastic() && !membership.rebuilds_model();
        let mut state = StepState {
            replica,
            parallelism,
            options,
            outlives_groups,
            own_requests,
            requests,
            hook,
            needs,
        };
        let step = step(&mut state, batches, schedule)?;
        let requests = state.requests;
        match (&step, &mut self.parallelism.outer) {
            (Some(step), Some(outer)) => outer.get_mut().note(&mut self.replica, step, requests),
            (Some(_), None) => self.grant(requests),
            (None, _) => {}
        }
        self.replica.progress.last_step = step;
        Ok(())
    }

    fn step_in_turn(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> CommResult<()>,
    ) -> CommResult<Option<Step>> {
        let number = self.replica.progress.position + 1;
        let attempt =
            |trainer: &mut Self| match trainer.membership.follow_lead(&mut trainer.replica) {
                true => Ok(()),
                false => attempt(trainer),
            };
        let ((outcome, waited), counters) =
            Counters::during(|| waits::during(|| self.take_turn(attempt)));
        let is_last =
            self.replica.progress.last_step.is_none() && self.membership.rebuilding.is_some();
        let outcome = outcome.and_then(|_| {
            if is_last && self.membership.has_groups() { self.confirm() } else { Ok(()) }
        });
        outcome.map_err(|error| error.context(format_args!("training step {number}")))?;
        self.streams().seed_between_steps();
        Ok(self.replica.progress.last_step.clone().map(|step| Step { waited, counters, ..step }))
    }

    /// Tries until `attempt` passes here, or turns out to have passed on another rank, and then says which.
    fn take_turn(
        &mut self,
        mut attempt: impl FnMut(&mut Self) -> CommResult<()>,
    ) -> CommResult<bool> {
        let has_passed_elsewhere = loop {
            let Err(error) = attempt(self) else { break false };
            // A spare that gets a place has yet to take the turn.
            let turns = (!self.membership.is_spare()).then_some(self.replica.progress.turns);
            self.recover(error)?;
            if turns.is_some_and(|turns| turns < self.replica.progress.turns) {
                break true;
            }
        };
        self.membership.finish_turn();
        Ok(has_passed_elsewhere)
    }

    /// Keeps a rank from exiting before all know that a turn has passed, or they would take it again without it.
    /// A recovery shows that too.
    fn confirm(&mut self) -> CommResult<()> {
        self.parallelism.all.whole.barrier().or_else(|error| self.recover(error))
    }

    fn recover(&mut self, error: CommError) -> CommResult<()> {
        if self.membership.can_recover_from(&error) {
            // Shrinking may end only the caller's group, and a survivor may be waiting in this one.
            self.parallelism.all.whole.abort(&error);
        }
        if let Some(parallelism) = self.membership.shrink(error, &mut self.replica)? {
            self.parallelism = parallelism;
        }
        Ok(())
    }

    /// Runs the `work` of a turn. Where a loss could leave no rank with all of a new state, it counts only once
    /// all have finished.
    fn commit(
        &mut self,
        turn: Turn,
        work: impl FnOnce(&mut Self) -> CommResult<()>,
    ) -> CommResult<()> {
        let is_of_all = turn == Turn::BetweenSteps;
        let groups = if is_of_all { &self.parallelism.all } else { &self.parallelism.groups };
        let is_divided = groups.whole.world_size() > 1 || self.replica.parameters.is_split();
        let confirming = (is_of_all || (self.membership.rebuilding.is_some() && is_divided))
            .then(|| groups.whole.clone());
        let before =
            (confirming.is_some() && self.membership.is_elastic()).then(|| self.replica.clone());

        let worked = work(self).map(|()| self.replica.progress.turns += 1);
        let outcome = worked
            .clone()
            .and_then(|()| timed(|| confirming.as_ref().map_or(Ok(()), |it| it.barrier())));
        if outcome.is_ok() {
            self.membership.commit();
        } else if let Some(before) = before {
            let after = std::mem::replace(&mut self.replica, before);
            self.replica.restore_statistics();
            if worked.is_ok() {
                self.membership.doubt(after, is_of_all);
            }
        }
        outcome
    }

    /// Under DiLoCo, runs `work` and grants what any replica has requested.
    fn in_outer_loop(
        &mut self,
        work: fn(&mut OuterLoop, &mut Replica<M>) -> CommResult<StepRequests>,
    ) -> CommResult<()> {
        let Some(outer) = &mut self.parallelism.outer else { return Ok(()) };
        work(outer.get_mut(), &mut self.replica).map(|requests| self.grant(requests))
    }

    fn grant(&mut self, StepRequests { stop, admit }: StepRequests) {
        self.replica.progress.is_preempted |= stop;
        self.membership.newcomers_wait |= admit;
    }

    /// In a job that is rebuilt, sees that this rank has a place. Says whether the ranks have changed.
    fn meet(&mut self, turn: Turn) -> CommResult<bool> {
        let updates = self.updates();
        let is_due =
            self.parallelism.outer.as_mut().is_none_or(|it| it.get_mut().meets_after(updates));
        if !self.membership.must_meet(turn, is_due) {
            return Ok(false);
        }
        let rebuilt = timed(|| self.membership.meet(turn, &mut self.replica))?;
        Ok(rebuilt.map(|parallelism| self.parallelism = parallelism).is_some())
    }

    /// Before a step: lets newcomers in, and sees that there are enough ranks with the same data.
    fn assemble<B: Send + 'static>(&mut self, batches: &mut Batches<B>) -> CommResult<()> {
        loop {
            // Training may have gone on without this rank, or back to a checkpoint.
            batches.position = self.replica.progress.position;
            if self.membership.has_groups()
                && batches.compared_in != Some(self.membership.generation)
            {
                let divided = batches.divide_on(&self.parallelism.all);
                if let (Err(error), Some(_)) = (&divided, &self.membership.rebuilding) {
                    let_all_hear(&self.parallelism.all.whole, error);
                }
                divided.map_err(|error| self.membership.blame_for_data(error))?;
                batches.compared_in = Some(self.membership.generation);
                self.membership.trust_layout();
            }
            let Some(min_ranks) = self.group().min_ranks() else { return Ok(()) };
            let turn =
                if batches.is_exhausted() || self.is_preempted() { Turn::End } else { Turn::Step };
            if self.membership.rebuilding.is_some() {
                if !self.meet(turn)? {
                    return Ok(());
                }
            } else if turn == Turn::End {
                return Ok(());
            } else if self.membership.newcomers_wait {
                self.membership.admit_newcomers()?;
                self.parallelism = self.membership.form_whole(&mut self.replica)?;
            } else if self.group().world_size() < min_ranks {
                let requests =
                    self.membership.await_requests(&self.parallelism.groups.whole, min_ranks)?;
                // Should only some ranks hear of a stop, they are the ones to copy from.
                self.grant(requests);
            } else {
                return Ok(());
            }
        }
    }
}

fn refusal(message: &str) -> CommError {
    CommError::new(ErrorKind::InvalidCall, message)
}
