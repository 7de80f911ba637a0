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
    /// The checkpoint also restores the seed of the run's random numbers. If old losses that
    /// several checkpoints share are damaged, a warning names the file and those losses are NaN.
    /// Training does not use them.
    ///
    /// # If the program has changed
    ///
    /// Settings come from the program, and progress comes from the checkpoint.
    ///
    /// | Change | Result |
    /// |---|---|
    /// | The optimizer's settings, a constant learning rate, the trainer's options or the number of steps | The new values apply, and the optimizer keeps its state |
    /// | The settings of one of Burn's schedulers, such as its length | The new schedule applies from the checkpoint's step on |
    /// | A scheduler of your own | It gets its saved record back. If its initial record has changed, it is stepped to the checkpoint's step instead, with a warning |
    /// | The kind of optimizer, such as Adam for AdamW, or the kind of schedule | An error, unless you [allow a reset](Self::allow_reset) |
    /// | The saved run had called `set_learning_rate` | That rate still holds, with a warning |
    /// | Other weights are frozen than `change_model` had left | An error, unless you allow a reset. [`newest`](super::newest()) tells a program which changes to make first |
    /// | `ema` is now on | The average starts anew |
    /// | `ema` is now off | The average is dropped, with a warning |
    /// | A weight is no longer frozen or tied | It starts with no optimizer state |
    /// | A weight is now frozen | Its optimizer state is dropped, with a warning |
    /// | Two weights are now tied | An error, unless their saved values are equal |
    /// | The values of quantized weights | An error. They are stored as floats and cannot be loaded, so build the model from the same ones |
    ///
    /// Burn does not name an optimizer, so burnring identifies it by the fields of its state and by
    /// a step on a tiny tensor. This tells all of Burn's optimizers apart, but one of your own can
    /// pass for another with the same fields. A checkpoint of format 1 does not distinguish Adam
    /// from AdamW, or SGD with momentum from Muon.
    ///
    /// # The optimizer's device and float type
    ///
    /// Weights are loaded on their own devices, but Burn loads an optimizer's state only on its
    /// default device, which in a program built for GPUs is the first card. So unless the model is
    /// on that device, burnring makes the CPU the default while the state loads, and the optimizer
    /// moves each weight's state to that weight's device at its next update. Resuming, joining a
    /// job and using a `Learner` thus open no other GPU. For that moment, `BURN_DEVICE` is `flex`
    /// on all threads of the process. Without the feature `cpu`, the state goes through the default
    /// device, with a warning.
    ///
    /// Burn also converts the state to that device's float type, which is `f32` unless you
    /// configure another. So the trainer updates narrower weights in the CPU's float type and
    /// rounds them afterwards: `f16` and `bf16` weights have `f32` state, at 4 bytes a value. For
    /// `f64` weights under an optimizer with state, call
    /// `Device::flex().configure(FloatDType::F64)` before the program makes any tensor. Without
    /// that call a save is still complete, but `resume` fails.
    ///
    /// # Errors
    ///
    /// If the checkpoint is damaged, is of a later format, or was saved with another model, kind of
    /// optimizer or schedule, or order of data. The error names the file or the difference, and the
    /// trainer is as it was. An older checkpoint is never tried in its place. A checkpoint that is
    /// named by its own folder must exist.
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
    /// Reading a reserved directory is always allowed, and the reservation also ends with the job's
    /// last process. Free space is checked only on Unix.
    ///
    /// # One line of checkpoints per directory
    ///
    /// A save must descend from the directory's newest checkpoint. That holds if the trainer has
    /// saved or resumed that checkpoint, or has resumed a descendant of it from any directory. So a
    /// run that forgot to resume is refused, as is one that went back to an older checkpoint, or
    /// the second of two fine-tunes from one base.
    ///
    /// If you keep the best checkpoint in a second directory, a crash can leave one there that is
    /// later than the one you resume. The resumed run does not descend from it, so move it away or
    /// resume from it.
    ///
    /// # On NFS
    ///
    /// This follows the Linux manual pages `nfs(5)`, `flock(2)`, `fcntl(2)` and `rename(2)`. It has
    /// not been tested on an NFS mount.
    ///
    /// | NFS | Consequence |
    /// |---|---|
    /// | Gives an exclusive lock only on a file that is open for writing | Each process locks a file of its own |
    /// | Caches for a while that a name was absent | burnring opens a folder before it looks for another host's file there |
    /// | May report a failure for a rename that it has made | burnring checks whether the file has arrived, and never removes shards that the manifest names |
    /// | Keeps a crashed host's locks until its lease ends, by default after 90 s in version 4 | A job that starts sooner is refused |
    /// | Keeps locks to one host if mounted with `nolock` or `local_lock` | Jobs on two hosts are not kept apart at their start. A save of either can fail, but neither replaces the other's checkpoints |
    ///
    /// On a file system with no locks at all, burnring warns, and leaves the unfinished saves of
    /// other jobs in place.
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
