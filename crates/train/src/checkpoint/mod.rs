//! Checkpoints that load at any world size and under any strategy.
//!
//! [`Checkpoints`] saves and resumes a [`Trainer`](crate::Trainer), [`export`] makes one safetensors
//! file of a checkpoint, and [`Pretrained`] fills a rank's part of a model from such files.

mod background;
mod checkpoints;
mod draft;
mod export;
mod fields;
mod fit;
mod folder;
mod load;
mod lock;
mod manifest;
mod notation;
mod pretrained;
mod rehearsal;
mod runs;
mod save;
mod shards;
mod snapshot;
mod tensor_file;

use std::fmt::Display;
use std::path::Path;

use burnring_core::{CommError, ErrorKind};

pub use checkpoints::Checkpoints;
pub use export::export;
pub use pretrained::{Pretrained, Source};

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
