//! Carries an error out of a `forward` that returns a plain tensor, as an exception would.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use burnring_core::{CommError, CommResult};

thread_local!(static IS_CAUGHT: Cell<bool> = const { Cell::new(false) });

/// Runs `forward`, and returns the error of the first planned layer or block in it that fails.
///
/// A trainer's steps, `evaluate` and `together` do this already. Where nothing does, or in a program that is
/// built with `panic = "abort"`, such a failure is a panic with the error's text.
pub fn try_forward<T>(forward: impl FnOnce() -> T) -> CommResult<T> {
    let outer = IS_CAUGHT.replace(cfg!(panic = "unwind"));
    let outcome = catch_unwind(AssertUnwindSafe(forward));
    IS_CAUGHT.set(outer);
    outcome.map_err(|cause| *cause.downcast::<CommError>().unwrap_or_else(|it| resume_unwind(it)))
}

/// Unwinds to the nearest [`try_forward`] if `result` is an error.
#[track_caller]
pub(crate) fn or_unwind<T>(result: CommResult<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) if IS_CAUGHT.get() => resume_unwind(Box::new(error)),
        Err(error) => {
            panic!("{error}. To get this as an error, call the model in `plan::try_forward`")
        }
    }
}
