use std::panic::Location;

use burnring_core::CommError;

/// What was called, and where.
#[derive(Clone, Copy)]
pub(crate) struct Site {
    pub(crate) name: &'static str,
    pub(crate) location: &'static Location<'static>,
}

impl Site {
    #[track_caller]
    pub(crate) fn here(name: &'static str) -> Self {
        Self { name, location: Location::caller() }
    }

    /// The caller's file and line.
    pub(super) fn place(self) -> String {
        format!("{}:{}", self.location.file(), self.location.line())
    }

    /// Puts the call in front of `error`.
    pub(crate) fn blame(self, error: CommError) -> CommError {
        error.context(format_args!("{} at {}", self.name, self.place()))
    }
}
