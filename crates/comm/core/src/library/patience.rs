use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use crate::{CommError, CommResult, ErrorKind};

const TICK: Duration = Duration::from_millis(20);

/// Runs a `step` that cannot be interrupted and may never end, such as a library's own start-up, on a
/// thread of its own. Leaves it behind there when `check` fails, or after about `limit`.
///
/// `what` names the step in errors. Openers pass [`Bootstrap::check`](crate::Bootstrap::check) and
/// the connect timeout.
pub fn wait_for<T: Send + 'static>(
    what: &str,
    limit: Duration,
    check: impl Fn() -> CommResult<()>,
    step: impl FnOnce() -> CommResult<T> + Send + 'static,
) -> CommResult<T> {
    let failed = |kind, why: &str| CommError::new(kind, format!("{what} {why}"));
    let (report, outcome) = mpsc::channel();
    std::thread::Builder::new()
        .name("burnring-library".into())
        .spawn(move || drop(report.send(step())))
        .map_err(|error| failed(ErrorKind::Limit, &format!("got no thread: {error}")))?;
    for _ in 0..=limit.as_millis() / TICK.as_millis() {
        match outcome.recv_timeout(TICK) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => check()?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(failed(ErrorKind::Backend, "panicked"));
            }
        }
    }
    let why = format!("did not end in {limit:?}; BURNRING_CONNECT_TIMEOUT sets that time");
    Err(failed(ErrorKind::Timeout, &why))
}
