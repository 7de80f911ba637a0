//! Runs a plan's handshake. Its blocks move whole, and its sends never wait for their receivers.
//!
//! A short call is nothing but its handshake, so every nanosecond here counts.

use super::blocks::Blocks;
use super::context::{Context, Start};
use super::frame::Header;
use super::incoming::{Incoming, Way};
use super::links::{LinkError, Links};
use crate::Rank;
use crate::plan::{Block, Phase, Place, Source, Write};

/// A longer payload is seldom shown in one piece with its header.
const SHORT_LEN: usize = 4 << 10;

#[derive(Default)]
pub(super) struct Handshake {
    sent: usize,
    written: usize,
    incoming: Option<Incoming>,
    /// Whether the last frame of the message that is being read has come.
    has_ended: bool,
    scratch: Vec<Vec<u8>>,
}

impl Handshake {
    #[inline]
    pub(super) fn restart(&mut self) {
        (self.sent, self.written, self.incoming, self.has_ended) = (0, 0, None, false);
    }

    /// Does what can be done now, and returns whether every step is done.
    #[inline]
    pub(super) fn advance(
        &mut self,
        Context { members, start, poster }: &mut Context,
        phase: &Phase,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        if self.scratch.len() < phase.scratch_slots {
            self.scratch.resize(phase.scratch_slots, Vec::new());
        }
        loop {
            while let Some(send) = phase.sends.get(self.sent).filter(|it| it.after <= self.written)
            {
                let Start { stream, fingerprint, dissent, .. } = *start;
                let payload = self.read(blocks, if dissent { Place::Nothing } else { send.from });
                let payload = if phase.takes(payload.len()) { payload } else { &[] };
                let header = Header::new(stream, fingerprint, payload.len());
                let header = Header { dissent, is_continued: send.is_continued, ..header };
                poster.post(links, members[send.to], &header, payload)?;
                self.sent += 1;
            }
            let Some(step) = phase.writes.get(self.written) else { return Ok(true) };
            match step.from {
                Source::Peer(from) => {
                    if !self.receive(members[from], step, start, phase, blocks, links)? {
                        return Ok(false);
                    }
                }
                Source::Local(from) if !start.dissent => {
                    let (inputs, way) = (blocks.inputs, Way::of(step, start, false));
                    match from {
                        Place::Block(Block::Input(index)) if phase.takes(inputs[index].len()) => {
                            let into = write(&mut self.scratch, blocks, step.into, 0);
                            way.apply(into, inputs[index]);
                        }
                        Place::Scratch(slot, _) => {
                            way.apply(write(&mut [], blocks, step.into, 0), &self.scratch[slot]);
                        }
                        _ => {}
                    }
                }
                Source::Local(_) => {}
            }
            self.written += 1;
        }
    }

    /// Works on one write, and returns whether it is done.
    #[inline(always)]
    fn receive(
        &mut self,
        peer: Rank,
        step: &Write,
        start: &mut Start,
        phase: &Phase,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        // The length of a relayed block is known only from its header.
        if self.incoming.is_none() && !start.dissent && !matches!(step.into, Place::Relayed(_)) {
            let (into, way) =
                (write(&mut self.scratch, blocks, step.into, 0), Way::of(step, start, false));
            let header = Header::new(start.stream, start.fingerprint, into.len());
            let header = Header { is_continued: step.is_continued, ..header };
            if into.len() <= SHORT_LEN && phase.takes(into.len()) {
                match links.take_whole(peer, &header, |payload| way.apply(into, payload))? {
                    Some(false) => {}
                    is_taken => return Ok(is_taken.is_some()),
                }
            }
        }
        self.receive_in_parts(peer, step, start, phase, blocks, links)
    }

    /// A peer that makes another call may have more or fewer frames in its message, and the last write throws
    /// away all that are left.
    #[inline(never)]
    fn receive_in_parts(
        &mut self,
        peer: Rank,
        step: &Write,
        start: &mut Start,
        phase: &Phase,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        while self.incoming.is_some() || !self.has_ended {
            let incoming = match &mut self.incoming {
                Some(incoming) => incoming,
                none => {
                    let Some(header) = links.open(peer, start.stream)? else { return Ok(false) };
                    start.dissent |= header.dissent
                        || header.stamp != start.fingerprint
                        || header.is_continued != step.is_continued;
                    self.has_ended = !header.is_continued;
                    none.insert(Incoming::new(peer, &header))
                }
            };
            let is_done = if start.dissent {
                incoming.discard(links)?
            } else {
                let told = if phase.takes(incoming.len) { incoming.len } else { 0 };
                let into = write(&mut self.scratch, blocks, step.into, told);
                let into = if phase.takes(into.len()) { into } else { &mut [] };
                incoming.advance(into, Way::of(step, start, false), links)?
            };
            if !is_done {
                return Ok(false);
            }
            self.incoming = None;
            if step.is_continued {
                break;
            }
        }
        self.has_ended &= step.is_continued;
        Ok(true)
    }

    #[inline]
    fn read<'a>(&'a self, blocks: &'a Blocks, place: Place) -> &'a [u8] {
        match place {
            Place::Block(Block::Input(index)) => blocks.inputs[index],
            Place::Block(Block::Output(index)) => blocks.outputs[index],
            Place::Scratch(slot, _) | Place::Relayed(slot) => &self.scratch[slot],
            Place::Nothing | Place::Block(Block::Part(_)) => &[],
        }
    }
}

/// A slot of `scratch` takes the length of its block, or if that is only relayed the length that is `told`.
#[inline]
fn write<'a>(
    scratch: &'a mut [Vec<u8>],
    blocks: &'a mut Blocks,
    place: Place,
    told: usize,
) -> &'a mut [u8] {
    let (slot, len) = match place {
        Place::Block(Block::Output(index)) => return blocks.outputs[index],
        Place::Nothing | Place::Block(_) => return &mut [],
        Place::Scratch(slot, Block::Input(index)) => (slot, blocks.inputs[index].len()),
        Place::Scratch(slot, _) => (slot, blocks.outputs[0].len()),
        Place::Relayed(slot) => (slot, told),
    };
    scratch[slot].resize(len, 0);
    &mut scratch[slot]
}
