use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::KEEP_ALIVE;
use crate::waits::{await_own_thread, spawn};

type Job = Box<dyn FnOnce() + Send>;

/// Runs a group's collectives one at a time, in the order in which they were made.
///
/// A blocking call runs on its caller's thread. Other calls are jobs, which a worker thread runs,
/// unless a thread that has to wait for them gets there first.
#[derive(Default)]
pub(crate) struct CallQueue {
    state: Mutex<State>,
    turn_passed: Condvar,
    job_ready: Condvar,
}

#[derive(Default)]
struct State {
    issued: u64,
    serving: u64,
    jobs: VecDeque<(u64, Job)>,
    has_worker: bool,
    is_closed: bool,
}

/// A call queue as a group's handles share it. With the last of them, its worker ends once it is idle.
#[derive(Default)]
pub(crate) struct OwnedCallQueue(Arc<CallQueue>);

impl std::ops::Deref for OwnedCallQueue {
    type Target = Arc<CallQueue>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl Drop for OwnedCallQueue {
    fn drop(&mut self) {
        self.state.lock().is_closed = true;
        self.job_ready.notify_one();
    }
}

/// The right to run a collective, until it is dropped.
pub(crate) struct Turn<'a>(&'a Arc<CallQueue>);

impl CallQueue {
    /// Takes the next ticket. If earlier calls are unfinished, `wait` is given the wait to run.
    #[inline]
    pub(crate) fn enter(self: &Arc<Self>, wait: impl FnOnce(&dyn Fn())) -> Turn<'_> {
        let mut state = self.state.lock();
        let ticket = state.issue();
        if state.serving != ticket {
            drop(state);
            wait(&|| self.help_until(ticket));
        }
        Turn(self)
    }

    /// Queues `job`, and returns its ticket.
    pub(crate) fn submit(self: &Arc<Self>, job: Job) -> u64 {
        let mut state = self.state.lock();
        let ticket = state.issue();
        state.jobs.push_back((ticket, job));
        self.rouse_worker(state);
        ticket
    }

    /// Runs jobs, or waits for whoever does, until all tickets before `ticket` are served.
    pub(crate) fn help_until(self: &Arc<Self>, ticket: u64) {
        let mut state = self.state.lock();
        while state.serving < ticket {
            if !self.run_ready_job(&mut state) {
                await_own_thread(|| self.turn_passed.wait(&mut state));
            }
        }
    }

    /// Runs the job of `ticket` and those before it, as far as no other thread does.
    pub(crate) fn help_with(self: &Arc<Self>, ticket: u64) {
        self.help_until(ticket);
        let mut state = self.state.lock();
        if state.serving == ticket {
            self.run_ready_job(&mut state);
        }
    }

    fn run_ready_job(self: &Arc<Self>, state: &mut MutexGuard<State>) -> bool {
        let serving = state.serving;
        let Some((_, job)) = state.jobs.pop_front_if(|(ticket, _)| *ticket == serving) else {
            return false;
        };
        MutexGuard::unlocked(state, || {
            let _turn = Turn(self);
            job();
        });
        true
    }

    fn rouse_worker(self: &Arc<Self>, mut state: MutexGuard<State>) {
        if !state.has_worker {
            let call_queue = self.clone();
            // Without a worker nothing overlaps, but whoever waits still runs the jobs.
            let started = spawn("burnring-worker", move || call_queue.work());
            state.has_worker = started.inspect_err(|error| burnring_core::warn(error)).is_ok();
        }
        self.job_ready.notify_one();
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state.lock();
        while self.run_ready_job(&mut state)
            || !(state.is_closed && state.jobs.is_empty()
                || await_own_thread(|| self.job_ready.wait_for(&mut state, KEEP_ALIVE)).timed_out())
            || !state.jobs.is_empty()
        {}
        state.has_worker = false;
    }
}

impl State {
    fn issue(&mut self) -> u64 {
        self.issued += 1;
        self.issued - 1
    }
}

impl Turn<'_> {
    /// Leaves the rest of this turn to `job`.
    pub(crate) fn hand_over(self, job: Job) {
        let call_queue = std::mem::ManuallyDrop::new(self).0;
        let mut state = call_queue.state.lock();
        let ticket = state.serving;
        state.jobs.push_front((ticket, job));
        call_queue.turn_passed.notify_all();
        call_queue.rouse_worker(state);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.serving += 1;
        self.0.turn_passed.notify_all();
        if !state.jobs.is_empty() {
            self.0.job_ready.notify_one();
        }
    }
}
