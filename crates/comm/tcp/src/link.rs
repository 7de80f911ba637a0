//! A link within a host that needs no encryption: the socket, and nothing in between.

use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;

use burnring_core::{Interest, Link, Wakeup};
use socket2::SockRef;

use crate::closer::Closer;
use crate::socket::{SEND_FLAGS, SMALL_READ, raw_socket};

/// The most parts that every system takes in one write.
const MAX_PARTS: usize = 1024;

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
    pub(crate) fn new(stream: TcpStream, closer: Arc<Closer>, buffer_limit: usize) -> Self {
        Self { stream: Some(stream), buffer: Vec::new(), unread: 0..0, buffer_limit, closer }
    }

    fn stream(&self) -> &TcpStream {
        self.stream.as_ref().expect("the link is alive")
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
        Wakeup::Socket(raw_socket(&self.stream().into()), interest)
    }
}

impl Drop for TcpLink {
    fn drop(&mut self) {
        if let Some(stream) = self.stream.take() {
            self.closer.close(stream);
        }
    }
}

fn read(mut stream: &TcpStream, into: &mut [u8]) -> io::Result<usize> {
    match stream.read(into)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        count => Ok(count),
    }
}
