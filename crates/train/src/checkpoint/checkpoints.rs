use std::fmt;
use std::path::PathBuf;

use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::background::Background;
use super::draft::Keep;
use super::history::Listing;
use super::lock::Lock;
use crate::agreement::{Fact, agree};
use crate::replica::UserState;
use crate::state_dict::user_state;

/// Saves a [`Trainer`](crate::Trainer) to a directory and resumes it, at any world size and under any strategy.
///
/// A checkpoint holds the model, the optimizer, the schedule, the losses, the position in the data
/// and [your own state](Self::set_state). All ranks make the same calls, with the same options. If
/// one fails, all get its error, and the checkpoints that there were stay whole.
///
/// ```no_run
/// # use burn::nn::Linear;
/// # use burnring_train::{Batches, Loss, Trainer, checkpoint::Checkpoints};
/// # fn train(mut trainer: Trainer<Linear>, mut batches: Batches<()>, loss: fn(&Linear, ()) -> Loss)
/// # -> burnring_core::CommResult<()> {
/// let mut checkpoints = Checkpoints::new("checkpoints").every(500).keep(3);
/// checkpoints.resume(&mut trainer, &mut batches)?;
/// while trainer.step(&mut batches, loss)?.is_some() {
///     checkpoints.save_if_due(&mut trainer)?;
/// }
/// checkpoints.save(&mut trainer)?;
/// # Ok(()) }
/// ```
///
/// # Memory
///
/// While it saves or resumes, a rank holds a host copy of its share of the state, and briefly two
/// copies of the optimizer's. To resume, it also reads each stored part of which it needs any
/// values, one at a time.
///
/// # Which files are removed
///
/// A file is removed only if it belongs to a checkpoint that is pruned or replaced, or to a save
/// that is marked as unfinished, such as one that met a full disk. Shards that merely lack a
/// manifest stay, and so does a checkpoint that cannot be read. Pruning removes only checkpoints
/// that the new one descends from. It follows no link, and leaves a folder that holds anything
/// else.
///
/// # In an elastic job
///
/// If a rank is lost during a save, the survivors save again. A background save that loses a rank
/// is dropped, and the next one is made as usual. A rank that was frozen and dropped from the job
/// cannot harm the survivors' saves when it wakes.
pub struct Checkpoints {
    pub(super) directory: PathBuf,
    pub(super) period: Option<u64>,
    /// How many updates there were at the last call of `save_if_due`.
    pub(super) last_seen: Option<u64>,
    pub(super) keep: Keep,
    pub(super) is_in_background: bool,
    pub(super) is_gathered: bool,
    pub(super) allows_reset: bool,
    pub(super) state: UserState,
    pub(super) background: Option<Background>,
    /// After `background`, so that it outlasts a save that is under way.
    pub(super) lock: Option<Lock>,
    pub(super) listing: Option<Listing>,
}

impl Checkpoints {
    /// The checkpoints in `directory`, which is made if need be. One job at a time may save
    /// there: see [`reserve`](Self::reserve). To resume an older checkpoint than the newest, name its
    /// own folder.
    pub fn new(directory: impl Into<PathBuf>) -> Self {
        Self {
            directory: directory.into(),
            period: None,
            last_seen: None,
            keep: Keep { newest: None, best: 1 },
            is_in_background: false,
            is_gathered: false,
            allows_reset: false,
            state: UserState::default(),
            background: None,
            lock: None,
            listing: None,
        }
    }

    /// Makes a save [due](Self::save_if_due) after every `updates`-th step that is not skipped. By
    /// default, or with 0, none is.
    #[must_use]
    pub fn every(self, updates: u64) -> Self {
        Self { period: Some(updates), ..self }
    }

    /// After each save, removes the checkpoints that led to it, so that `count` are left besides
    /// the [best](Self::keep_best). By default all stay.
    #[must_use]
    pub fn keep(self, count: usize) -> Self {
        Self { keep: Keep { newest: Some(count), ..self.keep }, ..self }
    }

    /// Has [`keep`](Self::keep) spare the best `count` of those that were
    /// [saved with a metric](Self::save_with_metric). The default is 1.
    #[must_use]
    pub fn keep_best(self, count: usize) -> Self {
        Self { keep: Keep { best: count, ..self.keep }, ..self }
    }

