//! Checkpoints that load at any world size and under any strategy.
//!
//! [`Checkpoints`] saves and resumes a [`Trainer`](crate::Trainer), [`export`] makes one safetensors
//! file of a checkpoint, and [`Pretrained`] fills a rank's part of a model from such files. [`Export`] is the
//! inverse of that.

mod background;
mod calls;
mod cbor;
mod checkpoints;
mod draft;
mod export;
mod fields;
mod find;
mod fit;
mod folder;
mod history;
mod joint;
mod lineage;
mod load;
mod lock;
mod losses;
mod manifest;
mod marker;
mod metric;
mod notation;
mod other;
mod pretrained;
mod publish;
mod reserve;
mod room;
mod runs;
mod save;
mod schedule;
mod shards;
mod snapshot;
mod state_probe;
mod tensor_file;
mod user_state;

use std::fmt::Display;
use std::path::Path;

use burnring_core::{CommError, ErrorKind};

pub use checkpoints::Checkpoints;
pub use export::{export, export_ema};
pub use find::{best, newest};
pub use joint::JointCheckpoints;
pub use metric::Metric;
pub use pretrained::{Pretrained, Source};
pub use publish::Export;

/// The way out when the optimizer or the schedule is of another kind than the checkpoint's.
const RESET_ADVICE: &str =
    "Use the one that it was saved with, or drop its state with `Checkpoints::allow_reset`";

/// An error about a file or a folder. It reads as "`path` `problem`".
fn unusable(path: &Path, problem: impl Display) -> CommError {
    CommError::new(ErrorKind::Storage, format!("{} {problem}", path.display()))
}

fn unreadable(path: &Path, error: std::io::Error) -> CommError {
    match error.kind() {
        std::io::ErrorKind::NotFound => unusable(path, "is missing"),
        _ => unusable(path, format_args!("cannot be read: {error}")),
    }
}

fn misfit(difference: impl Display) -> CommError {
    CommError::new(ErrorKind::Mismatch, difference)
}

fn unrecordable(error: impl Display) -> CommError {
    CommError::new(ErrorKind::Backend, format!("Burn cannot make a record: {error}"))
}
