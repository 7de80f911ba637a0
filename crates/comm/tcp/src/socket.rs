//! A connected socket that never blocks, and how it is tuned.

use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::task::{Context, Poll};
use std::time::Duration;

use burnring_core::RawSocket;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::Interest;

/// The least that a read asks for, so that a header and a small payload cost one system call.
pub(crate) const SMALL_READ: usize = 4 << 10;

/// The most that a link buffers. It is reduced from while it is still in the cache.
const LARGE_READ: usize = 256 << 10;

/// What the buffers of all of a rank's links may add up to, down to [`SMALL_READ`] each.
const BUFFER_BUDGET: usize = 8 << 20;

/// Routers forget a connection that is idle for some minutes, as a data link may be.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// A program may have restored the default action of SIGPIPE, which is to kill it.
#[cfg(target_os = "linux")]
pub(crate) const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(target_os = "linux"))]
pub(crate) const SEND_FLAGS: i32 = 0;

pub(crate) enum Socket {
    /// No runtime knows it, so its traffic wakes only the threads that wait for it.
    Direct(TcpStream),
    Async(tokio::net::TcpStream),
}

impl Socket {
    /// Makes `stream` a socket of the same kind as this one.
    pub(crate) fn alike(&self, stream: tokio::net::TcpStream) -> io::Result<Self> {
        Ok(match self {
            Self::Direct(_) => Self::Direct(stream.into_std().inspect(tune)?),
            Self::Async(_) => Self::Async(stream),
        })
    }

    pub(crate) fn options(&self) -> SockRef<'_> {
        match self {
            Self::Direct(stream) => stream.into(),
            Self::Async(stream) => stream.into(),
        }
    }

    /// Another handle to the same connection.
    pub(crate) fn duplicate(&self) -> io::Result<TcpStream> {
        let socket = self.options().try_clone()?;
        socket.set_nonblocking(true)?;
        Ok(socket.into())
    }

    pub(crate) fn send(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.attempt(Interest::WRITABLE, |it| it.send_vectored_with_flags(parts, SEND_FLAGS))
    }

    pub(crate) fn recv(&self, into: &mut [u8]) -> io::Result<usize> {
        self.attempt(Interest::READABLE, |mut socket| socket.read(into))
    }

    /// Asks the kernel, whatever a runtime has yet heard from it.
    pub(crate) fn recv_now(&self, into: &mut [u8]) -> io::Result<usize> {
        progress((&*self.options()).read(into)?)
    }

    /// Succeeds if a byte is waiting.
    pub(crate) fn peek(&self) -> io::Result<()> {
        progress(self.options().peek(&mut [std::mem::MaybeUninit::uninit()])?).map(drop)
    }

    pub(crate) fn poll_ready(
        &self,
        context: &mut Context<'_>,
        interest: Interest,
    ) -> Poll<io::Result<()>> {
        match self {
            Self::Direct(_) => {
                Poll::Ready(Err(io::Error::other("the socket has left its runtime")))
            }
            Self::Async(stream) if interest.is_readable() => stream.poll_read_ready(context),
            Self::Async(stream) => stream.poll_write_ready(context),
        }
    }

    fn attempt(
        &self,
        interest: Interest,
        action: impl FnOnce(&socket2::Socket) -> io::Result<usize>,
    ) -> io::Result<usize> {
        progress(match self {
            Self::Direct(_) => action(&self.options()),
            Self::Async(stream) => stream.try_io(interest, || action(&self.options())),
        }?)
    }
}

fn progress(count: usize) -> io::Result<usize> {
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}

/// How much each link of a job may buffer.
pub(crate) fn buffer_limit(world_size: usize) -> usize {
    (BUFFER_BUDGET / world_size.next_power_of_two()).clamp(SMALL_READ, LARGE_READ)
}

/// Sets a data link's options. It works the same if any is refused. The sizes of the buffers are
/// left to the system, which stops adapting them to the path once a program sets them.
pub(crate) fn tune(stream: &TcpStream) {
    let socket = SockRef::from(stream);
    if !stream.peer_addr().is_ok_and(|peer| peer.ip().is_loopback()) {
        let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE));
    } else {
        #[cfg(target_os = "linux")]
        {
            // There is no congestion to control, and the pacing of BBR halves the speed of large messages.
            let _ = socket.set_tcp_congestion(b"reno");
            // A sender that runs megabytes ahead pushes its bytes out of the cache before they are read.
            let _ = socket.set_tcp_notsent_lowat(128 << 10);
        }
    }
}

#[cfg(unix)]
pub(crate) fn raw_socket(socket: &SockRef<'_>) -> RawSocket {
    std::os::fd::AsRawFd::as_raw_fd(&**socket)
}

#[cfg(windows)]
pub(crate) fn raw_socket(socket: &SockRef<'_>) -> RawSocket {
    std::os::windows::io::AsRawSocket::as_raw_socket(&**socket)
}
