//! Runs a plan's body: segment by segment, with sends and writes going on side by side.

use std::collections::VecDeque;

use super::blocks::{Blocks, Segment, Segments};
use super::context::Context;
use super::frame::Header;
use super::incoming::{Incoming, Way};
use super::links::{LinkError, Links};
use super::window::Windows;
use crate::plan::{Phase, Source, Write};
use crate::{LinkCost, Rank};

pub(super) struct Body {
    segments: Segments,
    sends: Cursor,
    writes: Cursor,
    /// The frame that is partly sent, and how much of it is.
    outgoing: Option<(Header, usize)>,
    incoming: Option<Incoming>,
    windows: Windows,
    /// Payloads that were lent, and to which ranks of the job, until they are seen to be returned.
    loans: VecDeque<(Rank, u64)>,
    outgrows_cache: bool,
}

/// The next step of a list. Each step is done on all lanes before the next, and the order of the
/// fields is the order in time.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    pass: usize,
    step: usize,
    lane: usize,
}

/// The most pairs of transfers in one `advance`, so that other threads get their turn.
const TRANSFERS_PER_TURN: usize = 8;

/// Looking whether a loan is back costs a cache miss, so it waits until this many are listed.
const LOANS_KEPT: usize = 256;

/// A call that writes this many bytes pushes the first of them out of the cache before it has ended.
const CACHE_LEN: usize = 16 << 20;

impl Body {
    pub(super) fn new(segment_len: usize) -> Self {
        let (sends, writes, outgoing, incoming, windows, loans) = Default::default();
        Self {
            segments: Segments::new(segment_len),
            sends,
            writes,
            outgoing,
            incoming,
            windows,
            loans,
            outgrows_cache: false,
        }
    }

    pub(super) fn restart(&mut self, phase: &Phase, blocks: &Blocks, size: usize) {
        self.segments.prepare(phase, blocks, size);
        self.windows.reset(size);
        self.outgrows_cache =
            blocks.outputs.iter().map(|block| block.len()).sum::<usize>() >= CACHE_LEN;
        let first = |steps: usize| match steps {
            0 => Cursor { pass: self.segments.passes, ..Cursor::default() },
            _ => Cursor::default(),
        };
        (self.sends, self.writes) = (first(phase.sends.len()), first(phase.writes.len()));
        (self.outgoing, self.incoming) = (None, None);
    }

    /// Does what can be done now, and returns whether every step is done and nothing is owed.
    pub(super) fn advance(
        &mut self,
        context: &mut Context,
        phase: &Phase,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        for _ in 0..TRANSFERS_PER_TURN {
            // Sends that run ahead only push what is still to be read out of the cache.
            let is_ahead = self.sends.pass > self.writes.pass;
            if is_ahead && self.write(context, phase, blocks, links)? {
                continue;
            }
            let sent = self.send(context, phase, blocks, links)?;
            let written = !is_ahead && self.write(context, phase, blocks, links)?;
            if !sent && !written {
                break;
            }
        }
        Ok([self.sends.pass, self.writes.pass] == [self.segments.passes; 2]
            && self.collect_receipts(context, links)?
            && self.collect_loans(links)?)
    }

    pub(super) fn abandon(
        &mut self,
        context: &Context,
        phase: &Phase,
        blocks: &Blocks,
        links: &mut Links,
    ) {
        self.loans.drain(..).for_each(|(peer, loan)| links.recall(peer, loan));
        if let Some((header, sent @ 1..)) = self.outgoing.take() {
            let send = phase.sends[self.sends.step];
            let payload = self.segments.read(blocks, send.from, self.sends.segment());
            links.adopt(context.members[send.to], &header, payload, sent);
        }
    }

    fn ready_send(&self, phase: &Phase) -> Option<crate::plan::Send> {
        let send =
            phase.sends.get(self.sends.step).filter(|_| self.sends.pass < self.segments.passes)?;
        self.writes.has_done(send.after, self.sends).then_some(*send)
    }

    /// A new pass reuses the scratch memory, so its writes wait for all sends of the last.
    fn ready_write(&self, phase: &Phase) -> Option<Write> {
        let in_time =
            self.writes.pass < self.segments.passes && self.writes.pass <= self.sends.pass;
        let write = phase.writes.get(self.writes.step).filter(|_| in_time)?;
        self.sends.has_done(write.after, self.writes).then_some(*write)
    }

