use std::collections::VecDeque;
use std::time::Duration;

use burnring_ir::TensorError;
use parking_lot::{Condvar, Mutex, MutexGuard};

/// Bounds the work that one device has been given and has not done, wherever the device is.
///
/// Only callers ever wait here. The threads that work a queue off never do, so a full queue cannot
/// hold up the work that would empty it.
pub(crate) struct Window {
    state: Mutex<State>,
    room: Condvar,
    name: String,
}

struct State {
    admitted: u64,
    done: u64,
    /// For each admitted job that carries data, its number and its size.
    loads: VecDeque<(u64, usize)>,
    bytes: usize,
    timeout: Duration,
    end: Option<TensorError>,
    /// A lost device still takes work, since its tensors keep their own causes and must be freed.
    loss: Option<TensorError>,
}

impl Window {
    const JOBS: u64 = 4096;
    /// A job that carries data waits while this much is queued. So one of any size gets its turn.
    const BYTES: usize = 256 << 20;

    pub(crate) fn new(name: &str, timeout: Duration) -> Self {
        let loads = VecDeque::new();
        let state = State { admitted: 0, done: 0, loads, bytes: 0, timeout, end: None, loss: None };
        Self { state: Mutex::new(state), room: Condvar::new(), name: name.to_owned() }
    }

    /// Waits for a place for a job that carries `bytes`. Fails if the device takes no more work.
    pub(crate) fn admit(&self, bytes: usize) -> Result<(), TensorError> {
        let mut state = self.state.lock();
        if !state.has_room(bytes, Self::JOBS) {
            self.await_room(&mut state, bytes);
        }
        if let Some(end) = &state.end {
            return Err(end.clone());
        }
        state.admitted += 1;
        if bytes > 0 {
            let load = (state.admitted, bytes.min(Self::BYTES));
            state.loads.push_back(load);
            state.bytes += load.1;
        }
        Ok(())
    }

    /// Waits for half the queue to be free, so that the caller is not woken for each job.
    #[cold]
    fn await_room(&self, state: &mut MutexGuard<'_, State>, bytes: usize) {
        while state.end.is_none() && !state.has_room(bytes, Self::JOBS / 2) {
            let (done, timeout) = (state.done, state.timeout);
            if self.room.wait_for(state, timeout).timed_out() && state.done == done {
                state.end.get_or_insert(self.overdue("work off its queue", timeout));
                self.room.notify_all();
            }
        }
    }

    pub(crate) fn release(&self, jobs: usize) {
        let state = &mut *self.state.lock();
        state.done = state.done.saturating_add(jobs as u64).min(state.admitted);
        while let Some((_, bytes)) = state.loads.pop_front_if(|(job, _)| *job <= state.done) {
            state.bytes -= bytes;
        }
        self.room.notify_all();
    }

    /// Refuses all further work with `error`, unless an earlier one stands.
    pub(crate) fn end(&self, error: TensorError) {
        self.state.lock().end.get_or_insert(error);
        self.room.notify_all();
    }

    pub(crate) fn note_loss(&self, error: TensorError) {
        self.state.lock().loss.get_or_insert(error);
    }

    /// Why the device will make no more values, if it will not.
    pub(crate) fn ending(&self) -> Option<TensorError> {
        let state = self.state.lock();
        state.loss.as_ref().or(state.end.as_ref()).cloned()
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.state.lock().timeout
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.state.lock().timeout = timeout;
    }

    pub(crate) fn overdue(&self, task: &str, timeout: Duration) -> TensorError {
        let advice = "if that is normal, raise BURNRING_TIMEOUT";
        let cause = format!("the device did not {task} in {timeout:?}; {advice}");
        TensorError::new(cause).on_device(&self.name)
    }
}

impl State {
    fn has_room(&self, bytes: usize, jobs: u64) -> bool {
        self.admitted - self.done < jobs && (bytes == 0 || self.bytes < Window::BYTES)
    }
}
