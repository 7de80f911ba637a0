//! What one forward and backward pass remembers about its communication.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, OnceLock};

use burn::Tensor;
use burn_autodiff::ops::NodeGuard;
use burnring_core::{CommError, CommResult, ErrorKind, warn};
use burnring_group::ProcessGroup;

use crate::custom;

/// One forward pass and the backward pass that follows it. Several may be under way, and they nest.
#[derive(Default)]
pub(crate) struct Pass {
    failure: Arc<OnceLock<CommError>>,
    communicated: bool,
    /// The groups of forward's collectives, once for each call.
    groups: Vec<ProcessGroup>,
    /// The latest [`custom`] operation, through which the graph reaches all earlier ones.
    latest: Option<NodeGuard>,
}

thread_local! {
    static CURRENT: RefCell<Option<Pass>> = const { RefCell::new(None) };
    static COMMUNICATIONS: Cell<u64> = const { Cell::new(0) };
}

impl Pass {
    /// Runs `work` as a part of this pass.
    pub(crate) fn forward<T>(&mut self, work: impl FnOnce() -> T) -> T {
        /// Puts both passes back, also after a panic.
        struct Scope<'a> {
            pass: &'a mut Pass,
            outer: Option<Pass>,
        }

        impl Drop for Scope<'_> {
            fn drop(&mut self) {
                *self.pass = CURRENT.replace(self.outer.take()).unwrap_or_default();
            }
        }

        let _scope = Scope { outer: CURRENT.replace(Some(std::mem::take(self))), pass: self };
        work()
    }

    /// Like [`forward`](Self::forward), but an error ends the groups that the pass has used. Their
    /// other ranks may have gone on, and would wait for this one or meet its next pass in backward.
    pub(crate) fn try_forward<T>(&mut self, work: impl FnOnce() -> CommResult<T>) -> CommResult<T> {
        self.forward(work).map_err(|error| {
            self.groups.iter().for_each(|group| group.abort(&error));
            match error.kind() {
                // That kind promises a group that is still usable.
                ErrorKind::ErroredInput if !self.groups.is_empty() => {
                    CommError::new(ErrorKind::Aborted, error)
                }
                _ => error,
            }
        })
    }

    /// Whether forward involved other ranks, which then count on this rank to run backward.
    pub(crate) fn communicated(&self) -> bool {
        self.communicated
    }

    pub(crate) fn groups(&self) -> &[ProcessGroup] {
        &self.groups
    }

    /// Returns `loss` such that backward from it runs every custom operation of the pass, also
    /// those whose result this rank's loss does not use.
    pub(crate) fn seal<const D: usize>(&mut self, loss: Tensor<D>) -> Tensor<D> {
        match self.latest.take() {
            Some(latest) => custom::after(latest, loss),
            None => loss,
        }
    }

    /// The first failure in backward.
    pub(crate) fn check(&self) -> CommResult<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

/// Notes that the current pass involves other ranks.
pub(crate) fn communicates() {
    with_current(|pass| pass.communicated = true);
    COMMUNICATIONS.set(COMMUNICATIONS.get() + 1);
}

/// Runs `work`, and says whether any pass in it involved other ranks.
pub(crate) fn watching<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let before = COMMUNICATIONS.get();
    (work(), COMMUNICATIONS.get() > before)
}

/// Like [`communicates`], for a collective on `group`.
pub(crate) fn communicates_on(group: &ProcessGroup) {
    communicates();
    with_current(|pass| pass.groups.push(group.clone()));
}

/// Returns a function that fails the pass that is current now, even when it no longer is.
pub(crate) fn reporter() -> impl FnOnce(CommError) + Send + 'static {
    let failure = with_current(|pass| pass.failure.clone());
    move |error| match failure {
        Some(first) => drop(first.set(error)),
        None => warn(format_args!(
            "{error}. What depends on it is NaN. To get this as an error, run the model in a \
             Trainer or in `parallel::differentiate`"
        )),
    }
}

/// Makes `operation` the latest of the current pass.
pub(crate) fn set_latest(operation: NodeGuard) {
    with_current(|pass| pass.latest = Some(operation));
}

/// Takes the latest operation of the current pass, for the next one to follow.
pub(crate) fn take_latest() -> Option<NodeGuard> {
    with_current(|pass| pass.latest.take()).flatten()
}

fn with_current<T>(change: impl FnOnce(&mut Pass) -> T) -> Option<T> {
    CURRENT.with_borrow_mut(|current| current.as_mut().map(change))
}
