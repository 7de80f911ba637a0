use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use burnring_core::warn;
use parking_lot::{Condvar, Mutex, MutexGuard};

/// A deadline for something that no thread of ours waits for. Dropping it calls it off.
pub(crate) struct Alarm(Option<Key>);

type Key = (Instant, u64);

struct Clock {
    alarms: BTreeMap<Key, Box<dyn FnOnce() + Send>>,
    count: u64,
    has_thread: bool,
    /// When the thread will look again, if it is asleep until a set time.
    wakes: Option<Instant>,
}

static CLOCK: Mutex<Clock> =
    Mutex::new(Clock { alarms: BTreeMap::new(), count: 0, has_thread: false, wakes: None });
static EARLIER: Condvar = Condvar::new();

impl Alarm {
    /// Calls `ring` after `delay`, on a thread that all alarms share.
    pub(crate) fn after(delay: Duration, ring: impl FnOnce() + Send + 'static) -> Self {
        let Some(due) = Instant::now().checked_add(delay) else { return Self(None) };
        let mut clock = CLOCK.lock();
        clock.count += 1;
        let key = (due, clock.count);
        clock.alarms.insert(key, Box::new(ring));
        if !clock.has_thread {
            clock.has_thread = super::spawn("alarms", keep_time).map_err(warn).is_ok();
        } else if clock.wakes.is_none_or(|wakes| due < wakes) {
            clock.wakes = Some(due);
            EARLIER.notify_one();
        }
        Self(Some(key))
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        let ring = self.0.and_then(|key| CLOCK.lock().alarms.remove(&key));
        drop(ring);
    }
}

fn keep_time() {
    let mut clock = CLOCK.lock();
    loop {
        let now = Instant::now();
        if let Some(due) = clock.alarms.first_entry().filter(|first| first.key().0 <= now) {
            let ring = due.remove();
            MutexGuard::unlocked(&mut clock, ring);
            continue;
        }
        // Sleeping on for an alarm that was called off spares each later one from waking the thread.
        let first = clock.alarms.keys().next().map(|(due, _)| *due);
        clock.wakes = first.into_iter().chain(clock.wakes.filter(|wakes| *wakes > now)).min();
        match clock.wakes {
            Some(wakes) => _ = EARLIER.wait_until(&mut clock, wakes),
            None => EARLIER.wait(&mut clock),
        }
    }
}
