//! Saving and resuming any number of trainers in one checkpoint.

use std::fmt;

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind, warn};
use burnring_group::ProcessGroup;

use super::other::OtherTrainer;
use super::{Checkpoints, Metric};
use crate::agreement::Fact;
use crate::data::DataOrder;
use crate::replica::Replica;
use crate::state_dict::load::{Found, Loaded, Reading};
use crate::state_dict::manifest::trainer_prefix;
use crate::state_dict::misfit;
use crate::{Batches, Trainer};

const UNSAVED: &str = "cannot save a checkpoint";
const UNRESUMED: &str = "cannot resume";

/// One call of [`Checkpoints`] on several trainers: see [`Checkpoints::with`].
///
/// The trainer that the call itself gets numbers the checkpoint, decides when one is due, and is the one that
/// [`export`](super::export()) writes. Give the others in the same order every time. All must have the same ranks,
/// in a job that is not elastic.
pub struct JointCheckpoints<'a> {
    pub(super) checkpoints: &'a mut Checkpoints,
    pub(super) others: Vec<&'a mut dyn OtherTrainer>,
}

impl<'a> JointCheckpoints<'a> {
    /// Adds one more trainer.
    #[must_use]
    pub fn with<M: Module>(mut self, other: &'a mut Trainer<M>) -> Self {
        self.others.push(other);
        self
    }

