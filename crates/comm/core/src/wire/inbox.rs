//! The receiving side of a link.
//!
//! A link is read only when an operation needs something from it, and that operation's bytes go
//! straight to where they belong. Frames of other operations that lie in the way are parked.

use std::collections::{HashMap, VecDeque};
use std::io;

use super::frame::{HEADER_LEN, Header, Kind, Stream, violation};
use super::window::MAX_IN_FLIGHT;
use crate::Link;

/// The most bytes of one peer's short messages that may wait for their `recv`.
const MAX_QUEUED_LEN: usize = 32 << 20;

/// The most operations of one peer whose frames may wait.
const MAX_PARKED_STREAMS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct Inbox {
    header: [u8; HEADER_LEN],
    header_len: usize,
    /// The frame whose payload comes next on the link, and how much of it is left.
    current: Option<(Stream, usize)>,
    /// Frames as they were on the wire. No queue is empty.
    parked: HashMap<Stream, VecDeque<u8>>,
    parked_envelope_len: usize,
    /// A rank's messages to itself have no limits.
    pub(super) from_self: bool,
    /// Whether bytes were taken from the link since this was last cleared.
    pub(super) moved: bool,
    /// How many bytes were ever taken from the link.
    pub(super) total: u64,
}

impl Inbox {
    /// Starts on the next frame of `stream`, whose last frame must have been read to its end.
    pub(super) fn open(&mut self, link: &mut dyn Link, stream: Stream) -> io::Result<Header> {
        if let Some(header) = self.open_parked(stream)? {
            return Ok(header);
        }
        loop {
            self.park_current(link)?;
            while self.header_len < HEADER_LEN {
                let bytes = link.peek(HEADER_LEN - self.header_len)?;
                let count = progress(bytes.len())?.min(HEADER_LEN - self.header_len);
                self.header[self.header_len..][..count].copy_from_slice(&bytes[..count]);
                link.consume(count);
                self.header_len += count;
                self.total += count as u64;
                self.moved = true;
            }
            let header = Header::decode(&self.header)?;
            if header.stream != stream {
                self.park_header(&header)?;
            }
            self.header_len = 0;
            self.current = (header.len > 0).then_some((header.stream, header.len));
            if header.stream == stream {
                return Ok(header);
            }
        }
    }

    /// Like [`open`](Self::open), but leaves the link alone.
    pub(super) fn open_parked(&mut self, stream: Stream) -> io::Result<Option<Header>> {
        let Some(queue) = self.parked.get(&stream) else { return Ok(None) };
        let header = Header::decode(&std::array::from_fn(|index| queue[index]))?;
        self.unpark(stream, HEADER_LEN);
        if stream.kind == Kind::Envelope {
            self.parked_envelope_len -= HEADER_LEN + header.len;
        }
        Ok(Some(header))
    }

    /// Shows `sink` up to `limit` bytes of the open frame of `stream`, and returns how many.
    pub(super) fn read_with(
        &mut self,
        link: &mut dyn Link,
        stream: Stream,
        limit: usize,
        sink: impl FnOnce(&[u8]),
    ) -> io::Result<usize> {
        if let Some(queue) = self.parked.get(&stream) {
            let bytes = queue.as_slices().0;
            let count = bytes.len().min(limit);
            sink(&bytes[..count]);
            self.unpark(stream, count);
            return Ok(count);
        }
        let bytes = link.peek(limit)?;
        let count = progress(bytes.len())?.min(limit);
        sink(&bytes[..count]);
        link.consume(count);
        self.advance_current(count);
        Ok(count)
    }

    /// Moves bytes of the open frame of `stream` to `into`, which is no longer than the frame's rest.
    pub(super) fn read_into(
        &mut self,
        link: &mut dyn Link,
        stream: Stream,
        into: &mut [u8],
    ) -> io::Result<usize> {
        if self.parked.contains_key(&stream) {
            let limit = into.len();
            let copy = |bytes: &[u8]| into[..bytes.len()].copy_from_slice(bytes);
            return self.read_with(link, stream, limit, copy);
        }
        let count = progress(link.recv(into)?)?;
        self.advance_current(count);
        Ok(count)
    }

    fn park_header(&mut self, header: &Header) -> io::Result<()> {
        let queued = self.parked.get(&header.stream).map_or(0, VecDeque::len);
        let too_many = |what| Err(io::Error::new(io::ErrorKind::QuotaExceeded, what));
        let limited = !self.from_self;
        if limited && queued == 0 && self.parked.len() >= MAX_PARKED_STREAMS {
            return too_many(format!("it has sent under more than {MAX_PARKED_STREAMS} tags"));
        }
        if header.stream.kind == Kind::Envelope {
            if limited && self.parked_envelope_len + HEADER_LEN + header.len > MAX_QUEUED_LEN {
                return too_many(format!("it has sent more than {} MiB", MAX_QUEUED_LEN >> 20));
            }
            self.parked_envelope_len += HEADER_LEN + header.len;
        } else if limited && queued > MAX_IN_FLIGHT {
            return Err(violation("more than it may without a receipt"));
        }
        self.parked.entry(header.stream).or_default().extend(self.header);
        Ok(())
    }

    fn park_current(&mut self, link: &mut dyn Link) -> io::Result<()> {
        while let Some((stream, left)) = self.current {
            let bytes = link.peek(left)?;
            let count = progress(bytes.len())?.min(left);
            self.parked.entry(stream).or_default().extend(&bytes[..count]);
            link.consume(count);
            self.advance_current(count);
        }
        Ok(())
    }

    fn advance_current(&mut self, count: usize) {
        self.current = self.current.map(|(stream, left)| (stream, left - count));
        self.current.take_if(|(_, left)| *left == 0);
        self.total += count as u64;
        self.moved = true;
    }

    fn unpark(&mut self, stream: Stream, count: usize) {
        if let Some(queue) = self.parked.get_mut(&stream) {
            queue.drain(..count);
            if queue.is_empty() {
                self.parked.remove(&stream);
            }
        }
        self.moved = true;
    }
}

/// A link that returns no byte and no error has ended, as a reader of the standard library has.
fn progress(count: usize) -> io::Result<usize> {
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}
