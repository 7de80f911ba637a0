use std::sync::Arc;

use super::blocks::{Blocks, Segment, Segments};
use super::frame::{Header, Stream, violation};
use super::links::{LinkError, Links, Poster};
use super::window::Windows;
use crate::plan::{Mode, Phase, Plan, Source, Write};
use crate::{Rank, Reduction};

/// Runs any plan on any links. A group keeps one and starts it again for each collective, so that
/// the steady state allocates nothing.
pub struct Execution {
    /// The job's rank for each rank of the plan.
    members: Arc<[Rank]>,
    segment_len: usize,
    start: Start,
    stage: Stage,
    segments: Segments,
    sends: Cursor,
    writes: Cursor,
    /// The body's frame that is partly sent, and how much of it is.
    outgoing: Option<(Header, usize)>,
    incoming: Option<Incoming>,
    windows: Windows,
    poster: Poster,
}

/// What one run of a plan is about.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    /// Marks the frames of this run.
    pub stream: Stream,
    /// Must be equal on all ranks for the run to go past its opening.
    pub fingerprint: u64,
    /// Ends the run after its opening, on all ranks.
    pub dissent: bool,
    /// What the plan's reducing steps do.
    pub reduction: Option<Reduction>,
}

/// How a run ended. It is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The outputs are written.
    Done,
    /// Fingerprints differed, or a rank dissented. No frame of the run is left on any link.
    Dissent,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Fresh,
    Opening,
    Body,
    Draining,
}

/// The next step of a list. Each step is done on all lanes before the next, and the order of the
/// fields is the order in time.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    pass: usize,
    step: usize,
    lane: usize,
}

struct Incoming {
    header: Header,
    received: usize,
    /// The first bytes of an element whose last have not arrived.
    split_element: [u8; 8],
}

/// The most pairs of transfers in one `advance`, so that other threads get their turn.
const TRANSFERS_PER_TURN: usize = 8;

impl Execution {
    /// Creates an executor whose bodies move `segment_len` bytes at a time: a multiple of 8, up to
    /// [`MAX_FRAME_LEN`](super::MAX_FRAME_LEN).
    pub fn new(members: Arc<[Rank]>, segment_len: usize, start: Start) -> Self {
        Self {
            members,
            segment_len,
            start,
            stage: Stage::Fresh,
            segments: Segments::default(),
            sends: Cursor::default(),
            writes: Cursor::default(),
            outgoing: None,
            incoming: None,
            windows: Windows::default(),
            poster: Poster::default(),
        }
    }

    /// Gets ready for another run.
    pub fn restart(&mut self, start: Start) {
        (self.start, self.stage) = (start, Stage::Fresh);
        (self.outgoing, self.incoming) = (None, None);
        self.poster.clear();
    }