    /// Works on the next send, and returns whether it is done.
    fn send(
        &mut self,
        context: &mut Context,
        phase: &Phase,
        blocks: &Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        let Some(send) = self.ready_send(phase) else { return Ok(false) };
        let peer = context.members[send.to];
        let payload = self.segments.read(blocks, send.from, self.sends.segment());
        if !payload.is_empty() {
            if self.windows.is_full(send.to, links.cost(peer)) {
                // A write from this peer parks the receipts that it passes. Searching the link as
                // well would park that write's own data.
                let receipts = context.start.stream.receipts();
                let receipt = match self.ready_write(phase) {
                    Some(write) if write.from == Source::Peer(send.to) => {
                        links.open_parked(peer, receipts)
                    }
                    _ => links.open(peer, receipts),
                };
                if receipt?.is_none() {
                    return Ok(false);
                }
                self.windows.receipted(send.to);
            }
            let (header, sent) = self.outgoing.get_or_insert_with(|| {
                let wants_receipt =
                    peer != links.own_rank && self.windows.wants_receipt(send.to, payload.len());
                let header =
                    Header::new(context.start.stream, context.start.fingerprint, payload.len());
                (Header { wants_receipt, ..header }, 0)
            });
            // Overwriting lines that a peer has just read costs more than the copy that a loan saves.
            let may_lend = !send.is_overwritten;
            let Some(loan) = links.send(peer, header, payload, sent, may_lend)? else {
                return Ok(false);
            };
            self.windows.sent(send.to, header.len, header.wants_receipt);
            self.outgoing = None;
            self.loans.extend(loan.map(|loan| (peer, loan)));
            if self.loans.len() > LOANS_KEPT {
                self.forget_returned_loans(links)?;
            }
        }
        self.sends.step_on(phase.sends.len(), self.segments.lanes);
        links.note_progress();
        Ok(true)
    }

    fn collect_receipts(
        &mut self,
        context: &Context,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        while let Some(debtor) = self.windows.debtor() {
            if links.open(context.members[debtor], context.start.stream.receipts())?.is_none() {
                return Ok(false);
            }
            self.windows.receipted(debtor);
        }
        Ok(true)
    }

    /// Returns whether all loans are back. Until then nothing changes them, since a block that the
    /// plan overwrites is not lent.
    fn collect_loans(&mut self, links: &mut Links) -> Result<bool, LinkError> {
        self.forget_returned_loans(links)?;
        let Some(&(peer, loan)) = self.loans.front() else { return Ok(true) };
        // The peer's going is no fault once it has returned the loan.
        if let Err(error) = links.listen(peer) {
            if !links.is_returned(peer, loan)? {
                return Err(error);
            }
            links.note_progress();
        }
        Ok(false)
    }

    fn forget_returned_loans(&mut self, links: &mut Links) -> Result<(), LinkError> {
        while let Some(&(peer, loan)) = self.loans.front()
            && links.is_returned(peer, loan)?
        {
            self.loans.pop_front();
            links.note_progress();
        }
        Ok(())
    }

    /// Works on the next write, and returns whether it is done.
    fn write(
        &mut self,
        context: &mut Context,
        phase: &Phase,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        let Some(write) = self.ready_write(phase) else { return Ok(false) };
        match write.from {
            Source::Peer(from) => {
                if !self.receive(context, from, write, blocks, links)? {
                    return Ok(false);
                }
            }
            Source::Local(from) => {
                let at = self.writes.segment();
                let (from, into) = self.segments.read_and_write(blocks, from, write.into, at);
                Way::of(&write, &context.start, self.outgrows_cache).apply(into, from);
            }
        }
        self.writes.step_on(phase.writes.len(), self.segments.lanes);
        links.note_progress();
        Ok(true)
    }

    fn receive(
        &mut self,
        Context { members, start, poster }: &mut Context,
        from: Rank,
        write: Write,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        let (peer, into) =
            (members[from], self.segments.write(blocks, write.into, self.writes.segment()));
        if into.is_empty() {
            return Ok(true);
        }
        let incoming = match &mut self.incoming {
            Some(incoming) => incoming,
            none => {
                let Some(header) = links.open(peer, start.stream)? else { return Ok(false) };
                none.insert(Incoming::new(peer, &header))
            }
        };
        // From a socket the kernel copies straight to the place.
        let may_stream = self.outgrows_cache && links.cost(peer) == LinkCost::MEMORY;
        if !incoming.advance(into, Way::of(&write, start, may_stream), links)? {
            return Ok(false);
        }
        if incoming.wants_receipt {
            poster.post(links, peer, &Header::new(start.stream.receipts(), 0, 0), &[])?;
        }
        self.incoming = None;
        Ok(true)
    }
}

impl Cursor {
    fn segment(self) -> Segment {
        Segment { pass: self.pass, lane: self.lane }
    }

    /// Whether this list has done its first `steps` on the segment where `other` is.
    fn has_done(self, steps: usize, other: Self) -> bool {
        steps == 0 || self > Self { step: steps - 1, ..other }
    }

    fn step_on(&mut self, steps: usize, lanes: usize) {
        *self = if self.lane + 1 < lanes {
            Self { lane: self.lane + 1, ..*self }
        } else if self.step + 1 < steps {
            Self { step: self.step + 1, lane: 0, ..*self }
        } else {
            Self { pass: self.pass + 1, step: 0, lane: 0 }
        };
    }
}
