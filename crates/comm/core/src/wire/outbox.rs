//! The sending side of a link. Frames of different operations follow each other, and never mix.

use std::collections::VecDeque;
use std::io::{self, IoSlice};

use super::frame::{HEADER_LEN, Header};
use crate::Link;

#[derive(Default)]
pub(super) struct Outbox {
    /// Whether an operation has sent a part of a frame, and will come back with the rest.
    pub(super) in_frame: bool,
    /// Copies of what the link had no room for.
    backlog: VecDeque<u8>,
    /// The place of the backlog's first byte among all that ever were in it.
    backlog_start: i64,
    /// Whether the link took bytes since this was last cleared.
    pub(super) moved: bool,
    /// How many bytes the link has ever taken.
    pub(super) total: u64,
}

/// A place in a backlog.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark(i64);

impl Outbox {
    /// Takes a whole frame at once. If some of it has yet to leave, returns the mark to flush to.
    #[inline]
    pub(super) fn post(
        &mut self,
        link: &mut dyn Link,
        header: &Header,
        payload: &[u8],
    ) -> io::Result<Option<Mark>> {
        // The frames of one message leave together.
        let is_due = !header.is_continued;
        let (header, mut sent) = (header.encode(), 0);
        if is_due && !self.in_frame && self.backlog.is_empty() {
            match self.write(link, &header, payload, &mut sent) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result.map(|()| None),
            }
        }
        rest(&header, payload, sent).into_iter().for_each(|part| self.backlog.extend(part));
        Ok(Some(self.end()))
    }

    /// Sends the backlog up to `mark`.
    pub(super) fn flush(&mut self, link: &mut dyn Link, mark: Mark) -> io::Result<()> {
        while self.backlog_start < mark.0 {
            if self.in_frame {
                return Err(io::ErrorKind::WouldBlock.into());
            }
            let (front, back) = self.backlog.as_slices();
            let count = progress(link.send(&[IoSlice::new(front), IoSlice::new(back)])?)?;
            self.backlog.drain(..count);
            self.backlog_start += count as i64;
            self.total += count as u64;
            self.moved = true;
        }
        link.flush()
    }

    /// Goes on with a frame of which `sent` bytes are out, without copying it.
    pub(super) fn send(
        &mut self,
        link: &mut dyn Link,
        header: &Header,
        payload: &[u8],
        sent: &mut usize,
    ) -> io::Result<()> {
        if *sent == 0 {
            self.flush(link, self.end())?;
            if self.in_frame {
                return Err(io::ErrorKind::WouldBlock.into());
            }
        }
        let result = self.write(link, &header.encode(), payload, sent);
        self.in_frame = result.is_err() && *sent > 0;
        result
    }

    /// Sends a whole frame by lending its payload, if the link can.
    pub(super) fn lend(
        &mut self,
        link: &mut dyn Link,
        header: &Header,
        payload: &[u8],
    ) -> io::Result<Option<u64>> {
        self.flush(link, self.end())?;
        let Some(lender) = link.lender() else { return Ok(None) };
        let loan = lender.lend(&header.encode(), payload)?;
        if loan.is_some() {
            self.total += (HEADER_LEN + payload.len()) as u64;
            self.moved = true;
        }
        Ok(loan)
    }

    /// Takes over the rest of a frame whose operation has ended, so that the link stays usable.
    pub(super) fn adopt(&mut self, header: &Header, payload: &[u8], sent: usize) {
        let mut backlog = VecDeque::from(rest(&header.encode(), payload, sent).concat());
        self.backlog_start -= backlog.len() as i64;
        backlog.append(&mut self.backlog);
        self.backlog = backlog;
        self.in_frame = false;
        self.moved = true;
    }

    fn end(&self) -> Mark {
        Mark(self.backlog_start + self.backlog.len() as i64)
    }

    #[inline]
    fn write(
        &mut self,
        link: &mut dyn Link,
        header: &[u8; HEADER_LEN],
        payload: &[u8],
        sent: &mut usize,
    ) -> io::Result<()> {
        while *sent < HEADER_LEN + payload.len() {
            let parts = rest(header, payload, *sent).map(IoSlice::new);
            let count = progress(link.send(&parts[usize::from(parts[0].is_empty())..])?)?;
            *sent += count;
            self.total += count as u64;
            self.moved = true;
        }
        link.flush()
    }
}

fn rest<'a>(header: &'a [u8; HEADER_LEN], payload: &'a [u8], sent: usize) -> [&'a [u8]; 2] {
    [&header[sent.min(HEADER_LEN)..], &payload[sent.saturating_sub(HEADER_LEN)..]]
}

fn progress(count: usize) -> io::Result<usize> {
    if count == 0 { Err(io::ErrorKind::WriteZero.into()) } else { Ok(count) }
}
