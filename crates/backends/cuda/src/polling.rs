use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind};

/// Most work is done by then, and a sleep would add much to it.
const EAGER: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(100);

/// Calls `is_done` until it says so, since the driver's own waits have no deadline. `awaited` names
/// what it asks about.
pub fn poll(
    awaited: &str,
    timeout: Option<Duration>,
    mut is_done: impl FnMut() -> CommResult<bool>,
) -> CommResult<()> {
    let start = Instant::now();
    while !is_done()? {
        let waited = start.elapsed();
        if let Some(timeout) = timeout.filter(|timeout| waited > *timeout) {
            let message = format!("{awaited} did not finish within {timeout:?}");
            return Err(CommError::new(ErrorKind::Timeout, message));
        }
        if waited < EAGER { std::thread::yield_now() } else { std::thread::sleep(NAP) }
    }
    Ok(())
}
