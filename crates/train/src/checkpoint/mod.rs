//! Checkpoints that load at any world size and under any strategy.

mod fields;
mod pretrained;
mod runs;
mod tensor_file;

use std::fmt::Display;
use std::path::Path;

use burnring_core::{CommError, ErrorKind};

pub use pretrained::{Pretrained, Source};

/// An error about a file or a folder. It reads as "`path` `problem`".
fn unusable(path: &Path, problem: impl Display) -> CommError {
    CommError::new(ErrorKind::Backend, format!("{} {problem}", path.display()))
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
