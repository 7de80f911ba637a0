use std::collections::HashMap;
use std::io::{self, IoSlice};

use crate::{CommResult, Rank};

/// A way of moving bytes between pairs of ranks. Implementing it gives every collective.
///
/// A job opens its transports in order of preference. Each pair of ranks uses the first that both
/// ends say [`reaches`](Self::reaches) the other, and that then connects them.
pub trait Transport: Send {
    /// Whether this rank expects to reach `peer`. The two ends need not agree.
    fn reaches(&self, peer: Rank) -> bool {
        let _ = peer;
        true
    }

    /// Connects to `peers`, each of which is making the same call with this rank in its list.
    ///
    /// A peer that is left out of the result goes on to the next transport, with a warning. An
    /// error ends the job's start.
    fn connect(&mut self, peers: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>>;
}

/// A reliable, ordered stream of bytes to and from one peer. No method blocks.
///
/// The methods behave like those of the standard library on a non-blocking socket. A call that can
/// move no byte now returns [`io::ErrorKind::WouldBlock`]. Any other error ends the link, and so does
/// a result of no bytes. Reading reports the peer's end only after all that the peer sent.
///
/// What `send` accepted must arrive with no further call once [`flush`](Self::flush) has succeeded,
/// even if the link is dropped at once.
///
/// A link need not notice that its peer has gone, since the control connections do. With a link
/// that does notice, the call fails 3 s sooner.
pub trait Link: Send {
    /// Takes the first bytes of `parts`, and returns how many it took. The first part is never empty.
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Passes on what [`send`](Self::send) took and still holds. A link that holds nothing back needs
    /// none of its own.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Shows the next bytes from the peer without using them up.
    ///
    /// `wanted` is how many the caller could use now. More or fewer may be shown.
    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]>;

    /// Uses up the first `count` of the bytes that [`peek`](Self::peek) last showed.
    fn consume(&mut self, count: usize);

    /// Moves the next bytes from the peer to `into`, and returns how many it moved.
    ///
    /// Override this where the bytes can skip the buffer that `peek` shows.
    fn recv(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let bytes = self.peek(into.len())?;
        let count = bytes.len().min(into.len());
        crate::copy::cached(&mut into[..count], &bytes[..count]);
        self.consume(count);
        Ok(count)
    }

    /// Says how to sleep until the link can do something of `interest`. A link with a buffer of its own
    /// returns [`Wakeup::Now`] while that holds bytes to read.
    fn before_sleep(&mut self, interest: Interest) -> Wakeup {
        let _ = interest;
        Wakeup::Poll
    }

    /// Reports that the socket of a [`Wakeup::Socket`] became ready.
    fn after_wakeup(&mut self) {}

    /// What it costs to use this link, from which the algorithms are chosen.
    fn cost(&self) -> LinkCost {
        LinkCost::SOCKET
    }

    /// The link's means of sending without a copy, if it has one.
    fn lender(&mut self) -> Option<&mut dyn Lender> {
        None
    }
}

/// A [`Link`] whose peer can read some memory where it lies, such as a `SharedBuffer`.
///
/// The caller leaves lent bytes unchanged until it has seen the loan returned or has recalled it. It
/// may then free them, so lend only memory that stays safe for the peer to read.
pub trait Lender {
    /// Takes all of `head` and of `tail`, as [`Link::send`] would, and returns a number for the loan
    /// of `tail`. With `None` it has taken nothing, and the caller sends a copy.
    fn lend(&mut self, head: &[u8], tail: &[u8]) -> io::Result<Option<u64>>;

    /// Whether the peer has consumed all of `loan`. A rank that sleeps on reading is woken for this.
    fn is_returned(&mut self, loan: u64) -> io::Result<bool>;

    /// Ends `loan` early, because its operation has failed.
    fn recall(&mut self, loan: u64);

    /// Whether the peer had recalled a loan that this end has consumed since it last asked.
    fn take_spoiled(&mut self) -> bool;
}

/// The directions of a link that someone is waiting on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest {
    /// Waiting for bytes to arrive.
    pub read: bool,
    /// Waiting for room to send.
    pub write: bool,
}

/// How a sleeping rank learns that a [`Link`] can go on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Wakeup {
    /// It can go on already.
    Now,
    /// It can go on when the operating system reports this socket ready in one of these directions.
    /// The socket stays open for as long as the link lives, or for a second after the link has shut it
    /// down to go on with another.
    Socket(RawSocket, Interest),
    /// It cannot tell, so it is tried again at short intervals.
    Poll,
}

/// The operating system's handle for a socket. On Unix, any descriptor that `poll` accepts will do.
#[cfg(unix)]
pub type RawSocket = std::os::fd::RawFd;

/// The operating system's handle for a socket.
#[cfg(windows)]
pub type RawSocket = std::os::windows::io::RawSocket;

/// The class of a link's cost per message. Its prices are declared and never measured, so that
/// every run picks the same algorithms and gives the same bits.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct LinkCost(u8);

impl LinkCost {
    /// A message costs a few cache misses.
    pub const MEMORY: Self = Self(0);
    /// A message costs a system call or a trip over a network.
    pub const SOCKET: Self = Self(1);
    /// A round trip takes a millisecond or more. The algorithms and the bits are those of
    /// [`SOCKET`](Self::SOCKET), and more bytes are on their way at once.
    pub const DISTANT: Self = Self(2);
}
