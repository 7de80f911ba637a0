//! Saving and resuming one trainer, which is a [joint](super::joint) call with no others.

use burn::module::Module;
use burnring_core::CommResult;

use super::{Checkpoints, JointCheckpoints, Metric};
use crate::{Batches, Trainer};

impl Checkpoints {
    /// Puts `trainer` and `batches` where the newest checkpoint left them, and returns the
    /// [number](crate::Step::number) of the last step before it.
    ///
    /// Returns `None` and changes nothing if there is no checkpoint, or if this process joins a
    /// running job, whose state it has then.
    ///
    /// It also [reserves](Self::reserve) the directory, unless that has a checkpoint and none of
    /// `every`, `keep` and `in_background` is set. Any number of jobs can so start from one.
    ///
    /// # Errors
    ///
    /// If the checkpoint is damaged, is of a later format, or was saved with another model, kind of
    /// optimizer or schedule, or order of data. The error names the file or the difference, and the
    /// trainer is as it was. An older checkpoint is never tried in its place.
    #[track_caller]
    pub fn resume<M: Module, B: Send + 'static>(
        &mut self,
        trainer: &mut Trainer<M>,
        batches: &mut Batches<B>,
    ) -> CommResult<Option<u64>> {
        self.alone().resume(trainer, batches)
    }

    /// Like [`resume`](Self::resume), for other data, or for data that you pass to
    /// [`step_on`](Trainer::step_on). Skip as many steps' batches as it returns.
    ///
    /// # Errors
    ///
    /// As `resume`.
    #[track_caller]
    pub fn resume_without_batches<M: Module>(
        &mut self,
        trainer: &mut Trainer<M>,
    ) -> CommResult<Option<u64>> {
        self.alone().resume_without_batches(trainer)
    }

    /// Checks that a save would be allowed and that the directory can take one, and keeps other jobs
    /// from saving there until this is dropped.
    ///
    /// [`resume`](Self::resume), [`save_if_due`](Self::save_if_due) and [`save`](Self::save) do it
    /// too. Call it before the first step if the program would otherwise find out after the last.
    ///
    /// # Errors
    ///
    /// If another job has the directory, a rank cannot write to it, the ranks do not share it, it
    /// has no room for the weights, or `trainer` does not descend from its newest checkpoint.
    #[track_caller]
    pub fn reserve<M: Module>(&mut self, trainer: &mut Trainer<M>) -> CommResult<()> {
        self.alone().reserve(trainer)
    }

    /// Saves if a step since the last call was one of [`every`](Self::every), and says whether
    /// one was. After the first step it [reserves](Self::reserve) the directory, and otherwise it
    /// involves no other rank.
    ///
    /// # Errors
    ///
    /// As [`save`](Self::save), and if the last save [in the background](Self::in_background) failed.
    #[track_caller]
    pub fn save_if_due<M: Module>(&mut self, trainer: &mut Trainer<M>) -> CommResult<bool> {
        self.alone().save_if_due(trainer)
    }

    /// Saves now, and returns once the checkpoint is on the disk. Call it after the last step,
    /// which may be the last because the job [is pre-empted](Trainer::is_preempted).
    ///
    /// # Errors
    ///
    /// As [`reserve`](Self::reserve), and if a file cannot be written.
    #[track_caller]
    pub fn save<M: Module>(&mut self, trainer: &mut Trainer<M>) -> CommResult<()> {
        self.alone().save(trainer)
    }

    /// Like [`save`](Self::save), and notes how good the model is. The [best](Self::keep_best) checkpoints then
    /// stay when older ones are removed, and [`best`](super::best()) finds them. One whose metric is NaN or infinite
    /// is saved without it.
    ///
    /// # Errors
    ///
    /// Also if the ranks' metrics differ.
    #[track_caller]
    pub fn save_with_metric<M: Module>(
        &mut self,
        trainer: &mut Trainer<M>,
        metric: Metric,
    ) -> CommResult<()> {
        self.alone().save_with_metric(trainer, metric)
    }

    /// Makes the next call save or resume `other` too, in the same checkpoint, as the two models of a GAN need.
    ///
    /// ```no_run
    /// # use burn::nn::Linear;
    /// # use burnring_train::{Trainer, checkpoint::Checkpoints};
    /// # fn save(mut checkpoints: Checkpoints, mut critic: Trainer<Linear>, mut generator: Trainer<Linear>)
    /// # -> burnring_core::CommResult<()> {
    /// checkpoints.with(&mut generator).save(&mut critic)
    /// # }
    /// ```
    pub fn with<'a, M: Module>(&'a mut self, other: &'a mut Trainer<M>) -> JointCheckpoints<'a> {
        self.alone().with(other)
    }

    fn alone(&mut self) -> JointCheckpoints<'_> {
        JointCheckpoints { checkpoints: self, others: Vec::new() }
    }
}
