//! The user's own state, encoded. A rank has the one that it has set, and otherwise rank 0's.

use std::collections::BTreeMap;
use std::sync::Arc;

use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use burnring_group::ProcessGroup;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

/// Shared between `Checkpoints`, where it is set, and the trainer, which gives it to newcomers and
/// to saves in other directories.
#[derive(Clone, Default)]
pub(crate) struct UserState(Arc<Mutex<RankState>>);

/// What one rank knows of it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RankState {
    pub(crate) own: Option<Vec<u8>>,
    /// Those of the checkpoint that was last saved or resumed.
    pub(crate) saved: SavedStates,
    /// Whether the saved ones differ and are of another world size, so that none is this rank's.
    pub(crate) is_ambiguous: bool,
}

/// The states of all ranks, with equal ones held once.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct SavedStates {
    /// By rank, the first rank that has the same state, unless it has set none.
    pub(crate) holders: Vec<Option<Rank>>,
    pub(crate) values: BTreeMap<Rank, Vec<u8>>,
}

impl UserState {
    pub(crate) fn set(&self, state: Vec<u8>) {
        self.0.lock().own = Some(state);
    }

    pub(crate) fn get(&self) -> RankState {
        self.0.lock().clone()
    }

    /// Takes `state` in place of the present one, unless it is empty.
    pub(crate) fn restore(&self, state: RankState) {
        if !state.is_empty() {
            *self.0.lock() = state;
        }
    }

    /// Makes this the trainer's state, unless only the trainer has any.
    pub(crate) fn attach(&self, trainers: &mut Self) {
        let is_empty = |state: &Self| state.0.lock().is_empty();
        if !is_empty(self) || is_empty(trainers) {
            *trainers = self.clone();
        }
    }

    /// What this rank has now, as a rank sees it that has set none.
    pub(crate) fn for_newcomer(&self) -> RankState {
        match self.get() {
            RankState { own: Some(own), .. } => {
                let saved = SavedStates { holders: vec![Some(0)], values: [(0, own)].into() };
                RankState { saved, ..RankState::default() }
            }
            inherited => inherited,
        }
    }

    /// The states to save. All ranks keep them, so that they outlive any rank.
    pub(crate) fn gather(&self, group: &ProcessGroup) -> CommResult<SavedStates> {
        let (state, rank) = (self.get(), group.rank());
        if !group.all_gather_object(&state.own.is_some())?.contains(&true) {
            return Ok(state.saved);
        }
        let own = if rank == 0 { state.current().unwrap_or(None) } else { state.own.as_deref() };
        let mut firsts = BTreeMap::new();
        let hashes = group.all_gather_object(&own.map(xxh3_128))?.into_iter().enumerate();
        let holders: Vec<_> =
            hashes.map(|(rank, hash)| Some(*firsts.entry(hash?).or_insert(rank))).collect();
        let held = own.filter(|_| holders[rank] == Some(rank)).map(<[u8]>::to_vec);
        let values = group.all_gather_object(&held)?.into_iter().enumerate();
        let values = values.filter_map(|(rank, value)| Some((rank, value?))).collect();

        let saved = SavedStates { holders, values };
        *self.0.lock() = RankState { own: state.own, saved: saved.clone(), is_ambiguous: false };
        Ok(saved)
    }
}

impl RankState {
    pub(crate) fn current(&self) -> CommResult<Option<&[u8]>> {
        if self.own.is_none() && self.is_ambiguous {
            let message = format!(
                "the checkpoint's {} ranks saved states that differ, and this job has another \
                 number of ranks. Read them all with `states`, and `set_state` on each rank",
                self.saved.holders.len()
            );
            return Err(CommError::new(ErrorKind::Mismatch, message));
        }
        Ok(self.own.as_deref().or(self.saved.of(0)))
    }

    fn is_empty(&self) -> bool {
        self.own.is_none() && self.saved.values.is_empty()
    }
}

impl SavedStates {
    /// The state that `rank` had set.
    pub(crate) fn of(&self, rank: Rank) -> Option<&[u8]> {
        Some(self.values.get(self.holders.get(rank)?.as_ref()?)?)
    }
}
