//! What a program may change about training while it runs.

use burn::backend::TensorMetadata;
use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind};
use parking_lot::Mutex;

use super::Trainer;
use crate::Batches;
use crate::agreement::{Fact, agree};
use crate::floats::{TensorMeta, bare, floats, map_floats};
use crate::hook::Update;
use crate::outcome::agreed;
use crate::random::derive_seed;

impl<M: Module> Trainer<M> {
    /// Has `hook` see each later update before it is made, in place of any earlier hook. It may read the
    /// averaged gradients, change them, or have all ranks skip the step.
    ///
    /// ```no_run
    /// # fn train(mut trainer: burnring_train::Trainer<burn::nn::Linear>) {
    /// trainer.before_update(|update| {
    ///     if update.gradient_norm() > 100.0 {
    ///         update.skip("a spike");
    ///     }
    ///     update.map_gradients(|_, _, gradient| gradient.clamp(-1.0, 1.0))
    /// });
    /// # }
    /// ```
    ///
    /// An error of `hook` on any rank is that step's error on all. An elastic job that takes a step again
    /// calls it again.
    ///
    /// The step fails with [`ErrorKind::Mismatch`] on all ranks, and the weights stay, if only some
    /// ranks call `norm_of` or `map_gradients`, or if copies of a gradient end with different
    /// norms.
    ///
    /// A hook costs each step one round between the ranks. `norm_of` and `map_gradients` each add a
    /// read of the device and a few rounds. The hook owns its state, so send what it sees through a
    /// channel.
    pub fn before_update(
        &mut self,
        hook: impl FnMut(&mut Update) -> CommResult<()> + Send + 'static,
    ) {
        self.hook = Some(Mutex::new(Box::new(hook)));
    }

    /// The learning rate of the next update, for the weights that are in no parameter group.
    pub fn learning_rate(&self) -> f64 {
        let scheduled = || self.replica.schedule.clone().step().base();
        self.replica.progress.learning_rate.unwrap_or_else(scheduled)
    }

