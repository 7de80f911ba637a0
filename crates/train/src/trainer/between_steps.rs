//! The caller's and the checkpoints' work between steps, which ends alike on all ranks.

use std::cmp::Reverse;
use std::error::Error;
use std::path::Path;

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use burnring_ir::TensorError;

use super::Trainer;
use crate::lineage::Lineage;
use crate::outcome::ends_group;
use crate::random::draw_seed;
use crate::replica::{Replica, UserState};
use crate::unwinding::try_forward;

/// Ranks whose work makes this many more calls than another's are not going to stop.
const MAX_STRAY_CALLS: u32 = 8;

impl<M: Module> Trainer<M> {
    /// Runs `work` on all ranks between steps or after the last, to evaluate or to save. Every rank
    /// must call it, and `work` may make collective calls on [`group`](Self::group).
    ///
    /// If an elastic job loses a rank before all have finished `work`, the survivors run it again.
    /// So what it leaves to rank 0 is done at least once, whichever ranks die.
    ///
    /// # Errors
    ///
    /// If `work` fails on any rank, all get its cause, as [`ErrorKind::ErroredInput`]. Also as
    /// [`step`](Self::step) fails, and on a newcomer before its first step, since the other ranks are
    /// then waiting in that step.
    ///
    /// A collective on [`group`](Self::group) that the failed rank never reached fails at once with
    /// [`ErrorKind::Mismatch`], so pass that on with `?`. If the other ranks make 8 more calls, as
    /// they do to evaluate blocks that are sharded over that group, the group is aborted with the
    /// first cause. A rank that waits for the failed one in another group, or for a message, gets a
    /// deadlock error, and so does the failed one.
    #[track_caller]
    pub fn together<T, E>(&mut self, mut work: impl FnMut(&Self) -> Result<T, E>) -> CommResult<T>
    where
        E: Into<Box<dyn Error + Send + Sync>>,
    {
        let _line = crate::user_line::here().enter();
        self.between_steps(|trainer| {
            let own = try_forward(|| work(trainer).map_err(Into::into));
            share_outcome(trainer.group(), own.unwrap_or_else(|error| Err(error.into())))
        })?
    }

    /// Draws a new seed for the rest of the run from rank 0's device. Every rank must call it.
    ///
    /// A trainer does this when it is made, and a resumed one takes the checkpoint's seed. So call
    /// it only to let runs that start from one checkpoint draw different random numbers:
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, optim::SgdConfig, prelude::*};
    /// # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default().autodiff());
    /// # let (model, optimizer) = (LinearConfig::new(1, 1).init(&device), SgdConfig::new().init());
    /// # let mut trainer = burnring_train::Trainer::new(&group, model, optimizer, 0.1)?;
    /// device.seed(7);
    /// trainer.reseed()?;
    /// # burnring_core::CommResult::Ok(())
    /// ```
    ///
    /// A process that has just joined a running job keeps the job's seed.
    ///
    /// # Random numbers
    ///
    /// The trainer seeds the devices again for each batch, each forward pass and the time between
    /// steps, from the run's seed, the step and the rank's place. A step therefore draws the same
    /// numbers after a resume, and when an elastic job repeats it with the same ranks. A call of
    /// `device.seed` alone lasts only until the next step.
    ///
    /// | Drawn from the device | The same on | Different on |
    /// |---|---|---|
    /// | By the dataset, the batcher, the iterator of `step_on`, or the program between steps | Ranks that share a batch | Ranks along `"data"` and `"shard"` |
    /// | By the model and the loss | Ranks along `"tensor"` | All others |
    ///
    /// Between steps, a rank that draws more than another falls out of step with it, and a resumed
    /// run starts that stream again. So make a random batch inside the step, in a batcher or in a
    /// lazy iterator such as `iter::once_with`. All threads of a process share a backend's
    /// generator, so no other thread may draw from it during a step.
    #[track_caller]
    pub fn reseed(&mut self) -> CommResult<()> {
        let _line = crate::user_line::here().enter();
        if !self.membership.is_newcomer {
            let own = self.streams().devices.first().map(draw_seed);
            let all =
                self.between_steps(|trainer| trainer.parallelism.all.whole.all_gather_object(&own));
            let Some(all) = self.unless_spare(all)? else { return Ok(()) };
            self.replica.progress.seed = all.into_iter().flatten().next().unwrap_or(Ok(0))?;
        }
        self.streams().seed_between_steps();
        Ok(())
    }

    /// Like [`together`](Self::together), on the trainer's own group. `work` must fail on all ranks
    /// alike, and its error keeps its kind.
    pub(crate) fn on_replicas<T>(
        &mut self,
        mut work: impl FnMut(&ProcessGroup, &Replica<M>) -> CommResult<T>,
    ) -> CommResult<T> {
        self.between_steps(|trainer| {
            trainer.replica.forecast = trainer.parallelism.forecast();
            unless_fatal(work(&trainer.parallelism.all.whole, &trainer.replica))
        })?
    }

    pub(crate) fn replica(&self) -> &Replica<M> {
        &self.replica
    }

    /// Like [`on_replicas`](Self::on_replicas), for `load` to put an earlier run's state in this rank's replica. It
    /// returns `None` if there is none.
    pub(crate) fn restore<T>(
        &mut self,
        mut load: impl FnMut(&ProcessGroup, &mut Replica<M>) -> CommResult<Option<T>>,
    ) -> CommResult<Option<T>> {
        let loaded = self.between_steps(|Self { replica, parallelism, .. }| {
            let loaded = unless_fatal(load(&parallelism.all.whole, replica))?;
            if let Ok(Some(_)) = loaded {
                parallelism.resume(replica.forecast.clone(), replica.model())?;
            }
            Ok(loaded)
        });
        let loaded = self.unless_spare(loaded)?.transpose()?.flatten();
        Ok(loaded.inspect(|_| self.streams().seed_between_steps()))
    }

    pub(crate) fn user_state(&mut self) -> &mut UserState {
        &mut self.replica.user_state
    }

    pub(crate) fn lineage(&self) -> &Lineage {
        &self.replica.progress.lineage
    }

    pub(crate) fn note_checkpoints(&mut self, directory: &Path, is_gathered: bool) {
        let known = &mut self.replica.progress.checkpoints;
        if known.iter().all(|(known, _)| known != directory) {
            known.push((directory.into(), is_gathered));
        }
    }

    /// Whether the latest work between steps failed for what the next step will mend.
    pub(crate) fn needs_step(&self) -> bool {
        self.membership.needs_step()
    }

    /// Whether the latest call for a step updated the weights.
    pub(crate) fn has_just_updated(&self) -> bool {
        self.replica
            .progress
            .last_step
            .as_ref()
            .is_some_and(|step| step.skipped.is_none() || self.replica.outer.is_used)
    }

    /// A rank that becomes a spare while the run is set up goes on as a newcomer, which gets the result with the job's
    /// state.
    fn unless_spare<T>(&mut self, outcome: CommResult<T>) -> CommResult<Option<T>> {
        if self.needs_step() && self.membership.is_spare() {
            self.membership.is_newcomer = true;
            return Ok(None);
        }
        outcome.map(Some)
    }

    /// Takes a turn for `work`, whose error means that the group has ended.
    pub(super) fn between_steps<T>(
        &mut self,
        mut work: impl FnMut(&mut Self) -> CommResult<T>,
    ) -> CommResult<T> {
        if self.membership.is_newcomer {
            let message = "a process that has joined a running job must take a step first. Leave \
                           out what comes before the loop if `trainer.is_newcomer()`";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        let mut result = None;
        self.turn_between_steps(|trainer| work(trainer).map(|it| result = Some(it)))?;
        Ok(result.expect("no rank passes the barrier before all have done the work"))
    }
}

