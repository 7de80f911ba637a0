//! Threads that read from devices. Burn's own read has no deadline, and never returns if its device is
//! lost meanwhile, so no thread that must go on makes one itself.

use std::cell::Cell;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use burn_std::id::StreamId;
use burnring_ir::TensorError;
use parking_lot::Mutex;

type Job = Box<dyn FnOnce() + Send>;

/// The threads that wait for a job. One that is stuck in a read never comes back here.
static IDLE: Mutex<Vec<Sender<Job>>> = Mutex::new(Vec::new());

thread_local! {
    /// That of the job which this thread last worked for, since a payload knows no group.
    pub(crate) static TIMEOUT: Cell<Duration> = const { Cell::new(Duration::from_secs(30 * 60)) };
}

/// Starts `job` on an idle thread, or else on a new one. `deliver` gets its result.
pub(crate) fn start<T>(
    job: impl FnOnce() -> T + Send + 'static,
    deliver: impl FnOnce(T) + Send + 'static,
) -> Result<(), TensorError> {
    let idle = IDLE.lock().pop();
    let thread = idle.map_or_else(spawn, Ok)?;
    // Burn orders work by stream, and another thread would have another one.
    let (stream, itself) = (StreamId::current(), thread.clone());
    let run = move || {
        let result = stream.executes(job);
        // First, so that the caller's next read finds this thread.
        IDLE.lock().push(itself);
        deliver(result);
    };
    thread.send(Box::new(run)).map_err(|_| TensorError::new("a reading thread has ended"))
}

fn spawn() -> Result<Sender<Job>, TensorError> {
    let (sender, jobs) = mpsc::channel::<Job>();
    let thread = std::thread::Builder::new().name("burnring-read".to_owned());
    match thread.spawn(move || jobs.into_iter().for_each(|job| job())) {
        Ok(_) => Ok(sender),
        Err(error) => Err(TensorError::new(format_args!("cannot start a thread: {error}"))),
    }
}

/// Waits for `read`, which is left behind at the timeout, or if the device has a `failure`.
#[cfg(feature = "burn")]
pub(super) fn watched<T: Send + 'static>(
    read: impl FnOnce() -> Result<T, TensorError> + Send + 'static,
    failure: impl Fn() -> Option<TensorError>,
) -> Result<T, TensorError> {
    const CHECK_INTERVAL: Duration = Duration::from_millis(100);

    let (sender, receiver) = mpsc::sync_channel(1);
    let (began, timeout) = (std::time::Instant::now(), TIMEOUT.get());
    start(|| TensorError::catching(read), move |result| drop(sender.send(result)))?;
    while began.elapsed() < timeout {
        let answer = receiver.recv_timeout(CHECK_INTERVAL);
        failure().map_or(Ok(()), Err)?;
        if !matches!(answer, Err(mpsc::RecvTimeoutError::Timeout)) {
            return answer.map_err(TensorError::new)?;
        }
    }
    Err(TensorError::new(format_args!(
        "the GPU did not finish a read within {timeout:?}; if that is normal, raise BURNRING_TIMEOUT"
    )))
}

#[cfg(all(test, feature = "burn"))]
mod tests {
    use super::*;

    /// One test, since the threads are the whole process's.
    #[test]
    fn reads_share_a_thread_and_one_that_is_stuck_ends_with_its_device_or_its_time() {
        let whereabouts = || Ok((std::thread::current().id(), StreamId::current()));
        let first = watched(whereabouts, || None).unwrap();
        assert_eq!(first.1, StreamId::current());
        (0..20).for_each(|_| assert_eq!(watched(whereabouts, || None), Ok(first)));

        let (_never, stuck) = mpsc::channel::<()>();
        let checks = Cell::new(0);
        let failure = || (checks.replace(checks.get() + 1) == 2).then(|| TensorError::new("lost"));
        let result = watched(move || stuck.recv().map_err(TensorError::new), failure);
        assert_eq!(result, Err(TensorError::new("lost")));

        let (_never, stuck) = mpsc::channel::<()>();
        TIMEOUT.set(Duration::from_millis(250));
        let error = watched(move || stuck.recv().map_err(TensorError::new), || None).unwrap_err();
        assert!(error.root_cause().contains("within 250ms"), "{error}");
    }
}
