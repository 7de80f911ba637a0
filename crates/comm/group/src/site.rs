use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::Location;

use burnring_core::CommError;

/// What was called, and where.
#[derive(Clone, Copy)]
pub(crate) struct Site {
    pub(crate) name: &'static str,
    pub(crate) location: &'static Location<'static>,
}

/// The line of a user's program on whose behalf a layer above the groups makes calls.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct UserLine {
    location: &'static Location<'static>,
    /// How the paths of that layer's own files start.
    sources: &'static str,
}

/// Keeps a [`UserLine`] in force on this thread.
#[doc(hidden)]
#[must_use]
#[derive(Debug)]
pub struct UserLineGuard {
    outer: Option<UserLine>,
    _stays_on_its_thread: PhantomData<*const ()>,
}

thread_local!(static USER_LINE: Cell<Option<UserLine>> = const { Cell::new(None) });

impl Site {
    #[inline]
    #[track_caller]
    pub(crate) fn here(name: &'static str) -> Self {
        let caller = Location::caller();
        // A closure of the user's that the layer runs keeps its own lines.
        let line = USER_LINE.get().filter(|line| caller.file().starts_with(line.sources));
        Self { name, location: line.map_or(caller, |line| line.location) }
    }

    /// Has the calls that this crate makes in order to finish this one cite its line.
    pub(crate) fn stand_in(self) -> UserLineGuard {
        let sources = &file!()[..file!().len() - "site.rs".len()];
        UserLine { location: self.location, sources }.enter()
    }

    /// The caller's file and line.
    pub(crate) fn place(self) -> String {
        format!("{}:{}", self.location.file(), self.location.line())
    }

    /// Puts the call in front of `error`.
    pub(crate) fn blame(self, error: CommError) -> CommError {
        error.context(format_args!("{} at {}", self.name, self.place()))
    }
}

impl UserLine {
    /// The caller's line, or the user's if the caller is itself in a file under `sources`.
    #[track_caller]
    pub fn here(sources: &'static str) -> Self {
        Self { location: Site::here("").location, sources }
    }

    /// Until the guard is dropped, this thread's calls from the layer's files cite this line.
    pub fn enter(self) -> UserLineGuard {
        UserLineGuard { outer: USER_LINE.replace(Some(self)), _stays_on_its_thread: PhantomData }
    }
}

impl Drop for UserLineGuard {
    fn drop(&mut self) {
        USER_LINE.set(self.outer);
    }
}
