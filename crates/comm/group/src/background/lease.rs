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
    /// The calls in the background, and those of them that are [owed](Lease::owe).
    in_flight: Mutex<(usize, usize)>,
    drained: Condvar,
}

/// Held by a call in the background.
pub(crate) struct InFlight {
    count: Arc<Count>,
    is_owed: bool,
}

impl Lease {
    pub(crate) fn begin(&self) -> InFlight {
        self.add(false)
    }

    /// Begins a call that its caller takes for done, and that is therefore waited for to its end.
    pub(crate) fn owe(&self) -> InFlight {
        self.add(true)
    }

    fn add(&self, is_owed: bool) -> InFlight {
        let (all, owed) = &mut *self.0.in_flight.lock();
        (*all, *owed) = (*all + 1, *owed + usize::from(is_owed));
        InFlight { count: self.0.clone(), is_owed }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let (all, owed) = &mut *self.count.in_flight.lock();
        (*all, *owed) = (*all - 1, *owed - usize::from(self.is_owed));
        self.count.drained.notify_all();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let mut in_flight = self.0.in_flight.lock();
            self.0.drained.wait_while(&mut in_flight, |(_, owed)| *owed > 0);
            self.0.drained.wait_while_for(&mut in_flight, |(all, _)| *all > 0, LINGER);
        }
    }
}
