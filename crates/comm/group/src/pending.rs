use std::fmt;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use burnring_core::{CommError, CommResult, Counters, ErrorKind};
use burnring_ir::{Handle, TensorError};
use burnring_trace::Flight;
use parking_lot::{Condvar, Mutex};

use crate::ProcessGroup;
use crate::call::Operation;
use crate::site::Site;
use crate::waits::await_own_thread;

/// A call that is under way. It owns its buffer, and gives the result when it is waited for or
/// awaited, on any executor.
///
/// It makes progress by itself. If it is dropped, a collective or a send still runs, because other
/// ranks count on it, and a receive that no message has matched yet is withdrawn. Dropping the
/// last handle to the job waits up to 5 s for such calls. Different groups, and messages, do not
/// wait for each other.
///
/// A call on a card is done once it is queued there. Taking its result makes the caller's stream wait
/// for it, so whatever is computed before that overlaps with it.
#[must_use = "the call runs anyway, but its result and its error are lost"]
pub struct Pending<T> {
    slot: Arc<Slot<T>>,
    result: OnceLock<CommResult<T>>,
    /// Whether `poll` has given the result away.
    is_spent: bool,
    /// A collective's place in its group's order.
    ticket: Option<u64>,
    // Last, since dropping it may wait for calls that `slot` going away has withdrawn.
    group: ProcessGroup,
}

struct Slot<T> {
    state: Mutex<(Option<Outcome<T>>, Option<Waker>)>,
    filled: Condvar,
}

struct Outcome<T> {
    output: CommResult<Output<T>>,
    counted: Counters,
}

/// What a call gives.
pub(crate) enum Output<T> {
    Ready(T),
    /// Makes a stream wait for the call's work on the card, and gives the tensors that it will fill.
    Queued(Box<dyn FnOnce() -> CommResult<T> + Send>),
}

/// The other end of a [`Pending`].
pub(crate) struct Promise<T>(Arc<Slot<T>>);

impl<T> Pending<T> {
    /// `start` gets the promise, and returns the call's ticket if it has one.
    pub(crate) fn new(group: &ProcessGroup, start: impl FnOnce(Promise<T>) -> Option<u64>) -> Self {
        group.node().monitor.waits.enlist();
        let slot = Arc::new(Slot { state: Mutex::new((None, None)), filled: Condvar::new() });
        let ticket = start(Promise(slot.clone()));
        Self { slot, result: OnceLock::new(), is_spent: false, ticket, group: group.clone() }
    }

    /// Blocks until the call is done, and works on it meanwhile.
    pub fn wait(mut self) -> CommResult<T> {
        if self.peek().is_some()
            && let Some(result) = self.result.take()
        {
            return result;
        }
        let group = &self.group;
        group.node().monitor.waits.enlist();
        group.node().pace.while_blocked(|| {
            self.ticket.inspect(|ticket| group.call_queue.help_with(*ticket));
            let mut state = self.slot.state.lock();
            loop {
                match state.0.take() {
                    Some(outcome) => return outcome.claim(true),
                    None => await_own_thread(|| self.slot.filled.wait(&mut state)),
                }
            }
        })
    }

    /// Blocks until the call is done or `limit` has passed, and returns whether it is done. The call
    /// goes on either way.
    pub fn wait_for(&self, limit: Duration) -> bool {
        self.group.node().monitor.waits.enlist();
        if !self.is_done() {
            // Another thread that looks may have moved the result out of the slot.
            let is_open =
                |state: &mut (Option<_>, _)| state.0.is_none() && self.result.get().is_none();
            self.group.node().pace.while_blocked(|| {
                self.slot.filled.wait_while_for(&mut self.slot.state.lock(), is_open, limit)
            });
        }
        self.is_done()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.slot.state.lock().0.is_some() || self.result.get().is_some() || self.is_spent
    }

    /// The result so far: `NotInit` while the call is under way, and `Errored` if it failed.
    pub fn state(&self) -> Handle<&T> {
        match self.peek() {
            None => Handle::NotInit,
            Some(Ok(value)) => Handle::Existing(value),
            Some(Err(error)) => Handle::Errored(TensorError::from_error(error)),
        }
    }

