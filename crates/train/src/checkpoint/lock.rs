use std::fs::{File, TryLockError};
use std::path::Path;

use burnring_core::CommResult;

use super::unusable;

/// Keeps other saves out of a directory, since each would remove the other's unfinished files. It
/// ends with its process.
pub(super) struct Lock(File);

impl Lock {
    /// Gives none where a folder cannot be locked, as on Windows and some network file systems.
    pub(super) fn on(directory: &Path) -> CommResult<Option<Self>> {
        let Ok(file) = File::open(directory) else { return Ok(None) };
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::Error(_)) => Ok(None),
            Err(TryLockError::WouldBlock) => Err(unusable(
                directory,
                "is being saved to by another job or another `Checkpoints`",
            )),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not do while a child that is being started has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}
