//! Closes sockets without losing what was sent on them.
//!
//! When a closed socket has input, unread or arriving later, the kernel resets the connection and
//! discards its unsent output. So a socket stays open, and its input is thrown away, until the peer
//! has acknowledged all of its output.

use std::io::{self, Read};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use socket2::SockRef;

/// How long a socket is kept for a peer that does not read. After that the kernel goes on alone.
const LINGER: Duration = Duration::from_secs(60);

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The sockets that are waiting to be closed. A thread runs for as long as there are any.
#[derive(Default)]
pub(crate) struct Closer {
    lingering: Mutex<Vec<(TcpStream, Instant)>>,
    emptied: Condvar,
}

impl Closer {
    /// Does not block.
    pub(crate) fn close(self: &Arc<Self>, stream: TcpStream) {
        if can_close(&stream) || stream.shutdown(Shutdown::Write).is_err() {
            return;
        }
        let mut lingering = self.lingering.lock();
        let this = Arc::clone(self);
        let thread = thread::Builder::new().name("burnring-close".to_owned());
        if !lingering.is_empty() || thread.spawn(move || this.run()).is_ok() {
            lingering.push((stream, Instant::now() + LINGER));
        }
    }

    pub(crate) fn wait(&self, timeout: Duration) {
        self.emptied.wait_while_for(&mut self.lingering.lock(), |all| !all.is_empty(), timeout);
    }

    fn run(&self) {
        let mut lingering = self.lingering.lock();
        loop {
            lingering.retain(|(stream, deadline)| !can_close(stream) && Instant::now() < *deadline);
            if lingering.is_empty() {
                self.emptied.notify_all();
                return;
            }
            MutexGuard::unlocked(&mut lingering, || thread::sleep(POLL_INTERVAL));
        }
    }
}

fn can_close(stream: &TcpStream) -> bool {
    // Bounded, since the peer may never stop sending.
    const DISCARD: u64 = 16 << 20;
    let peer_has_closed = match io::copy(&mut stream.take(DISCARD), &mut io::sink()) {
        Ok(discarded) => discarded < DISCARD,
        Err(error) => error.kind() != io::ErrorKind::WouldBlock,
    };
    // With no way to ask, the socket is kept until the peer closes its end.
    peer_has_closed || is_acknowledged(&stream.into()) == Some(true)
}

/// Whether the peer's kernel has all that was written, if this system tells.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(crate) fn is_acknowledged(socket: &SockRef<'_>) -> Option<bool> {
    use std::os::fd::AsRawFd;
    let mut outstanding: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one int through the pointer.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut outstanding) };
    (status == 0).then_some(outstanding == 0)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn is_acknowledged(_: &SockRef<'_>) -> Option<bool> {
    None
}
