//! A queue of packets in each direction, in memory that two processes share.
//!
//! A packet has one *slot*, which is a cache line. Its first word is a *stamp* with the packet's
//! number, and the reader waits on that, so a short message costs one trip of one line. The slot has
//! the packet's *head*. A longer *tail* lies in a ring of bytes, or is lent from the writer's buffer.
//!
//! The reader counts the packets that it is done with, and the writer then reuses their slots and
//! bytes. Each end checks what the other wrote, so no value in the memory leads an access outside it.
#![allow(unsafe_code)]

mod memory;
#[cfg(test)]
mod model;

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::copier::{Copier, MIN_STREAMED_LEN};
use memory::{LINE, Word};
pub(super) use memory::{Mapped, Memory, Shape};

/// The longest head.
pub(super) const HEAD_LEN: usize = LINE - 8;
/// The longest head of a packet that lends its tail, which takes two more words of the slot.
pub(super) const LENDING_HEAD_LEN: usize = HEAD_LEN - 16;
pub(super) const MAX_TAIL_LEN: usize = (1 << 24) - 1;

const STAMP: usize = 0;
const PLACE: usize = 6;
const RECALLED: usize = 7;

/// What follows a packet's head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tail {
    /// Bytes in the ring.
    Copied { len: usize },
    /// Bytes in a buffer that the writer has offered as number `buffer`.
    Lent { buffer: u8, offset: usize, len: usize },
    /// No bytes: the next file on the socket is the buffer of this number from now on.
    Offer { buffer: u8 },
}

pub(super) struct Packet {
    pub(super) head: [u8; HEAD_LEN],
    pub(super) head_len: usize,
    pub(super) tail: Tail,
}

/// One end's view of both queues. Counts of packets and of bytes only grow.
pub(super) struct Rings<M> {
    memory: M,
    shape: Shape,
    /// The queue that this end writes: 0 or 1.
    side: usize,
    written: Count,
    /// What the peer was done with when this end last looked, which spares most looks.
    freed: Count,
    /// For each slot, the count of bytes after its packet.
    ends: Box<[u64]>,
    read: Count,
    reported: Count,
    pub(super) copier: Copier,
    /// The length of the last tail that was written, if it was short.
    last_short_len: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Count {
    packets: u64,
    bytes: u64,
}

impl<M: Memory> Rings<M> {
    /// The two ends pass different values of `first`.
    pub(super) fn new(memory: M, first: bool) -> Self {
        let (shape, side) = (memory.shape(), usize::from(first));
        let [written, freed, read, reported] = [Count::default(); 4];
        let ends = vec![0; shape.slots].into();
        Self {
            memory,
            shape,
            side,
            written,
            freed,
            ends,
            read,
            reported,
            copier: Copier::new(),
            last_short_len: None,
        }
    }

    /// Whether a packet can be written now, and if so how many bytes of `wanted` fit in its tail.
    #[inline]
    pub(super) fn room(&mut self, wanted: usize) -> io::Result<Option<usize>> {
        let wanted = wanted.min(self.shape.capacity - self.shape.offset(self.written.bytes));
        if self.known_room(wanted) != Some(wanted) {
            self.look_for_freed()?;
        }
        Ok(self.known_room(wanted).filter(|room| *room > 0 || wanted == 0))
    }

    fn known_room(&self, wanted: usize) -> Option<usize> {
        let free = self.shape.capacity - (self.written.bytes - self.freed.bytes) as usize;
        (self.written.packets - self.freed.packets < self.shape.slots as u64)
            .then_some(wanted.min(free))
    }

    /// Returns whether the peer is done with more packets than was known.
    pub(super) fn look_for_freed(&mut self) -> io::Result<bool> {
        let packets = self.memory.load(self.side, Word::Read, Acquire);
        if packets == self.freed.packets {
            return Ok(false);
        }
        if !(self.freed.packets..=self.written.packets).contains(&packets) {
            return Err(spoiled());
        }
        self.freed = Count { packets, bytes: self.ends[self.shape.slot(packets - 1)] };
        Ok(true)
    }