    fn peek(&self) -> Option<&CommResult<T>> {
        // The lock is held until the result is in its new place.
        let mut state = self.slot.state.lock();
        match state.0.take() {
            Some(outcome) => Some(self.result.get_or_init(|| outcome.claim(false))),
            None if self.is_spent => Some(self.result.get_or_init(|| {
                Err(CommError::new(ErrorKind::InvalidCall, "the call's result was awaited before"))
            })),
            None => self.result.get(),
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = CommResult<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.group.node().monitor.waits.enlist();
        self.slot.state.lock().1 = Some(context.waker().clone());
        self.is_spent = self.peek().is_some();
        self.result.take().map_or(Poll::Pending, Poll::Ready)
    }
}

/// The result is only ever moved out, never pinned.
impl<T> Unpin for Pending<T> {}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}

impl<T> Outcome<T> {
    /// However often the call itself waited for a device, its caller did so at most once.
    fn claim(mut self, has_waited: bool) -> CommResult<T> {
        self.counted.blocking_reads = self.counted.blocking_reads.min(has_waited.into());
        self.counted.add();
        self.output?.finish()
    }
}

impl<T> Output<T> {
    #[inline]
    pub(crate) fn finish(self) -> CommResult<T> {
        match self {
            Self::Ready(value) => Ok(value),
            Self::Queued(restore) => restore(),
        }
    }
}

impl<T: 'static> Output<T> {
    pub(crate) fn map<U>(self, change: impl FnOnce(T) -> U + Send + 'static) -> Output<U> {
        match self {
            Self::Ready(value) => Output::Ready(change(value)),
            Self::Queued(restore) => Output::Queued(Box::new(|| restore().map(change))),
        }
    }
}

impl<T: 'static> Output<Vec<T>> {
    /// For a call that has one output.
    pub(crate) fn only(self) -> Output<T> {
        self.map(|mut outputs| outputs.swap_remove(0))
    }
}

impl<T> Promise<T> {
    pub(crate) fn fulfil(self, result: CommResult<T>) {
        self.fulfil_with(result.map(Output::Ready), Counters::default());
    }

    pub(crate) fn fulfil_with(self, output: CommResult<Output<T>>, counted: Counters) {
        let mut state = self.0.state.lock();
        state.0 = Some(Outcome { output, counted });
        let waker = state.1.take();
        drop(state);
        self.0.filled.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    pub(crate) fn is_abandoned(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

/// Turns a panic in a user's `Payload`, on a thread that is not the user's, into the call's error.
pub(crate) fn catching<T>(work: impl FnOnce() -> T) -> CommResult<T> {
    TensorError::catching(|| Ok(work())).map_err(|panic| {
        CommError::new(ErrorKind::Aborted, format!("a call in the background panicked: {panic}"))
    })
}

impl ProcessGroup {
    /// Queues a collective behind all that were made before it.
    #[track_caller]
    pub(crate) fn call_async<T: Send + 'static>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Operation) -> CommResult<T> + Send + 'static,
    ) -> Pending<T> {
        self.queue_async(name, |operation| body(operation).map(Output::Ready))
    }

    /// [`call_async`](Self::call_async) for a call whose results may be on a card.
    #[track_caller]
    pub(crate) fn queue_async<T: Send + 'static>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Operation) -> CommResult<Output<T>> + Send + 'static,
    ) -> Pending<T> {
        let (site, member, in_flight) = (Site::here(name), self.member.clone(), self.lease.begin());
        let flight = Flight::collective(member.track.clone(), name, site.location);
        Pending::new(self, |promise| {
            let job = move || {
                let (call, counted) =
                    Counters::apart(|| catching(|| member.run(flight, site, body)));
                let (result, refusal) =
                    call.unwrap_or_else(|panic| (Err(member.scope.fail(panic)), None));
                promise.fulfil_with(result, counted);
                refusal.into_iter().for_each(|refusal| member.settle(refusal));
                drop((member, in_flight));
            };
            Some(self.call_queue.submit(Box::new(job)))
        })
    }
}
