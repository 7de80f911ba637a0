use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::IpAddr;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use burnring_core::{Interest, Link, LinkCost, Wakeup};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::cipher::Cipher;
use crate::records::{MAX_RECORD, Records, at_least};
use crate::secured::Secured;
use crate::session::Session;
use crate::socket::{SMALL_READ, Socket};

/// Parts that are this short together share a record, since each record has a fixed cost.
const JOINED_LEN: usize = 2 << 10;

/// A connection after its handshake. Tasks use it as a stream, and threads as a [`Link`].
///
/// What is written is sure to leave only after a flush.
pub struct Channel {
    session: Arc<Session>,
    records: Records,
    /// The record that was opened last.
    opened: Vec<u8>,
    unread: Range<usize>,
    /// The most that one write takes.
    buffer_limit: usize,
    cost: LinkCost,
}

impl From<Secured> for Channel {
    fn from(Secured { stream, cipher }: Secured) -> Self {
        Self::new(Session::new(cipher.id(), Socket::Async(stream), None), Some(cipher), SMALL_READ)
    }
}

impl Channel {
    pub(crate) fn new(session: Arc<Session>, cipher: Option<Cipher>, buffer_limit: usize) -> Self {
        let records = Records::new(cipher, buffer_limit);
        Self {
            session,
            records,
            opened: Vec::new(),
            unread: 0..0,
            buffer_limit,
            cost: LinkCost::SOCKET,
        }
    }

    pub(crate) fn with_cost(mut self, cost: LinkCost) -> Self {
        self.cost = cost;
        self
    }

    /// The address of this end.
    pub fn local_ip(&self) -> Option<IpAddr> {
        self.session.local_addr().map(|address| address.ip().to_canonical())
    }

    /// Takes the channel out of its runtime, to be used as a [`Link`] from then on.
    pub fn into_link(self) -> io::Result<Box<dyn Link>> {
        self.session.leave_runtime()?;
        Ok(Box::new(self))
    }

    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (len, mut joined) = (parts.iter().map(|part| part.len()).sum(), [0; JOINED_LEN]);
        if let Some(joined) = joined.get_mut(..len).filter(|_| parts.len() > 1) {
            let count = io::Write::write_vectored(&mut &mut *joined, parts)?;
            return self.write(&[IoSlice::new(&joined[..count])]);
        }
        self.session.flush()?;
        let record_len = MAX_RECORD.min(self.buffer_limit);
        let mut count = 0;
        for piece in parts.iter().flat_map(|part| part.chunks(record_len)) {
            self.records.seal(piece, |record| self.session.push(record))?;
            count += piece.len();
            if count >= self.buffer_limit {
                break;
            }
        }
        match self.session.flush() {
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            _ => Ok(count),
        }
    }

    fn next_record(&mut self) -> io::Result<usize> {
        self.records.next(|into| self.session.recv(into))
    }

    /// Repeats `attempt` until it does not block.
    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        interest: tokio::io::Interest,
        mut attempt: impl FnMut(&mut Self) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            match attempt(self) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    ready!(self.session.poll_ready(context, interest))?;
                }
                outcome => return Poll::Ready(outcome),
            }
        }
    }
}

impl Link for Channel {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.write(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.session.flush()
    }

    fn peek(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        if self.unread.is_empty() {
            let len = self.next_record()?;
            self.records.open(at_least(&mut self.opened, len))?;
            self.unread = 0..len;
        }
        Ok(&self.opened[self.unread.clone()])
    }

    fn consume(&mut self, count: usize) {
        assert!(count <= self.unread.len(), "consumed more than was shown");
        self.unread.start += count;
    }

    fn recv(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty()
            && let Some(whole) = into.get_mut(..self.next_record()?)
        {
            return self.records.open(whole).map(|()| whole.len());
        }
        let count = self.peek(into.len())?.read(into)?;
        self.consume(count);
        Ok(count)
    }

    fn before_sleep(&mut self, interest: Interest) -> Wakeup {
        if interest.read && (!self.unread.is_empty() || self.records.has_input()) {
            return Wakeup::Now;
        }
        self.session.wakeup(interest)
    }

    fn cost(&self) -> LinkCost {
        self.cost
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A peer that never stops sending must not keep the runtime's other tasks waiting.
        let turn = ready!(tokio::task::coop::poll_proceed(context));
        let read = |this: &mut Self| this.recv(into.initialize_unfilled());
        let outcome = ready!(self.poll(context, tokio::io::Interest::READABLE, read));
        turn.made_progress();
        Poll::Ready(outcome.map(|count| into.advance(count)))
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(context, tokio::io::Interest::WRITABLE, |this| this.write(&[IoSlice::new(bytes)]))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(context, tokio::io::Interest::WRITABLE, |this| this.session.flush())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        Poll::Ready(self.session.shut_down())
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.session.close();
    }
}