    /// Whether the peer was done with the packet of this number when this end last looked.
    pub(super) fn is_freed(&self, packet: u64) -> bool {
        packet < self.freed.packets
    }

    /// Writes a packet whose tail is a copy of `tail`, for which [`room`](Self::room) said yes.
    #[inline]
    pub(super) fn write_copy(&mut self, head: &[u8; HEAD_LEN], head_len: usize, tail: &[u8]) {
        assert_eq!(self.known_room(tail.len()), Some(tail.len()));
        if !tail.is_empty() {
            let start = self.shape.offset(self.written.bytes);
            // SAFETY: there is room, so the reader has reported that it is done with these bytes, and
            // it does not come back to them before it has seen the stamp that `write` stores.
            let place = unsafe { self.memory.bytes_mut(self.side, start..start + tail.len()) };
            self.copier.copy(place, tail);
            self.written.bytes += tail.len().next_multiple_of(LINE) as u64;
        }
        self.last_short_len = Some(tail.len()).filter(|len| *len < MIN_STREAMED_LEN);
        self.write(head, head_len, Tail::Copied { len: tail.len() });
    }

    /// Writes a packet for which [`room`](Self::room) said yes, and returns its number.
    #[inline]
    pub(super) fn write(&mut self, head: &[u8; HEAD_LEN], head_len: usize, tail: Tail) -> u64 {
        let (number, slot) = (self.written.packets, self.shape.slot(self.written.packets));
        let store = |index, value, order| {
            self.memory.store(self.side, Word::Slot(slot, index), value, order)
        };
        for (index, bytes) in head.as_chunks().0.iter().enumerate() {
            store(1 + index, u64::from_ne_bytes(*bytes), Relaxed);
        }
        let (kind, len) = match tail {
            Tail::Copied { len } => (0, len),
            Tail::Lent { buffer, offset, len } => {
                store(PLACE, (offset as u64) << 8 | u64::from(buffer), Relaxed);
                store(RECALLED, 0, Relaxed);
                (1, len)
            }
            Tail::Offer { buffer } => (2, buffer.into()),
        };
        store(STAMP, (number + 1) << 32 | (len as u64) << 8 | kind << 6 | head_len as u64, Release);
        self.ends[slot] = self.written.bytes;
        self.written.packets += 1;
        number
    }

    /// Starts to take the lines of the next packet from the peer's cache, guessing that it will be as
    /// long as the last. Called when a packet has been read, that runs beside the caller's own work.
    #[inline]
    pub(super) fn prepare_next_packet(&mut self) {
        if let Some(len) = self.last_short_len.take() {
            let start = self.shape.offset(self.written.bytes);
            let bytes = start..self.shape.capacity.min(start + len);
            self.memory.prefetch(self.side, self.shape.slot(self.written.packets), bytes);
        }
    }

    /// The next packet, which stays the next until [`release`](Self::release).
    #[inline]
    pub(super) fn arrived(&self) -> io::Result<Option<Packet>> {
        let slot = self.shape.slot(self.read.packets);
        let load = |index, order| self.memory.load(1 - self.side, Word::Slot(slot, index), order);
        let stamp = load(STAMP, Acquire);
        if (stamp >> 32) as u32 != (self.read.packets + 1) as u32 {
            return Ok(None);
        }
        let (head_len, len) = (stamp as usize & 63, (stamp as u32 >> 8) as usize);
        let tail = match (stamp >> 6 & 3, head_len) {
            (0, ..=HEAD_LEN) if len <= self.shape.capacity - self.shape.offset(self.read.bytes) => {
                Tail::Copied { len }
            }
            (1, ..=LENDING_HEAD_LEN) => {
                let place = load(PLACE, Relaxed);
                Tail::Lent { buffer: place as u8, offset: (place >> 8) as usize, len }
            }
            (2, 0) => Tail::Offer { buffer: len as u8 },
            _ => return Err(spoiled()),
        };
        let mut head = [0; HEAD_LEN];
        for (index, bytes) in head.as_chunks_mut().0.iter_mut().enumerate() {
            *bytes = load(1 + index, Relaxed).to_ne_bytes();
        }
        Ok(Some(Packet { head, head_len, tail }))
    }

