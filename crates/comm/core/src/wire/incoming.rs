//! The payload of one frame, on its way from a link to where it belongs.

use super::context::Start;
use super::frame::{Header, Stream, violation};
use super::links::{LinkError, Links};
use crate::plan::{Mode, Write};
use crate::{Rank, Reduction, copy};

/// How bytes get to their place.
#[derive(Clone, Copy)]
pub(super) enum Way<'a> {
    Copy,
    /// A copy that passes by the cache.
    Stream,
    Reduce(&'a Reduction),
}

impl<'a> Way<'a> {
    #[inline]
    pub(super) fn of(write: &Write, start: &'a Start, may_stream: bool) -> Self {
        match &start.reduction {
            Some(reduction) if write.mode == Mode::Reduce => Self::Reduce(reduction),
            _ if may_stream && write.is_sole_use => Self::Stream,
            _ => Self::Copy,
        }
    }

    #[inline]
    pub(super) fn apply(self, into: &mut [u8], from: &[u8]) {
        match self {
            _ if into.is_empty() => {}
            Self::Copy => copy::cached(into, from),
            Self::Stream => copy::streamed(into, from),
            Self::Reduce(reduction) => reduction.apply(into, from),
        }
    }
}

pub(super) struct Incoming {
    peer: Rank,
    stream: Stream,
    pub(super) len: usize,
    pub(super) wants_receipt: bool,
    received: usize,
    /// The first bytes of an element whose last have not arrived.
    split_element: [u8; 8],
}

impl Incoming {
    #[inline]
    pub(super) fn new(peer: Rank, header: &Header) -> Self {
        let Header { stream, len, wants_receipt, .. } = *header;
        Self { peer, stream, len, wants_receipt, received: 0, split_element: [0; 8] }
    }

    /// Works on the payload, which must fill `into`, and returns whether it is all there.
    #[inline]
    pub(super) fn advance(
        &mut self,
        into: &mut [u8],
        way: Way,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        let Self { peer, stream, len, .. } = *self;
        if len != into.len() {
            let what = format_args!("{len} bytes where {} were due", into.len());
            return Err(LinkError { peer, error: violation(what) });
        }
        while self.received < len {
            let count = match way {
                Way::Copy => links.read_into(peer, stream, &mut into[self.received..]),
                Way::Stream => links.read_with(peer, stream, len - self.received, |bytes| {
                    way.apply(&mut into[self.received..][..bytes.len()], bytes);
                }),
                Way::Reduce(reduction) => {
                    links.read_with(peer, stream, len - self.received, |bytes| {
                        self.reduce(reduction, into, bytes);
                    })
                }
            };
            let Some(count) = count? else { return Ok(false) };
            self.received += count;
        }
        if links.is_spoiled(peer, stream) {
            // The peer has given up. Its notice will end this run, or else the end of its link.
            links.listen(peer)?;
            return Ok(false);
        }
        Ok(true)
    }

    /// Throws the payload away, and returns whether it is all gone.
    pub(super) fn discard(&mut self, links: &mut Links) -> Result<bool, LinkError> {
        while self.received < self.len {
            let count = links.read_with(self.peer, self.stream, self.len - self.received, |_| ());
            let Some(count) = count? else { return Ok(false) };
            self.received += count;
        }
        Ok(true)
    }

    /// Reduces the frame's next `bytes` into its target, wherever the link happened to cut them.
    #[inline]
    fn reduce(&mut self, reduction: &Reduction, target: &mut [u8], mut bytes: &[u8]) {
        if bytes.len() == target.len() {
            return reduction.apply(target, bytes);
        }
        let width = reduction.dtype().size();
        let held = self.received % width;
        let mut target = &mut target[self.received - held..];
        if held > 0 {
            let (head, tail) = bytes.split_at(bytes.len().min(width - held));
            self.split_element[held..][..head.len()].copy_from_slice(head);
            if held + head.len() < width {
                return;
            }
            reduction.apply(&mut target[..width], &self.split_element[..width]);
            (target, bytes) = (&mut target[width..], tail);
        }
        let (whole, rest) = bytes.split_at(bytes.len() - bytes.len() % width);
        reduction.apply(&mut target[..whole.len()], whole);
        self.split_element[..rest.len()].copy_from_slice(rest);
    }
}
