//! Finds the bytes that a plan's places stand for.

use std::ops::Range;

use crate::plan::{Block, LANES, Phase, Place, relayed_segment_len};

/// The caller's memory, in the order that the plan's [`Collective`](crate::plan::Collective) states.
#[derive(Default)]
pub struct Blocks<'list, 'bytes> {
    /// Blocks that are only read.
    pub inputs: &'list [&'list [u8]],
    /// Blocks that are written, and may be read.
    pub outputs: &'list mut [&'bytes mut [u8]],
}

impl<'list> Blocks<'list, '_> {
    pub(super) fn reading(inputs: &'list [&'list [u8]]) -> Self {
        Self { inputs, outputs: &mut [] }
    }

    /// The length of the longest block.
    #[inline]
    pub fn longest(&self) -> usize {
        let inputs = self.inputs.iter().map(|block| block.len());
        inputs.chain(self.outputs.iter().map(|block| block.len())).max().unwrap_or(0)
    }
}

/// How a body cuts the blocks into segments, and the scratch memory for those that it works on.
#[derive(Default)]
pub(super) struct Segments {
    full_len: usize,
    segment_len: usize,
    part_len: usize,
    /// Shorter blocks went with the handshake, and count as empty.
    shortest: usize,
    /// How many segments are under way together.
    pub(super) lanes: usize,
    /// How many times the phase is run, each time on `lanes` segments.
    pub(super) passes: usize,
    scratch: Vec<u8>,
}

/// Which segment of a block a step works on.
#[derive(Clone, Copy)]
pub(super) struct Segment {
    pub(super) pass: usize,
    pub(super) lane: usize,
}

/// Parts and segments start on cache lines of their block, and so between elements.
const ALIGNMENT: usize = 64;

impl Segments {
    pub(super) fn new(full_len: usize) -> Self {
        Self { full_len, ..Self::default() }
    }

    pub(super) fn prepare(&mut self, phase: &Phase, blocks: &Blocks, size: usize) {
        self.shortest = phase.shortest;
        let mut longest = blocks.longest();
        if phase.sends.first().is_some_and(|send| matches!(send.from, Place::Block(Block::Part(_))))
        {
            longest = longest.div_ceil(size).next_multiple_of(ALIGNMENT);
            self.part_len = longest;
        }
        let full_len = relayed_segment_len(self.full_len, longest, phase.relays);
        (self.segment_len, self.lanes, self.passes) = match full_len {
            len if longest > len => {
                // Passes of one length, since a short last one would leave the links half idle.
                let segments = longest.div_ceil(len);
                let passes = segments.div_ceil(phase.lanes.unwrap_or(LANES));
                (len, segments.div_ceil(passes), passes)
            }
            _ => (longest, 1, 1),
        };
        let scratch_len = phase.scratch_slots * self.lanes * self.segment_len;
        if self.scratch.len() < scratch_len {
            self.scratch.resize(scratch_len, 0);
        }
    }

    pub(super) fn read<'a>(&'a self, blocks: &'a Blocks, place: Place, at: Segment) -> &'a [u8] {
        let range = self.range(blocks, place, at);
        match place {
            Place::Nothing | Place::Relayed(_) => &[],
            Place::Scratch(..) => &self.scratch[range],
            Place::Block(Block::Input(index)) => &blocks.inputs[index][range],
            Place::Block(block) => &blocks.outputs[output_index(block)][range],
        }
    }

    pub(super) fn write<'a>(
        &'a mut self,
        blocks: &'a mut Blocks,
        place: Place,
        at: Segment,
    ) -> &'a mut [u8] {
        self.read_and_write(blocks, Place::Nothing, place, at).1
    }

    /// Plans copy from inputs and from scratch, to outputs and from inputs to scratch.
    pub(super) fn read_and_write<'a>(
        &'a mut self,
        blocks: &'a mut Blocks,
        from: Place,
        into: Place,
        at: Segment,
    ) -> (&'a [u8], &'a mut [u8]) {
        let (from_range, into_range) = (self.range(blocks, from, at), self.range(blocks, into, at));
        let input = match from {
            Place::Block(Block::Input(index)) => &blocks.inputs[index][from_range.clone()],
            _ => &[],
        };
        match (from, into) {
            (_, Place::Nothing | Place::Relayed(_)) => (input, &mut []),
            (_, Place::Scratch(..)) => (input, &mut self.scratch[into_range]),
            (Place::Scratch(..), Place::Block(block)) => {
                (&self.scratch[from_range], &mut blocks.outputs[output_index(block)][into_range])
            }
            (_, Place::Block(block)) => {
                (input, &mut blocks.outputs[output_index(block)][into_range])
            }
        }
    }

    fn range(&self, blocks: &Blocks, place: Place, at: Segment) -> Range<usize> {
        let within = |len: usize, index: usize, step: usize| {
            len.min(index * step)..len.min((index + 1) * step)
        };
        let (Place::Block(block) | Place::Scratch(_, block)) = place else { return 0..0 };
        let whole = match block {
            Block::Input(index) => 0..blocks.inputs[index].len(),
            Block::Output(index) => 0..blocks.outputs[index].len(),
            Block::Part(index) => within(blocks.outputs[0].len(), index, self.part_len),
        };
        let len = if whole.len() < self.shortest { 0 } else { whole.len() };
        let segment = within(len, at.pass * self.lanes + at.lane, self.segment_len);
        let start = match place {
            Place::Scratch(slot, _) => (slot * self.lanes + at.lane) * self.segment_len,
            _ => whole.start + segment.start,
        };
        start..start + segment.len()
    }
}

fn output_index(block: Block) -> usize {
    match block {
        Block::Output(index) => index,
        Block::Part(_) => 0,
        Block::Input(_) => unreachable!("the check on symbols shows that no plan writes an input"),
    }
}