    /// The `len` bytes of the [`Tail::Copied`] that has [`arrived`](Self::arrived).
    #[inline]
    pub(super) fn copied_tail(&self, len: usize) -> &[u8] {
        let start = self.shape.offset(self.read.bytes);
        // SAFETY: the writer, a rank of this job that runs this code, wrote these bytes before the
        // stamp, and leaves them alone until `release` has reported this packet.
        unsafe { self.memory.bytes(1 - self.side, start..start + len) }
    }

    /// Is done with the packet that has arrived, and returns whether the writer was told.
    ///
    /// Unless it may be waiting for this very packet, it is told only once an eighth of the queue is
    /// due. Until then it has room enough, or there is more to read.
    #[inline]
    pub(super) fn release(&mut self, tail: Tail) -> bool {
        self.read.packets += 1;
        if let Tail::Copied { len } = tail {
            self.read.bytes += len.next_multiple_of(LINE) as u64;
            if 8 * (self.read.packets - self.reported.packets) < self.shape.slots as u64
                && 8 * (self.read.bytes - self.reported.bytes) < self.shape.capacity as u64
            {
                return false;
            }
        }
        self.reported = self.read;
        self.memory.store(1 - self.side, Word::Read, self.read.packets, Release);
        true
    }

    /// Takes back what `packet` lent, after which the caller may change it.
    pub(super) fn recall(&self, packet: u64) {
        if !self.is_freed(packet) {
            self.memory.store(self.side, Word::Slot(self.shape.slot(packet), RECALLED), 1, Relaxed);
            M::fence(Release);
        }
    }

    /// Whether what was read of the packet that has arrived may have been changed meanwhile. As in a
    /// sequence lock, a reader that saw any byte from after the recall sees the recall too.
    pub(super) fn was_recalled(&self) -> bool {
        M::fence(Acquire);
        let word = Word::Slot(self.shape.slot(self.read.packets), RECALLED);
        self.memory.load(1 - self.side, word, Relaxed) != 0
    }

    /// Asks the peer to lend no more. It sees that once the packet that has arrived is released.
    pub(super) fn refuse_loans(&self) {
        self.memory.store(1 - self.side, Word::RefusesLoans, 1, Relaxed);
    }

    pub(super) fn peer_refuses_loans(&self) -> bool {
        self.memory.load(self.side, Word::RefusesLoans, Relaxed) != 0
    }

    /// Asks the peer for a wake-up after its next write or report. The caller then looks at the
    /// queues once more: with a full fence on both ends, one sees the other's store.
    pub(super) fn announce_sleep(&self) {
        self.memory.store(self.side, Word::WriterSleeps, 1, Relaxed);
        M::fence(SeqCst);
    }

    /// Whether the peer has asked for a wake-up since this was last true.
    #[inline]
    pub(super) fn take_sleeper(&self) -> bool {
        M::fence(SeqCst);
        let peer = 1 - self.side;
        self.memory.load(peer, Word::WriterSleeps, Relaxed) != 0
            && self.memory.take(peer, Word::WriterSleeps) != 0
    }
}

pub(super) fn spoiled() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it spoiled the shared memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_word_of_the_peer_leads_outside_the_ring() {
        let file = Mapped::create_file(4096).unwrap();
        let peer = Mapped::new(&file).unwrap();
        let powers = (0..64).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        for value in powers.chain([u64::MAX]) {
            let mut rings = Rings::new(Mapped::new(&file).unwrap(), false);
            rings.write_copy(&[0; HEAD_LEN], 0, &[0; 4096]);
            peer.store(0, Word::Read, value, SeqCst);
            let room = rings.room(1).ok();
            assert_eq!(room, [None, Some(1)].get(value as usize).copied());

            let len = value as usize & MAX_TAIL_LEN;
            peer.store(1, Word::Slot(0, STAMP), 1 << 32 | (len as u64) << 8, SeqCst);
            let tail = rings.arrived().ok().flatten().map(|packet| packet.tail);
            assert_eq!(tail, (len <= 4096).then_some(Tail::Copied { len }));
        }
    }
}
