use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;

use burnring_core::{Interest, Link, RawSocket, Wakeup};
use socket2::SockRef;

use crate::closer::Closer;

/// The least that a read asks for, so that a header and a small payload cost one system call.
const SMALL_READ: usize = 4 << 10;

/// The most that a link buffers. It is reduced from while it is still in the cache.
const LARGE_READ: usize = 256 << 10;

/// What the buffers of all of a rank's links may add up to, down to [`SMALL_READ`] each.
const BUFFER_BUDGET: usize = 8 << 20;

/// The most parts that every system takes in one write.
const MAX_PARTS: usize = 1024;

/// A program may have restored the default action of SIGPIPE, which is to kill it.
#[cfg(target_os = "linux")]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(target_os = "linux"))]
const SEND_FLAGS: i32 = 0;

/// A non-blocking socket, and a buffer that grows only as far as `peek` is asked to show.
pub(crate) struct TcpLink {
    /// `None` only while the link is dropped.
    stream: Option<TcpStream>,
    buffer: Vec<u8>,
    unread: Range<usize>,
    buffer_limit: usize,
    closer: Arc<Closer>,
}

impl TcpLink {
    pub(crate) fn new(stream: TcpStream, closer: Arc<Closer>, world_size: usize) -> Self {
        #[cfg(target_os = "linux")]
        if stream.peer_addr().is_ok_and(|peer| peer.ip().is_loopback()) {
            tune_for_loopback(&stream);
        }
        let share = BUFFER_BUDGET / world_size.next_power_of_two();
        let buffer_limit = share.clamp(SMALL_READ, LARGE_READ);
        Self { stream: Some(stream), buffer: Vec::new(), unread: 0..0, buffer_limit, closer }
    }

    fn stream(&self) -> &TcpStream {
        self.stream.as_ref().expect("the link is alive")
    }

    #[cfg(unix)]
    fn raw_socket(&self) -> RawSocket {
        std::os::fd::AsRawFd::as_raw_fd(self.stream())
    }

    #[cfg(windows)]
    fn raw_socket(&self) -> RawSocket {
        std::os::windows::io::AsRawSocket::as_raw_socket(self.stream())
    }
}

impl Link for TcpLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let parts = &parts[..parts.len().min(MAX_PARTS)];
        SockRef::from(self.stream()).send_vectored_with_flags(parts, SEND_FLAGS)
    }

    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            // No more than is wanted: what follows may have a place of its own to be read into.
            let size = wanted.clamp(SMALL_READ, self.buffer_limit);
            if self.buffer.len() < size {
                self.buffer = vec![0; size.next_power_of_two()];
            }
            let stream = self.stream.as_ref().expect("the link is alive");
            self.unread = 0..read(stream, &mut self.buffer[..size])?;
        }
        Ok(&self.buffer[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        assert!(count <= self.unread.len(), "consumed more than was shown");
        self.unread.start += count;
    }

    fn recv(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() && into.len() >= SMALL_READ {
            return read(self.stream(), into);
        }
        let count = self.peek(into.len())?.read(into)?;
        self.consume(count);
        Ok(count)
    }

    fn before_sleep(&mut self, interest: Interest) -> Wakeup {
        if interest.read && !self.unread.is_empty() {
            return Wakeup::Now;
        }
        Wakeup::Socket(self.raw_socket(), interest)
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        if let Some(stream) = self.stream.take() {
            self.closer.close(stream);
        }
    }
}

/// Real networks keep the system's choices. The link works the same if either option is refused.
#[cfg(target_os = "linux")]
fn tune_for_loopback(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    // There is no congestion to control, and the pacing of BBR halves the speed of large messages.
    let _ = socket.set_tcp_congestion(b"reno");
    // A sender that runs megabytes ahead pushes its bytes out of the cache before they are read.
    let _ = socket.set_tcp_notsent_lowat(128 << 10);
}

fn read(mut stream: &TcpStream, into: &mut [u8]) -> io::Result<usize> {
    match stream.read(into)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        count => Ok(count),
    }
}
