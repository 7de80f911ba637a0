//! Waiting for something that can only be polled, and that may never happen.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind};

/// Most collectives are done by then, and a sleep would add much to them.
const EAGER: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(100);

/// What ends a wait early.
#[derive(Clone, Copy)]
pub(crate) struct Watch<'a> {
    /// Set from another thread, when the group has failed.
    pub(crate) aborted: &'a OnceLock<CommError>,
    /// How long each wait may take.
    pub(crate) timeout: Option<Duration>,
}

impl Watch<'_> {
    pub(crate) fn check(&self) -> CommResult<()> {
        self.aborted.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Calls `is_done` until it says so. `awaited` names what it asks about.
    pub(crate) fn until(
        &self,
        awaited: &str,
        mut is_done: impl FnMut() -> CommResult<bool>,
    ) -> CommResult<()> {
        let start = Instant::now();
        while !is_done()? {
            self.check()?;
            let waited = start.elapsed();
            if let Some(timeout) = self.timeout.filter(|timeout| waited > *timeout) {
                let message = format!("{awaited} did not finish within {timeout:?}");
                return Err(CommError::new(ErrorKind::Timeout, message));
            }
            if waited < EAGER { std::thread::yield_now() } else { std::thread::sleep(NAP) }
        }
        Ok(())
    }
}