    /// Like [`Checkpoints::resume`]. If another trainer has `Batches` too, give them to its
    /// [`resume_batches`](Trainer::resume_batches) afterwards.
    #[track_caller]
    pub fn resume<M: Module, B: Send + 'static>(
        self,
        trainer: &mut Trainer<M>,
        batches: &mut Batches<B>,
    ) -> CommResult<Option<u64>> {
        let _line = crate::user_line::here().enter();
        let position = self
            .resume_on(trainer, Some(batches.data_order()))
            .map_err(|it| it.context(UNRESUMED))?;
        Ok(position.inspect(|&position| batches.resume(position, &trainer.replica().shard_lengths)))
    }

    /// Like [`Checkpoints::resume_without_batches`].
    #[track_caller]
    pub fn resume_without_batches<M: Module>(
        self,
        trainer: &mut Trainer<M>,
    ) -> CommResult<Option<u64>> {
        let _line = crate::user_line::here().enter();
        self.resume_on(trainer, None).map_err(|error| error.context(UNRESUMED))
    }

    /// Like [`Checkpoints::save_if_due`].
    #[track_caller]
    pub fn save_if_due<M: Module>(mut self, trainer: &mut Trainer<M>) -> CommResult<bool> {
        let _line = crate::user_line::here().enter();
        let Checkpoints { period, is_in_background, ref state, .. } = *self.checkpoints;
        state.attach(trainer.user_state());
        self.introduce_to(trainer);
        let updates = trainer.updates();
        // A loop may take several steps between its calls. A process that joins could not know of those.
        let last_seen = self.checkpoints.last_seen.replace(updates);
        let is_first_call = last_seen.is_none() && !self.others.is_empty();
        let last_seen =
            last_seen.filter(|_| trainer.group().min_ranks().is_none()).unwrap_or(updates);
        let before = last_seen.min(updates.saturating_sub(trainer.has_just_updated().into()));
        let is_due =
            period.is_some_and(|period| updates.checked_div(period) > before.checked_div(period));
        let outcome = if is_due {
            let saved = trainer.on_replicas(|group, replica| {
                self.prepare(group, None)??;
                self.checkpoints.try_save(group, replica, &mut self.others, None, is_in_background)
            });
            saved.map_err(|error| error.context(UNSAVED))
        } else if is_first_call
            || (trainer.has_just_updated() && updates == trainer.lineage().start() + 1)
        {
            self.reserve(trainer)
        } else {
            Ok(())
        };
        match outcome {
            // This rank has nothing to save, and its next step sees to that.
            Err(_) if trainer.needs_step() => Ok(false),
            outcome => outcome.map(|()| is_due),
        }
    }

    /// Like [`Checkpoints::save`].
    #[track_caller]
    pub fn save<M: Module>(self, trainer: &mut Trainer<M>) -> CommResult<()> {
        let _line = crate::user_line::here().enter();
        self.save_now(trainer, None)
    }

    /// Like [`Checkpoints::save_with_metric`].
    #[track_caller]
    pub fn save_with_metric<M: Module>(
        self,
        trainer: &mut Trainer<M>,
        metric: Metric,
    ) -> CommResult<()> {
        let _line = crate::user_line::here().enter();
        self.save_now(trainer, Some(metric).filter(|metric| metric.value().is_finite()))
    }

    #[track_caller]
    pub(super) fn reserve<M: Module>(mut self, trainer: &mut Trainer<M>) -> CommResult<()> {
        let _line = crate::user_line::here().enter();
        if trainer.is_newcomer() {
            return Ok(());
        }
        let updates = trainer.updates();
        let reserved = trainer.on_replicas(|group, replica| {
            self.prepare(group, None)??;
            self.checkpoints.hold_ahead(group, replica)?;
            self.checkpoints
                .checkpoint_to_follow(group, &replica.progress.lineage, updates)
                .map(drop)
        });
        reserved.map_err(|error| error.context(UNSAVED))
    }

    fn save_now<M: Module>(
        mut self,
        trainer: &mut Trainer<M>,
        metric: Option<Metric>,
    ) -> CommResult<()> {
        self.checkpoints.state.attach(trainer.user_state());
        self.introduce_to(trainer);
        let saved = trainer.on_replicas(|group, replica| {
            // This may be the job's last chance, so an earlier failure does not stand in its way.
            if let (Err(error), 0) = (self.prepare(group, metric)?, group.rank()) {
                warn(error);
            }
            self.checkpoints.try_save(group, replica, &mut self.others, metric, false)
        });
        saved.map_err(|error| error.context(UNSAVED))
    }

    fn resume_on<M: Module>(
        mut self,
        trainer: &mut Trainer<M>,
        data: Option<DataOrder>,
    ) -> CommResult<Option<u64>> {
        let state = self.checkpoints.state.clone();
        self.checkpoints.last_seen = None;
        if trainer.is_newcomer() {
            state.restore(trainer.user_state().get());
        }
        state.attach(trainer.user_state());
        if trainer.is_newcomer() {
            return Ok(None);
        }
        self.introduce_to(trainer);
        let resumed = trainer.restore(|group, replica| {
            self.prepare(group, None)??;
            let Checkpoints { ref directory, period, keep, is_in_background, .. } =
                *self.checkpoints;
            let found = Found::in_directory(group, directory)?;
            if period.is_some() || keep.newest.is_some() || is_in_background || found.is_none() {
                self.checkpoints.hold_ahead(group, replica)?;
            }
            let Some(found) = found else { return Ok(None) };
            let loaded = self.load(group, &found, replica, data);
            let (mut loaded, of_others) =
                loaded.map_err(|it| it.context(found.folder.0.display()))?;
            self.others.iter_mut().zip(of_others).try_for_each(|(other, it)| other.put(it))?;
            Ok(Some((std::mem::take(&mut loaded.user_state), loaded.put_into(replica))))
        });
        let Some((user_state, position)) = resumed? else { return Ok(None) };
        state.restore(user_state);
        state.attach(trainer.user_state());
        Ok(Some(position))
    }

    /// Tells `trainer` where to look for a checkpoint, should it lose a part of its state with a rank.
    fn introduce_to<M: Module>(&self, trainer: &mut Trainer<M>) {
        trainer.note_checkpoints(&self.checkpoints.directory, self.checkpoints.is_gathered);
    }

    /// Reads what all trainers need, so that none changes unless all can.
    fn load<M: Module>(
        &self,
        group: &ProcessGroup,
        found: &Found,
        replica: &Replica<M>,
        data: Option<DataOrder>,
    ) -> CommResult<(Loaded, Vec<Loaded>)> {
        let manifest = found.manifest(group)?;
        let [saved, own] = [manifest.trainers.len(), self.others.len()].map(|others| others + 1);
        if saved != own {
            return Err(misfit(format_args!(
                "the number of trainers is {saved} in it but {own} in this call. Give the same ones to \
                 `Checkpoints::with` as when it was saved"
            )));
        }
        let Checkpoints { is_gathered, allows_reset, .. } = *self.checkpoints;
        let reading = Reading { group, found, is_gathered, allows_reset };
        let others =
            self.others.iter().zip(&manifest.trainers).enumerate().map(|(at, (other, its))| {
                let loaded = other.load(&reading, its, &trainer_prefix(at));
                loaded.map_err(|error| error.context(format_args!("trainer {} of `with`", at + 1)))
            });
        Ok((reading.load(replica, &manifest, "", data)?, others.collect::<CommResult<_>>()?))
    }

    fn prepare(
        &mut self,
        group: &ProcessGroup,
        metric: Option<Metric>,
    ) -> CommResult<CommResult<()>> {
        let is_apart = |other: &ProcessGroup| {
            other.job_ranks() != group.job_ranks() || other.min_ranks().is_some()
        };
        if self.others.iter().any(|other| is_apart(other.ranks())) {
            let message = "the trainers of one checkpoint must have the same ranks, in a job that is not elastic";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        let facts = vec![
            Fact::new("the number of trainers", self.others.len() + 1),
            Fact::new("the metric", metric.map_or("not given".to_owned(), |it| format!("{it:?}"))),
        ];
        self.checkpoints.prepare(group, facts)
    }
}

impl fmt::Debug for JointCheckpoints<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JointCheckpoints")
            .field("checkpoints", &self.checkpoints)
            .field("others", &self.others.len())
            .finish()
    }
}
