//! Turns the user's own state into bytes and back, and deals a checkpoint's states to the ranks.

use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{cbor, misfit};
use crate::replica::{RankState, SavedStates};

pub(crate) fn encode(state: &impl Serialize) -> CommResult<Vec<u8>> {
    cbor::encode(state).map_err(|error| {
        let message = format!("the state for checkpoints cannot be serialised: {error}");
        CommError::new(ErrorKind::InvalidCall, message)
    })
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: Option<&[u8]>) -> CommResult<Option<T>> {
    bytes.map(cbor::decode).transpose().map_err(|error| {
        let name = std::any::type_name::<T>();
        misfit(format_args!("the checkpoint's state is no {name}: {error}"))
    })
}

/// What this rank has when it resumes `saved`.
pub(crate) fn resumed(group: &ProcessGroup, saved: SavedStates) -> RankState {
    if saved.holders.len() == group.world_size() {
        let own = saved.of(group.rank()).map(<[u8]>::to_vec);
        return RankState { own, saved, is_ambiguous: false };
    }
    let is_common = |value| saved.of(0).is_some_and(|first| cbor::are_equal(first, value));
    let is_ambiguous = !saved.values.values().map(Vec::as_slice).all(is_common);
    RankState { own: None, saved, is_ambiguous }
}
