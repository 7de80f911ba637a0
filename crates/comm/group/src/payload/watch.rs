//! Reads from a device that may be lost meanwhile, in which case Burn's read never returns.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use burn_std::id::StreamId;
use burnring_ir::TensorError;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Runs `read` on a thread of its own, which is left behind if the device has a `failure`.
pub(super) fn watched<T: Send + 'static>(
    read: impl FnOnce() -> Result<T, TensorError> + Send + 'static,
    failure: impl Fn() -> Option<TensorError>,
) -> Result<T, TensorError> {
    // Burn orders work by stream, and a new thread would have a new one.
    let (stream, (sender, receiver)) = (StreamId::current(), mpsc::sync_channel(1));
    thread::Builder::new()
        .name("burnring-read".to_owned())
        .spawn(move || drop(sender.send(TensorError::catching(|| stream.executes(read)))))
        .map_err(|error| TensorError::new(format_args!("cannot start a thread: {error}")))?;
    loop {
        let answer = receiver.recv_timeout(CHECK_INTERVAL);
        failure().map_or(Ok(()), Err)?;
        if !matches!(answer, Err(RecvTimeoutError::Timeout)) {
            return answer.map_err(TensorError::new)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_read_that_never_returns_ends_with_its_device() {
        let (_never, stuck) = mpsc::channel::<()>();
        let checks = Cell::new(0);
        let failure = || (checks.replace(checks.get() + 1) == 2).then(|| TensorError::new("lost"));

        let result = watched(move || stuck.recv().map_err(TensorError::new), failure);

        assert_eq!(result, Err(TensorError::new("lost")));
        assert_eq!(watched(|| Ok(StreamId::current()), || None), Ok(StreamId::current()));
    }
}
