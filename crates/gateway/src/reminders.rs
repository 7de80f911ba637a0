//! Keeps an all-reduce from waiting for a part that Burn's client has not sent.
//!
//! That client holds back some dozens of operations for each device, until more follow or the device
//! is read. So a read of one result would wait for ever for the parts of the other devices.

use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const SHORTEST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Which devices the all-reduces of others are waiting for.
pub(crate) struct Reminders {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// `calls[a][b]` counts the all-reduces of device `a` that name device `b`.
    calls: Vec<Vec<u64>>,
    is_closed: bool,
}

impl Reminders {
    pub(crate) fn new(devices: usize) -> Self {
        let state = State { calls: vec![vec![0; devices]; devices], is_closed: false };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// Notes that `device`'s part of an all-reduce among `members` has arrived.
    pub(crate) fn arrived(&self, device: usize, members: impl Iterator<Item = usize>) {
        let mut state = self.state.lock();
        members.for_each(|member| state.calls[device][member] += 1);
        self.changed.notify_all();
    }

    /// Calls `flush` again and again while `device` is awaited, since the program may not have made
    /// its call yet. Returns after [`close`](Self::close).
    pub(crate) fn remind(&self, device: usize, flush: impl Fn()) {
        let mut state = self.state.lock();
        let mut pause = SHORTEST_PAUSE;
        while !state.is_closed {
            if state.awaits(device) {
                parking_lot::MutexGuard::unlocked(&mut state, &flush);
                let is_quiet = self.changed.wait_for(&mut state, pause).timed_out();
                pause = if is_quiet { LONGEST_PAUSE.min(2 * pause) } else { SHORTEST_PAUSE };
            } else {
                self.changed.wait(&mut state);
                pause = SHORTEST_PAUSE;
            }
        }
    }

    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.changed.notify_all();
    }
}

impl State {
    fn awaits(&self, device: usize) -> bool {
        std::iter::zip(&self.calls, &self.calls[device]).any(|(other, &own)| other[device] > own)
    }
}