    /// Lets [`save_if_due`](Self::save_if_due) return once the state is copied to host memory, and
    /// writes it while training goes on. The next such save waits for it, and returns its error.
    ///
    /// [`save`](Self::save) waits too, but only warns of such an error. A program that ends during
    /// a background save waits for the shards of the ranks that are still writing.
    #[must_use]
    pub fn in_background(self, is_on: bool) -> Self {
        Self { is_in_background: is_on, ..self }
    }

    /// For ranks that share no disk: rank 0 writes all shards, and a rank that has the files reads
    /// them for all. The files are the same either way.
    ///
    /// Rank 0 holds one other rank's shard in memory at a time, or all of them if the save is in
    /// the background. On resuming, every rank receives each whole tensor in turn.
    #[must_use]
    pub fn gathered(self, is_on: bool) -> Self {
        Self { is_gathered: is_on, ..self }
    }

    /// Lets [`resume`](Self::resume) go on with another kind of optimizer or schedule than was
    /// saved, or with other weights frozen than `change_model` had left. Such an optimizer starts with no state, and such a schedule at the checkpoint's step.
    #[must_use]
    pub fn allow_reset(self, is_on: bool) -> Self {
        Self { allows_reset: is_on, ..self }
    }

    /// Has later saves hold `state`, such as the best validation loss so far. Each rank gets its
    /// own back, and a rank that has set none gets rank 0's.
    ///
    /// Any serde value comes back exactly, including `Some(None)`, NaN, `u128` and maps with keys
    /// of any type. The state stays in all later checkpoints until you replace it, even if another
    /// `Checkpoints` saves the trainer to another directory.
    ///
    /// The ranks' states are compared in their encoded form. So use a `BTreeSet` for a set that all
    /// ranks share, since equal `HashSet`s differ in their order.
    ///
    /// # Errors
    ///
    /// If `state` cannot be serialised.
    pub fn set_state(&mut self, state: &impl Serialize) -> CommResult<()> {
        user_state::encode(state).map(|bytes| self.state.set(bytes))
    }

    /// The state that was last [set](Self::set_state) or resumed.
    ///
    /// | After `resume` | The state is |
    /// |---|---|
    /// | With the same number of ranks | The one that this rank set, or rank 0's if it set none |
    /// | With another number of ranks | The one that all ranks saved, if they were equal |
    /// | From a checkpoint with no state | The one that you set before `resume`, if any |
    /// | On a rank that joins an elastic job | The one that the job's first rank had when this rank joined |
    ///
    /// # Errors
    ///
    /// If it is no `T`, or if another number of ranks saved [`states`](Self::states) that differ.
    pub fn state<T: DeserializeOwned>(&self) -> CommResult<Option<T>> {
        user_state::decode(self.state.get().current()?)
    }

    /// The state that each rank had set, in the checkpoint that was last saved or resumed.
    ///
    /// # Errors
    ///
    /// If one is no `T`.
    pub fn states<T: DeserializeOwned>(&self) -> CommResult<Vec<Option<T>>> {
        let saved = self.state.get().saved;
        (0..saved.holders.len()).map(|rank| user_state::decode(saved.of(rank))).collect()
    }

    /// Compares the options and the `facts` of a call, and waits for the background. The inner error is the background's.
    pub(super) fn prepare(
        &mut self,
        group: &ProcessGroup,
        mut facts: Vec<Fact>,
    ) -> CommResult<CommResult<()>> {
        facts.extend([
            Fact::new("every", format_args!("{:?}", self.period)),
            Fact::new("keep", format_args!("{:?}", self.keep.newest)),
            Fact::new("keep_best", self.keep.best),
            Fact::new("in_background", self.is_in_background),
            Fact::new("gathered", self.is_gathered),
            Fact::new("allow_reset", self.allows_reset),
        ]);
        agree(group, &facts)?;
        if self.keep.newest == Some(0) {
            return Err(CommError::new(
                ErrorKind::InvalidCall,
                "keep is 0, but it must be at least 1",
            ));
        }
        Background::finish(&mut self.background, group)
    }
}

impl fmt::Debug for Checkpoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoints")
            .field("directory", &self.directory)
            .field("every", &self.period)
            .field("keep", &self.keep.newest)
            .finish_non_exhaustive()
    }
}