/// Keeps an error that leaves the group usable apart from one that ends the turn.
fn unless_fatal<T>(outcome: CommResult<T>) -> CommResult<CommResult<T>> {
    match outcome {
        Err(error) if ends_group(&error) => Err(error),
        outcome => Ok(outcome),
    }
}

/// Returns `own` if the work passed on all ranks, and otherwise the failure that came first. The
/// outer error is the group's.
///
/// This is in the caller's group, where ranks may wait for a call that a failed one never made.
/// Meeting this call instead is a mismatch, which releases them.
fn share_outcome<T>(
    group: &ProcessGroup,
    own: Result<T, Box<dyn Error + Send + Sync>>,
) -> CommResult<CommResult<T>> {
    let comm_error = own.as_ref().err().and_then(|error| error.downcast_ref::<CommError>());
    let ending = comm_error.filter(|error| ends_group(error)).cloned();
    let rank = group.job_ranks()[group.rank()];
    let own = own.map_err(|error| TensorError::from_error(&*error).on_rank(rank));
    let (failure, mut stray_calls) = (own.as_ref().err(), 0);
    let outcomes = loop {
        let outcome = (stray_calls, failure.cloned());
        match group.all_gather_object_as("end_of_together", String::new(), &outcome) {
            Ok(outcomes) => break outcomes,
            Err(error) => match (error.kind(), failure) {
                (ErrorKind::Mismatch, _) if stray_calls < MAX_STRAY_CALLS => stray_calls += 1,
                (ErrorKind::Mismatch, Some(failure)) => group.abort(failure),
                (ErrorKind::Mismatch, None) => group.abort(error),
                // No other rank may have heard of it.
                (_, Some(failure)) => return Err(ending.unwrap_or_else(|| error.context(failure))),
                (_, None) => return Err(error),
            },
        }
    };
    // The rank that met the most calls was here first, and the others' failures follow from that.
    let failures = outcomes.into_iter().filter_map(|(calls, failure)| Some((calls, failure?)));
    let first = failures.min_by_key(|(calls, _)| Reverse(*calls));
    Ok(first.map_or(own, |(_, failure)| Err(failure)).map_err(CommError::from))
}
