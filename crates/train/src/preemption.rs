//! Turns a scheduler's signal into a request to stop. Signals belong to the process, and so does
//! everything here.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use burnring_core::{CommError, CommResult, ErrorKind};
use parking_lot::Mutex;

/// The code for a process to exit with once it has [stopped by agreement] and saved. It is
/// `EX_TEMPFAIL`, "try again later". `burnring run` restarts no such process, and passes the code on.
///
/// [stopped by agreement]: crate::Trainer::is_preempted
pub const PREEMPTED_EXIT_CODE: u8 = 75;

static IS_REQUESTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// The latest trainer's grace period, once the signals are being watched.
static GRACE: Mutex<Option<Duration>> = Mutex::new(None);

pub(crate) fn watch(grace: Duration) -> CommResult<()> {
    let mut known = GRACE.lock();
    if known.is_none() {
        start_watching().map_err(|error| {
            CommError::new(ErrorKind::Startup, format!("cannot watch for signals: {error}"))
        })?;
    }
    *known = Some(grace);
    Ok(())
}

pub(crate) fn is_requested() -> bool {
    IS_REQUESTED.load(Ordering::Relaxed)
}

#[cfg(unix)]
fn start_watching() -> io::Result<()> {
    use burnring_core::warn;
    use signal_hook::consts::{SIGTERM, SIGUSR1};
    use signal_hook::low_level::{emulate_default_handler, signal_name};

    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGUSR1])?;
    for signal in [SIGTERM, SIGUSR1] {
        signal_hook::flag::register(signal, IS_REQUESTED.clone())?;
    }
    let watch = move || {
        let Some(signal) = signals.forever().next() else { return };
        let grace = GRACE.lock().unwrap_or_default();
        std::thread::sleep(grace);
        let name = signal_name(signal).unwrap_or("the signal");
        // The process must end even if its standard error has gone with the launcher.
        let _ = std::panic::catch_unwind(|| {
            warn(format_args!("this process still runs {grace:?} after {name}, and is ended"));
        });
        let _ = emulate_default_handler(signal);
    };
    std::thread::Builder::new().name("burnring-signals".to_owned()).spawn(watch).map(drop)
}

#[cfg(not(unix))]
fn start_watching() -> io::Result<()> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "stop_on_signal works on Unix only"))
}