    /// Puts `rate` in place of the schedule's from the next update on, or with `None` returns to the schedule,
    /// which counts its steps meanwhile. Parameter groups keep their ratios to it, and checkpoints hold it.
    /// Every rank must call it.
    ///
    /// # Errors
    ///
    /// If the ranks' rates differ, or the rate is negative or not finite. Nothing has changed then.
    #[track_caller]
    pub fn set_learning_rate(&mut self, rate: impl Into<Option<f64>>) -> CommResult<()> {
        let _line = crate::user_line::here().enter();
        let rate = rate.into();
        let shown = rate.map_or_else(|| "the schedule's".to_owned(), |rate| rate.to_string());
        self.on_replicas(|group, _| {
            agree(group, &vec![Fact::new("the new learning rate", &shown)])
        })?;
        if rate.is_some_and(|rate| !(0.0..f64::INFINITY).contains(&rate)) {
            let message =
                format!("the new learning rate is {shown}, but it must be finite and at least 0");
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        self.replica.progress.learning_rate = rate;
        Ok(())
    }

    /// Goes on with what `change` makes of the model: it may freeze or unfreeze weights, add an adapter or
    /// replace a layer. Every rank must call it.
    ///
    /// A weight that is trained before and after keeps its optimizer's state and its moving average, and any
    /// other starts anew. The model takes rank 0's values, as at the start. A later run must make the same
    /// changes before it [resumes](crate::checkpoint::newest()).
    ///
    /// If it has not, `resume` names a weight that differs. A change costs about as much as
    /// starting a trainer, and is refused under DiLoCo.
    ///
    /// ```no_run
    /// # use burn::module::{Lora, Module};
    /// # fn train(mut trainer: burnring_train::Trainer<burn::nn::Linear>) -> burnring_core::CommResult<()> {
    /// trainer.change_model(|model| model.apply_lora(Lora::new(8, 16.0)))
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As [`new`](Self::new) fails, such as if the ranks' new models differ, and in an elastic job. The trainer
    /// is then as it was.
    #[track_caller]
    pub fn change_model(&mut self, change: impl FnOnce(M) -> M) -> CommResult<()> {
        let _line = crate::user_line::here().enter();
        self.try_change(change).map_err(|error| error.context("cannot change the model"))
    }

    /// The `valid()` copy of the model with its [moving average](crate::TrainerOptions::ema) in place of the
    /// trained weights, if one is kept. Its running statistics are the model's.
    pub fn ema_model(&self) -> Option<M> {
        self.replica.ema_decay.map(|_| self.replica.ema_model())
    }

    /// Like [`evaluate`](Self::evaluate), on the [`ema_model`](Self::ema_model).
    ///
    /// # Errors
    ///
    /// Also if no average is kept.
    #[track_caller]
    pub fn evaluate_ema<T>(&self, work: impl FnOnce(&M) -> CommResult<T>) -> CommResult<T> {
        let _line = crate::user_line::here().enter();
        let message = "this trainer keeps no moving average. Set `TrainerOptions::ema`";
        let model = self.ema_model().ok_or_else(|| CommError::new(ErrorKind::InvalidCall, message));
        self.evaluate_copy(model?, work)
    }

    /// A copy of the model for another trainer's loss, as a GAN's generator needs its critic. It computes as
    /// in a step, and gradients pass through it. Neither its weights nor its running statistics learn.
    ///
    /// If it is sharded, all ranks must make the same calls of it. Give both trainers the same
    /// precision. A pipeline can run only its own trainer's model.
    pub fn frozen_model(&self) -> M {
        let own = floats(self.model());
        // Only `valid` gives running statistics of their own, and `train` forgets a checkpointing strategy.
        let copy =
            map_floats(self.model().valid().train(), |at, copy| match copy.dtype().is_float() {
                true => {
                    TensorMeta { requires_grad: false, ..TensorMeta::of(&own[at]) }.on(bare(copy))
                }
                false => copy,
            });
        self.membership.options.precision.narrowed(copy)
    }

    /// Puts `batches` where this trainer's last step left its data. It is for a trainer that was resumed
    /// [with another](crate::checkpoint::Checkpoints::with), and involves no other rank.
    ///
    /// # Errors
    ///
    /// If that step had other data.
    pub fn resume_batches<B: Send + 'static>(
        &mut self,
        batches: &mut Batches<B>,
    ) -> CommResult<()> {
        let progress = &self.replica.progress;
        batches.data_order().check_continues(progress.data_order, progress.position)?;
        batches.resume(progress.position, &self.replica.shard_lengths);
        Ok(())
    }

    fn try_change(&mut self, change: impl FnOnce(M) -> M) -> CommResult<()> {
        if self.group().min_ranks().is_some() {
            let message = "a process that joins would have the old one. Run without --min-ranks";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        if self.parallelism.outer.is_some() {
            let message = "under DiLoCo the outer optimizer has state for the old one";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        let whole = self.parallelism.groups.whole.clone();
        whole.all_gather_object_as("change_model", String::new(), &())?;
        // New weights are then those that one process would draw, and other ones on each stage.
        let (progress, stages) =
            (&self.replica.progress, self.parallelism.groups.pipeline.as_ref());
        let seed = derive_seed(
            progress.seed,
            [progress.updates(), stages.map_or(0, |it| it.rank() as u64)],
        );
        self.streams().devices.iter().for_each(|device| device.seed(seed));

        let mut replica =
            self.replica.changed_to(change(self.model().clone()), &self.membership.options);
        let parallelism = self.membership.form_whole(&mut replica)?;
        agreed(&whole, replica.inherit(&self.replica))?;
        (self.replica, self.parallelism) = (replica, parallelism);
        self.streams().seed_between_steps();
        Ok(())
    }
}