    /// Does what can be done now. Every call of one run gets the same plan and blocks.
    pub fn advance(
        &mut self,
        plan: &Plan,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<Option<Outcome>, LinkError> {
        if self.stage == Stage::Fresh {
            self.enter(Stage::Opening, &plan.opening, blocks);
        }
        if self.stage == Stage::Opening {
            let phase = &plan.opening;
            while self.post(phase, blocks, links)? || self.write(phase, blocks, links)? {}
            if self.is_through() {
                let no_body = plan.body.sends.is_empty() && plan.body.writes.is_empty();
                if self.start.dissent || no_body {
                    self.stage = Stage::Draining;
                } else {
                    self.enter(Stage::Body, &plan.body, blocks);
                }
            }
        }
        if self.stage == Stage::Body {
            for _ in 0..TRANSFERS_PER_TURN {
                if !(self.send(&plan.body, blocks, links)?
                    | self.write(&plan.body, blocks, links)?)
                {
                    break;
                }
            }
            if self.is_through() && self.collect_receipts(links)? {
                self.stage = Stage::Draining;
            }
        }
        let done = self.poster.flush(links)? && self.stage == Stage::Draining;
        Ok(done.then_some(if self.start.dissent { Outcome::Dissent } else { Outcome::Done }))
    }

    /// Ends a run that is not done, and leaves the links fit for other operations.
    pub fn abandon(&mut self, plan: &Plan, blocks: &Blocks, links: &mut Links) {
        if let Some((header, sent @ 1..)) = self.outgoing.take() {
            let send = plan.body.sends[self.sends.step];
            let payload = self.segments.read(blocks, send.from, self.sends.segment());
            links.adopt(self.members[send.to], &header, payload, sent);
        }
    }

    fn enter(&mut self, stage: Stage, phase: &Phase, blocks: &Blocks) {
        let segment_len = (stage == Stage::Body).then_some(self.segment_len);
        self.segments.prepare(phase, blocks, self.members.len(), segment_len);
        if stage == Stage::Body {
            self.windows.reset(self.members.len());
        }
        let first = |steps: usize| match steps {
            0 => Cursor { pass: self.segments.passes, ..Cursor::default() },
            _ => Cursor::default(),
        };
        (self.sends, self.writes) = (first(phase.sends.len()), first(phase.writes.len()));
        self.stage = stage;
    }

    fn is_through(&self) -> bool {
        self.sends.pass == self.segments.passes && self.writes.pass == self.segments.passes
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

    /// Takes the opening's next send, which never waits for its receiver.
    fn post(
        &mut self,
        phase: &Phase,
        blocks: &Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        let Some(send) = self.ready_send(phase) else { return Ok(false) };
        let Start { stream, fingerprint, dissent, .. } = self.start;
        let payload =
            if dissent { &[] } else { self.segments.read(blocks, send.from, self.sends.segment()) };
        let header = Header { dissent, ..Header::new(stream, fingerprint, payload.len()) };
        self.poster.post(links, self.members[send.to], &header, payload)?;
        self.sends.step_on(phase.sends.len(), 1);
        Ok(true)
    }

    /// Works on the body's next send, and returns whether it is done.
    fn send(
        &mut self,
        phase: &Phase,
        blocks: &Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        let Some(send) = self.ready_send(phase) else { return Ok(false) };
        let peer = self.members[send.to];
        let payload = self.segments.read(blocks, send.from, self.sends.segment());
        if !payload.is_empty() {
            if self.windows.is_full(send.to) {
                // A write from this peer parks the receipts that it passes. Searching the link as
                // well would park that write's own data.
                let receipts = self.start.stream.receipts();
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
                let header = Header::new(self.start.stream, self.start.fingerprint, payload.len());
                (Header { wants_receipt, ..header }, 0)
            });
            if links.send(peer, header, payload, sent)?.is_none() {
                return Ok(false);
            }
            self.windows.sent(send.to, header.len, header.wants_receipt);
            self.outgoing = None;
        }
        self.sends.step_on(phase.sends.len(), self.segments.lanes);
        links.note_progress();
        Ok(true)
    }

    fn collect_receipts(&mut self, links: &mut Links) -> Result<bool, LinkError> {
        while let Some(debtor) = self.windows.debtor() {
            if links.open(self.members[debtor], self.start.stream.receipts())?.is_none() {
                return Ok(false);
            }
            self.windows.receipted(debtor);
        }
        Ok(true)
    }

    /// Works on the next write, and returns whether it is done.
    fn write(
        &mut self,
        phase: &Phase,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        let Some(write) = self.ready_write(phase) else { return Ok(false) };
        let reduction = self.start.reduction.filter(|_| write.mode == Mode::Reduce);
        match write.from {
            Source::Peer(from) => {
                if !self.receive(self.members[from], write, reduction, blocks, links)? {
                    return Ok(false);
                }
            }
            Source::Local(from) => {
                let at = self.writes.segment();
                let (from, into) = self.segments.read_and_write(blocks, from, write.into, at);
                match reduction {
                    Some(reduction) => reduction.apply(into, from),
                    None => into.copy_from_slice(from),
                }
            }
        }
        self.writes.step_on(phase.writes.len(), self.segments.lanes);
        links.note_progress();
        Ok(true)
    }

    fn receive(
        &mut self,
        peer: Rank,
        write: Write,
        reduction: Option<Reduction>,
        blocks: &mut Blocks,
        links: &mut Links,
    ) -> Result<bool, LinkError> {
        let Start { stream, fingerprint, dissent, .. } = &mut self.start;
        let into = self.segments.write(blocks, write.into, self.writes.segment());
        if self.stage == Stage::Body && into.is_empty() {
            return Ok(true);
        }
        let incoming = match &mut self.incoming {
            Some(incoming) => incoming,
            none => {
                let Some(header) = links.open(peer, *stream)? else { return Ok(false) };
                *dissent |= self.stage == Stage::Opening
                    && (header.dissent || header.stamp != *fingerprint);
                if !*dissent && header.len != into.len() {
                    let what = format_args!("{} bytes where {} were due", header.len, into.len());
                    return Err(LinkError { peer, error: violation(what) });
                }
                none.insert(Incoming { header, received: 0, split_element: [0; 8] })
            }
        };
        while incoming.received < incoming.header.len {
            let left = incoming.header.len - incoming.received;
            let count = match reduction {
                _ if *dissent => links.read_with(peer, *stream, left, |_| ()),
                None => links.read_into(peer, *stream, &mut into[incoming.received..]),
                Some(reduction) => links.read_with(peer, *stream, left, |bytes| {
                    incoming.reduce(reduction, into, bytes);
                }),
            };
            let Some(count) = count? else { return Ok(false) };
            incoming.received += count;
        }
        if incoming.header.wants_receipt {
            self.poster.post(links, peer, &Header::new(stream.receipts(), 0, 0), &[])?;
        }
        self.incoming = None;
        Ok(true)
    }
}

impl Incoming {
    /// Reduces the frame's next `bytes` into its target, wherever the link happened to cut them.
    fn reduce(&mut self, reduction: Reduction, target: &mut [u8], mut bytes: &[u8]) {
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
