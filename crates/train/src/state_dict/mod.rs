//! The state of training as named regions of whole tensors, which know no strategy.
//!
//! Checkpoints hold it on a disk, and ranks that regroup pass it to each other.

mod cbor;
pub(crate) mod fields;
mod fit;
pub(crate) mod folder;
mod lineage;
pub(crate) mod load;
pub(crate) mod manifest;
pub(crate) mod metric;
mod notation;
pub(crate) mod rewind;
pub(crate) mod runs;
mod schedule;
pub(crate) mod shards;
pub(crate) mod snapshot;
mod state_probe;
pub(crate) mod tensor_file;
pub(crate) mod transfer;
pub(crate) mod user_state;

use std::fmt::Display;
use std::path::Path;

use burnring_core::{CommError, ErrorKind};

/// The way out when the optimizer or the schedule is of another kind than the checkpoint's.
const RESET_ADVICE: &str =
    "Use the one that it was saved with, or drop its state with `Checkpoints::allow_reset`";

/// An error about a file or a folder. It reads as "`path` `problem`".
pub(crate) fn unusable(path: &Path, problem: impl Display) -> CommError {
    CommError::new(ErrorKind::Storage, format!("{} {problem}", path.display()))
}

pub(crate) fn unreadable(path: &Path, error: std::io::Error) -> CommError {
    match error.kind() {
        std::io::ErrorKind::NotFound => unusable(path, "is missing"),
        _ => unusable(path, format_args!("cannot be read: {error}")),
    }
}

pub(crate) fn misfit(difference: impl Display) -> CommError {
    CommError::new(ErrorKind::Mismatch, difference)
}

fn unrecordable(error: impl Display) -> CommError {
    CommError::new(ErrorKind::Backend, format!("Burn cannot make a record: {error}"))
}
