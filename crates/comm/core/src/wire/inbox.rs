//! The receiving side of a link.
//!
//! A link is read only when an operation needs something from it, and that operation's bytes go
//! straight to where they belong. Frames of other operations that lie in the way are parked.

use std::collections::VecDeque;
use std::io;

use super::frame::{HEADER_LEN, Header, Kind, Stream};
use super::parking::Parking;
use crate::Link;

#[derive(Default)]
pub(super) struct Inbox {
    header: [u8; HEADER_LEN],
    header_len: usize,
    /// The frame whose payload comes next on the link, and how much of it is left.
    current: Option<(Stream, usize)>,
    pub(super) parking: Parking,
    /// The streams with a frame that was lent, and recalled before it was read.
    pub(super) spoiled: Vec<Stream>,
    /// The cost of all envelopes that the peer has said it is done with.
    pub(super) credit: u64,
    /// Whether bytes were taken from the link since this was last cleared.
    pub(super) moved: bool,
    /// How many bytes were ever taken from the link.
    pub(super) total: u64,
}

impl Inbox {
    /// Starts on the next frame of `stream`, whose last frame must have been read to its end. Frames
    /// of `closed` groups that lie in the way are thrown away.
    #[inline(always)]
    pub(super) fn open(
        &mut self,
        link: &mut dyn Link,
        stream: Stream,
        closed: &VecDeque<u64>,
    ) -> io::Result<Header> {
        if self.is_at_a_frame() {
            // Nearly always the frame is the next on the link, with its header in one piece. In shared
            // memory a longer payload lies apart from it, so `take_whole` has not served.
            if let Some(bytes) = link.peek(HEADER_LEN)?.first_chunk()
                && let header = Header::decode(bytes)?
                && header.stream == stream
                && stream.kind == Kind::Collective
            {
                link.consume(HEADER_LEN);
                self.took(link, HEADER_LEN);
                self.current = (header.len > 0).then_some((stream, header.len));
                return Ok(header);
            }
        }
        self.search(link, stream, closed)
    }

    /// Shows `sink` the payload of the next frame on the link, if that has this very `header` and lies
    /// there in one piece. Returns whether it did. It is for frames that are never lent.
    #[inline(always)]
    pub(super) fn take_whole(
        &mut self,
        link: &mut dyn Link,
        header: &Header,
        sink: impl FnOnce(&[u8]),
    ) -> io::Result<bool> {
        if !self.is_at_a_frame() {
            return Ok(false);
        }
        let payload = match link.peek(HEADER_LEN)?.split_first_chunk() {
            Some((first, rest)) if *first == header.encode() => rest.get(..header.len),
            _ => None,
        };
        let Some(payload) = payload else { return Ok(false) };
        sink(payload);
        link.consume(HEADER_LEN + header.len);
        self.total += (HEADER_LEN + header.len) as u64;
        self.moved = true;
        Ok(true)
    }

    /// Whether the link is between two frames, and none has been parked.
    #[inline(always)]
    fn is_at_a_frame(&self) -> bool {
        self.parking.is_empty() && self.current.is_none() && self.header_len == 0
    }

    fn search(
        &mut self,
        link: &mut dyn Link,
        stream: Stream,
        closed: &VecDeque<u64>,
    ) -> io::Result<Header> {
        if let Some(header) = self.parking.pop_header(stream)? {
            return Ok(header);
        }
        loop {
            self.pass_current(link, closed)?;
            let header = self.read_header(link)?;
            let is_wanted = header.stream == stream && stream != Stream::CREDIT;
            if header.stream == Stream::CREDIT {
                self.credit = header.stamp;
            } else if is_wanted || closed.contains(&header.stream.group) {
                self.parking.release(&header);
            } else {
                self.parking.push_header(&header)?;
            }
            self.header_len = 0;
            self.current = (header.len > 0).then_some((header.stream, header.len));
            if is_wanted {
                return Ok(header);
            }
        }
    }

    /// Shows `sink` up to `limit` bytes of the open frame of `stream`, and returns how many.
    #[inline]
    pub(super) fn read_with(
        &mut self,
        link: &mut dyn Link,
        stream: Stream,
        limit: usize,
        sink: impl FnOnce(&[u8]),
    ) -> io::Result<usize> {
        if let Some(bytes) = self.parking.front(stream) {
            let count = bytes.len().min(limit);
            sink(&bytes[..count]);
            self.parking.consume(stream, count);
            return Ok(count);
        }
        let bytes = link.peek(limit)?;
        let count = progress(bytes.len())?.min(limit);
        sink(&bytes[..count]);
        link.consume(count);
        self.took(link, count);
        Ok(count)
    }

    /// Moves bytes of the open frame of `stream` to `into`, which is no longer than the frame's rest.
    #[inline]
    pub(super) fn read_into(
        &mut self,
        link: &mut dyn Link,
        stream: Stream,
        into: &mut [u8],
    ) -> io::Result<usize> {
        if self.parking.front(stream).is_some() {
            let limit = into.len();
            let copy = |bytes: &[u8]| into[..bytes.len()].copy_from_slice(bytes);
            return self.read_with(link, stream, limit, copy);
        }
        let count = progress(link.recv(into)?)?;
        self.took(link, count);
        Ok(count)
    }

    fn read_header(&mut self, link: &mut dyn Link) -> io::Result<Header> {
        while self.header_len < HEADER_LEN {
            let bytes = link.peek(HEADER_LEN - self.header_len)?;
            let count = progress(bytes.len())?.min(HEADER_LEN - self.header_len);
            self.header[self.header_len..][..count].copy_from_slice(&bytes[..count]);
            link.consume(count);
            self.header_len += count;
            self.took(link, count);
        }
        Header::decode(&self.header)
    }

    fn pass_current(&mut self, link: &mut dyn Link, closed: &VecDeque<u64>) -> io::Result<()> {
        while let Some((stream, left)) = self.current {
            let bytes = link.peek(left)?;
            let count = progress(bytes.len())?.min(left);
            if !closed.contains(&stream.group) {
                self.parking.push_payload(stream, &bytes[..count]);
            }
            link.consume(count);
            self.took(link, count);
        }
        Ok(())
    }

    #[inline]
    fn took(&mut self, link: &mut dyn Link, count: usize) {
        self.current = self.current.map(|(stream, left)| (stream, left - count));
        if let Some((stream, _)) = self.current.take_if(|(_, left)| *left == 0)
            && link.lender().is_some_and(|lender| lender.take_spoiled())
            && !self.spoiled.contains(&stream)
        {
            self.spoiled.push(stream);
        }
        self.total += count as u64;
        self.moved = true;
    }
}

/// A link that returns no byte and no error has ended, as a reader of the standard library has.
fn progress(count: usize) -> io::Result<usize> {
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(count) }
}
