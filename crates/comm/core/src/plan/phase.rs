//! The steps of one phase of a plan, and the places that they read and write.

use std::collections::HashMap;

use crate::Rank;

/// Two lists, each run in order, which wait for each other only where a step says so.
#[derive(Clone, Debug, Default)]
pub(crate) struct Phase {
    pub(crate) sends: Vec<Send>,
    pub(crate) writes: Vec<Write>,
    pub(crate) scratch_slots: usize,
    /// In a body, blocks shorter than this are left to the handshake.
    pub(crate) shortest: usize,
    /// In a handshake, blocks of this length or more are left to the body.
    pub(super) too_long: Option<usize>,
    /// In a chain, how many hosts lie between the first and the last.
    pub(crate) relays: usize,
    /// The most segments that are under way together, if the topology has a say.
    pub(crate) lanes: Option<usize>,
}

/// The length of a segment of a block of `len` bytes that passes through `relays` hosts.
///
/// Each of them holds the block up for one segment, and all together for at most a quarter of it,
/// unless that would make segments too short to be worth a message.
pub(crate) fn relayed_segment_len(full_len: usize, len: usize, relays: usize) -> usize {
    const SHORTEST: usize = 16 << 10;
    let share = len.checked_div(8 * relays);
    share.map_or(full_len, |share| share.next_power_of_two().max(SHORTEST).min(full_len))
}

impl Phase {
    /// Whether a handshake moves a block of `len` bytes.
    pub(crate) fn takes(&self, len: usize) -> bool {
        self.too_long.is_none_or(|too_long| len < too_long)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Send {
    pub(crate) to: Rank,
    pub(crate) from: Place,
    /// How many writes must be done first.
    pub(crate) after: usize,
    /// Whether a later step writes to the same place.
    pub(crate) is_overwritten: bool,
    /// Whether the next send is a part of the same message.
    pub(crate) is_continued: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Write {
    pub(crate) from: Source,
    pub(crate) into: Place,
    pub(crate) mode: Mode,
    /// How many sends must be done first.
    pub(crate) after: usize,
    /// Whether the next write is a part of the same message.
    pub(crate) is_continued: bool,
    /// Whether no other step uses the place, which therefore need not pass through the cache.
    pub(crate) is_sole_use: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Peer(Rank),
    Local(Place),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Copy,
    Reduce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// No bytes: a message that carries only its header. It orders steps as any place does.
    Nothing,
    Block(Block),
    /// One of the executor's own slots, holding a value of this block.
    Scratch(usize, Block),
    /// In a handshake, a slot for a block that this rank passes on, and whose length it is told.
    Relayed(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Block {
    Input(usize),
    Output(usize),
    /// One of as many nearly equal parts of output 0 as there are ranks.
    Part(usize),
}

impl From<Block> for Place {
    fn from(block: Block) -> Self {
        Self::Block(block)
    }
}

impl Place {
    /// The same for places that are the same memory.
    pub(super) fn memory(self) -> Self {
        match self {
            Self::Scratch(slot, _) => Self::Scratch(slot, Block::Input(0)),
            place => place,
        }
    }
}

/// Steps are added in the order of a sequential program. Each then waits only for the last earlier
/// step of the other list that uses its place, so an algorithm never states a dependency.
#[derive(Default)]
pub(crate) struct PhaseBuilder {
    phase: Phase,
    written: HashMap<Place, usize>,
    sent: HashMap<Place, usize>,
}

impl PhaseBuilder {
    pub(crate) fn send(&mut self, to: Rank, from: impl Into<Place>) {
        let from = from.into();
        let after = self.written.get(&from.memory()).copied().unwrap_or(0);
        self.phase.sends.push(Send { to, from, after, is_overwritten: false, is_continued: false });
        self.sent.insert(from.memory(), self.phase.sends.len());
    }

    pub(crate) fn receive(&mut self, from: Rank, into: impl Into<Place>, mode: Mode) {
        self.write(Source::Peer(from), into.into(), mode);
    }

    /// Sends any number of places as one message of a handshake.
    pub(crate) fn send_together(&mut self, to: Rank, places: &[Place]) {
        let (&last, others) = places.split_last().unwrap_or((&Place::Nothing, &[]));
        let first = self.phase.sends.len();
        others.iter().for_each(|&place| self.send(to, place));
        self.phase.sends[first..].iter_mut().for_each(|send| send.is_continued = true);
        self.send(to, last);
    }

    /// The other end of [`send_together`](Self::send_together).
    pub(crate) fn receive_together(&mut self, from: Rank, places: &[(Place, Mode)]) {
        let (&(last, mode), others) =
            places.split_last().unwrap_or((&(Place::Nothing, Mode::Copy), &[]));
        let first = self.phase.writes.len();
        others.iter().for_each(|&(place, mode)| self.receive(from, place, mode));
        self.phase.writes[first..].iter_mut().for_each(|write| write.is_continued = true);
        self.receive(from, last, mode);
    }

    pub(crate) fn local(&mut self, from: impl Into<Place>, into: impl Into<Place>, mode: Mode) {
        self.write(Source::Local(from.into()), into.into(), mode);
    }

    fn write(&mut self, from: Source, into: Place, mode: Mode) {
        if let Place::Scratch(slot, _) | Place::Relayed(slot) = into {
            self.phase.scratch_slots = self.phase.scratch_slots.max(slot + 1);
        }
        let after = self.sent.get(&into.memory()).copied().unwrap_or(0);
        self.phase.writes.push(Write {
            from,
            into,
            mode,
            after,
            is_continued: false,
            is_sole_use: false,
        });
        self.written.insert(into.memory(), self.phase.writes.len());
    }

    pub(crate) fn finish(mut self) -> Phase {
        for send in &mut self.phase.sends {
            let last_write = self.written.get(&send.from.memory());
            send.is_overwritten = last_write.is_some_and(|last| *last > send.after);
        }
        for (count, write) in (1..).zip(&mut self.phase.writes) {
            let place = write.into.memory();
            write.is_sole_use = write.mode == Mode::Copy
                && self.written[&place] == count
                && !self.sent.contains_key(&place);
        }
        self.phase
    }
}
