//! Sleeping until a link is ready or another thread has news.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use burnring_core::{Interest, RawSocket};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::BorrowedFd;

/// The threads that sleep on a node's links.
#[derive(Default)]
pub(crate) struct Sleepers {
    alarms: Mutex<Vec<Arc<Alarm>>>,
    any: AtomicBool,
}

impl Sleepers {
    /// Adds this thread, and returns the alarm to sleep on. It has none where it cannot get one.
    pub(super) fn join(&self) -> Option<Arc<Alarm>> {
        thread_local!(static ALARM: Option<Arc<Alarm>> = Alarm::new().map(Arc::new));
        let alarm = ALARM.try_with(Clone::clone).ok()??;
        let mut alarms = self.alarms.lock();
        alarms.push(alarm.clone());
        self.any.store(true, Ordering::SeqCst);
        Some(alarm)
    }

    pub(super) fn leave(&self, alarm: &Arc<Alarm>) {
        let mut alarms = self.alarms.lock();
        let before = alarms.len();
        alarms.retain(|other| !Arc::ptr_eq(other, alarm));
        self.any.store(!alarms.is_empty(), Ordering::SeqCst);
        if alarms.len() == before {
            alarm.silence();
        }
    }

    #[inline]
    pub(crate) fn wake_all(&self) {
        if self.any.load(Ordering::SeqCst) {
            let mut alarms = self.alarms.lock();
            alarms.drain(..).for_each(|alarm| alarm.ring());
            self.any.store(false, Ordering::SeqCst);
        }
    }
}

/// Waits for any of `sockets`, and returns whether each is ready.
///
/// The caller keeps the sockets open for the length of the call, as links promise to.
pub(super) fn wait_for(sockets: &[(RawSocket, Interest)], limit: Duration) -> Vec<bool> {
    let to_poll = |&(socket, interest): &(RawSocket, Interest)| {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, interest.read);
        flags.set(PollFlags::OUT, interest.write);
        // SAFETY: the socket stays open until this function returns. `poll` only looks at its state,
        // so even a wrong number from a faulty link could not harm another owner.
        PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(socket) }, flags)
    };
    let mut polled: Vec<_> = sockets.iter().map(to_poll).collect();
    let timeout = Timespec::try_from(limit).unwrap_or_default();
    if polled.is_empty() || poll(&mut polled, Some(&timeout)).is_err() {
        std::thread::sleep(limit.min(Duration::from_millis(1)));
    }
    polled.iter().map(|socket| !socket.revents().is_empty()).collect()
}

/// A socket that another thread can make ready.
pub(super) struct Alarm {
    #[cfg(unix)]
    ends: (std::os::unix::net::UnixStream, std::os::unix::net::UnixStream),
}

#[cfg(unix)]
impl Alarm {
    fn new() -> Option<Self> {
        let ends = std::os::unix::net::UnixStream::pair().ok()?;
        ends.0.set_nonblocking(true).and(ends.1.set_nonblocking(true)).ok()?;
        Some(Self { ends })
    }

    pub(super) fn socket(&self) -> RawSocket {
        std::os::fd::AsRawFd::as_raw_fd(&self.ends.0)
    }

    fn ring(&self) {
        let _ = std::io::Write::write(&mut &self.ends.1, &[0]);
    }

    fn silence(&self) {
        let _ = std::io::Read::read(&mut &self.ends.0, &mut [0; 8]);
    }
}

/// Without alarms, threads sleep in short naps.
#[cfg(not(unix))]
impl Alarm {
    fn new() -> Option<Self> {
        None
    }

    pub(super) fn socket(&self) -> RawSocket {
        RawSocket::MAX
    }

    fn ring(&self) {}

    fn silence(&self) {}
}
