use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// How long the last handle to a job waits for calls that nobody waited for.
const LINGER: Duration = Duration::from_secs(5);

/// Held by every handle that a user has to one job. The process may end when the last is dropped,
/// so calls in the background then get a moment to finish, which the other ranks may need.
#[derive(Default)]
pub(crate) struct Lease(Arc<Count>);

#[derive(Default)]
struct Count {
    in_flight: Mutex<usize>,
    drained: Condvar,
}

/// Held by a call in the background.
pub(crate) struct InFlight(Arc<Count>);

impl Lease {
    pub(crate) fn begin(&self) -> InFlight {
        *self.0.in_flight.lock() += 1;
        InFlight(self.0.clone())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        *self.0.in_flight.lock() -= 1;
        self.0.drained.notify_all();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.0.drained.wait_while_for(&mut self.0.in_flight.lock(), |count| *count > 0, LINGER);
        }
    }
}
