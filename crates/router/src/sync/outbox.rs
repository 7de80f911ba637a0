use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

/// Piles up work from many threads for one, which takes the whole pile at a time.
///
/// Waking a thread costs as much as many operations. So a taker that finds little lingers for more
/// before it takes it, and only work that somebody waits for cuts that short.
pub(crate) struct Outbox<P> {
    state: Mutex<State<P>>,
    filled: Condvar,
    emptied: Condvar,
}

/// What an [`Outbox`] holds.
pub(crate) trait Pile: Default {
    fn items(&self) -> usize;

    /// Whether those who add bulk data should wait.
    fn is_heavy(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// It may wait for a batch to form.
    Batched,
    /// Somebody waits for it.
    Urgent,
}

#[derive(Default)]
struct State<P> {
    pile: P,
    is_urgent: bool,
    is_closed: bool,
    taker: Taker,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Taker {
    #[default]
    Busy,
    Lingering,
    Asleep,
}

const LINGER: Duration = Duration::from_micros(100);
/// A pile that is worth taking at once.
const FULL_BATCH: usize = 1024;

impl<P: Pile> Outbox<P> {
    /// Lets `add` add to the pile. If the outbox is closed, `add` is dropped with no lock held.
    pub(crate) fn put(&self, pace: Pace, add: impl FnOnce(&mut P)) {
        let mut state = self.state.lock();
        if state.is_closed {
            return drop(state);
        }
        add(&mut state.pile);
        state.is_urgent |= pace == Pace::Urgent || state.pile.items() >= FULL_BATCH;
        if state.taker == Taker::Asleep || state.taker == Taker::Lingering && state.is_urgent {
            state.taker = Taker::Busy;
            drop(state);
            self.filled.notify_one();
        }
    }

    /// Waits while the pile is heavy.
    pub(crate) fn await_room(&self) {
        let is_full = |state: &mut State<P>| state.pile.is_heavy() && !state.is_closed;
        self.emptied.wait_while(&mut self.state.lock(), is_full);
    }

    /// Refuses more work. What is there can still be taken.
    pub(crate) fn close(&self) {
        self.state.lock().is_closed = true;
        self.filled.notify_all();
        self.emptied.notify_all();
    }

    /// Swaps the pile for the empty `spare`, and returns whether the outbox may still hold more.
    /// If there is nothing, it calls `before_sleep` and waits, for at most `limit`.
    pub(crate) fn take(
        &self,
        spare: &mut P,
        limit: Option<Duration>,
        before_sleep: impl FnOnce(),
    ) -> bool {
        let mut state = self.state.lock();
        if !state.is_urgent && !state.is_closed {
            state.taker = Taker::Lingering;
            self.filled.wait_for(&mut state, LINGER);
        }
        let is_idle = |state: &mut State<P>| state.pile.items() == 0 && !state.is_closed;
        if is_idle(&mut state) {
            state.taker = Taker::Busy;
            MutexGuard::unlocked(&mut state, before_sleep);
            if is_idle(&mut state) {
                state.taker = Taker::Asleep;
                match limit {
                    Some(limit) => _ = self.filled.wait_for(&mut state, limit),
                    None => self.filled.wait(&mut state),
                }
            }
        }
        (state.taker, state.is_urgent) = (Taker::Busy, false);
        std::mem::swap(&mut state.pile, spare);
        self.emptied.notify_all();
        !state.is_closed
    }
}

impl<P: Default> Default for Outbox<P> {
    fn default() -> Self {
        Self { state: Mutex::default(), filled: Condvar::new(), emptied: Condvar::new() }
    }
}
