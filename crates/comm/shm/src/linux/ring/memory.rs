//! Where the queues lie. The protocol sees only [`Memory`], so that loom can run it too.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{self, AtomicU64, Ordering};

use rustix::mm::ProtFlags;

use crate::linux::mapping::{self, Mapping};

pub(super) const LINE: usize = 64;

/// The words and the bytes of two queues, numbered 0 and 1. It starts as zeros.
pub(crate) trait Memory {
    fn shape(&self) -> Shape;
    fn load(&self, queue: usize, word: Word, order: Ordering) -> u64;
    fn store(&self, queue: usize, word: Word, value: u64, order: Ordering);
    /// Swaps a zero in.
    fn take(&self, queue: usize, word: Word) -> u64;
    fn fence(order: Ordering);

    /// Hints that this end will soon write a slot, and these bytes.
    fn prefetch(&self, _queue: usize, _slot: usize, _bytes: Range<usize>) {}

    /// # Safety
    ///
    /// Neither end writes these bytes while the result lives.
    unsafe fn bytes(&self, queue: usize, range: Range<usize>) -> &[u8];

    /// # Safety
    ///
    /// The other end neither reads nor writes these bytes while the result lives.
    unsafe fn bytes_mut(&mut self, queue: usize, range: Range<usize>) -> &mut [u8];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Word {
    /// How many packets the reader is done with.
    Read,
    /// Not zero once the reader has failed to map a buffer.
    RefusesLoans,
    /// Not zero while the end that writes this queue sleeps.
    WriterSleeps,
    /// A slot, and one of its eight words.
    Slot(usize, usize),
}

/// The size of one queue. Both numbers are powers of two.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(super) slots: usize,
    /// The length of the ring of bytes.
    pub(super) capacity: usize,
}

impl Shape {
    pub(super) fn slot(self, packet: u64) -> usize {
        packet as usize & (self.slots - 1)
    }

    pub(super) fn offset(self, byte: u64) -> usize {
        byte as usize & (self.capacity - 1)
    }
}

/// A page of counters, then the slots of both queues, then their rings.
pub(crate) struct Mapped {
    mapping: Mapping,
    shape: Shape,
}

const COUNTERS_LEN: usize = 4096;
/// Processors fetch cache lines in pairs, so each counter has two.
const COUNTER_LEN: usize = 2 * LINE;
const RING_BYTES_PER_SLOT: usize = 4 * LINE;

impl Mapped {
    /// Makes the file for two queues whose rings have `capacity` bytes, a power of two.
    pub(crate) fn create_file(capacity: usize) -> io::Result<OwnedFd> {
        mapping::create_file("burnring-rings", Self::file_len(capacity))
    }

    pub(crate) fn new(file: impl AsFd) -> io::Result<Self> {
        let mapping = Mapping::new(file, ProtFlags::READ | ProtFlags::WRITE)?;
        let capacity =
            (12..24).map(|power| 1 << power).find(|&it| Self::file_len(it) == mapping.len());
        let capacity =
            capacity.ok_or_else(|| io::Error::other("the peer's memory is not a pair of rings"))?;
        Ok(Self { mapping, shape: Shape { slots: capacity / RING_BYTES_PER_SLOT, capacity } })
    }

    fn file_len(capacity: usize) -> usize {
        COUNTERS_LEN + 2 * (capacity / RING_BYTES_PER_SLOT * LINE + capacity)
    }

    #[inline(always)]
    fn word(&self, queue: usize, word: Word) -> &AtomicU64 {
        let (queue, slots) = (queue & 1, self.shape.slots);
        let offset = match word {
            Word::Read => queue * COUNTER_LEN,
            Word::RefusesLoans => (2 + queue) * COUNTER_LEN,
            Word::WriterSleeps => (4 + queue) * COUNTER_LEN,
            Word::Slot(slot, index) => {
                COUNTERS_LEN + (queue * slots + (slot & (slots - 1))) * LINE + (index & 7) * 8
            }
        };
        // SAFETY: the masks keep the offset among the counters and slots, which are aligned, live as
        // long as `self`, and are only ever used as atomics of this size.
        unsafe { self.mapping.start().add(offset).cast().as_ref() }
    }

    #[inline]
    fn place(&self, queue: usize, range: Range<usize>) -> *mut [u8] {
        let Shape { slots, capacity } = self.shape;
        assert!(queue < 2 && range.start <= range.end && range.end <= capacity);
        let offset = COUNTERS_LEN + 2 * slots * LINE + queue * capacity + range.start;
        let start = self.mapping.start().as_ptr().wrapping_add(offset);
        std::ptr::slice_from_raw_parts_mut(start, range.len())
    }
}

impl Memory for Mapped {
    fn shape(&self) -> Shape {
        self.shape
    }

    #[inline(always)]
    fn load(&self, queue: usize, word: Word, order: Ordering) -> u64 {
        self.word(queue, word).load(order)
    }

    #[inline(always)]
    fn store(&self, queue: usize, word: Word, value: u64, order: Ordering) {
        self.word(queue, word).store(value, order);
    }

    fn take(&self, queue: usize, word: Word) -> u64 {
        self.word(queue, word).swap(0, Ordering::Relaxed)
    }

    #[inline(always)]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }

    #[inline]
    fn prefetch(&self, queue: usize, slot: usize, bytes: Range<usize>) {
        prefetch_to_write(self.word(queue, Word::Slot(slot, 0)).as_ptr().cast());
        let bytes = self.place(queue, bytes);
        for offset in (0..bytes.len()).step_by(LINE) {
            prefetch_to_write(bytes.cast::<u8>().wrapping_add(offset));
        }
    }

    #[inline]
    unsafe fn bytes(&self, queue: usize, range: Range<usize>) -> &[u8] {
        // SAFETY: `place` lies inside the mapping, and the caller rules out writers.
        unsafe { &*self.place(queue, range) }
    }

    #[inline]
    unsafe fn bytes_mut(&mut self, queue: usize, range: Range<usize>) -> &mut [u8] {
        // SAFETY: `place` lies inside the mapping, and the caller rules out other users.
        unsafe { &mut *self.place(queue, range) }
    }
}

#[inline(always)]
fn prefetch_to_write(line: *const u8) {
    cfg_select! {
        target_arch = "x86_64" => {
            use std::arch::asm;
            // SAFETY: it changes no memory, register or flag, and never faults.
            unsafe { asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags)) }
        }
        _ => {
            let _ = line;
        }
    }
}
