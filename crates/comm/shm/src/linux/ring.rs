//! Two single-writer rings of bytes in one shared mapping. All of the crate's `unsafe` is here.
//!
//! Each ring has two counters of bytes that only grow. Its writer owns the bytes from `written` up
//! to `read` plus the capacity, and its reader those from `read` up to `written`. Each end keeps its
//! own counter privately too, and checks the other's, so no value in the mapping can lead an access
//! outside it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

/// The counters of both rings fill the first page, and the rings' bytes follow.
const COUNTERS_LEN: usize = 4096;

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
struct Line<T>(T);

#[repr(C)]
struct Counters {
    written: Line<AtomicU64>,
    read: Line<AtomicU64>,
    /// Not zero while the end that writes this ring sleeps.
    writer_sleeps: Line<AtomicU32>,
}

/// One end's view of the mapping.
pub(super) struct Rings {
    base: NonNull<u8>,
    capacity: usize,
    /// The ring that this end writes: 0 or 1.
    side: usize,
    written: u64,
    read: u64,
    /// The peer's counters as last seen, which spares most looks at their cache lines.
    peer_written: u64,
    peer_read: u64,
}

// SAFETY: the mapping belongs to this value and not to a thread, and all access needs the value.
unsafe impl Send for Rings {}

/// Makes the file for two rings of `capacity` bytes, a power of two.
///
/// Its pages are taken now and its size is sealed, so that touching it can never raise SIGBUS.
pub(super) fn create_file(capacity: usize) -> io::Result<OwnedFd> {
    let len = (COUNTERS_LEN + 2 * capacity) as u64;
    // Passing this limit would raise SIGXFSZ.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
    if limit.is_some_and(|limit| limit < len) {
        return Err(io::Error::other("the limit on file sizes (ulimit -f) is too low"));
    }
    let file = fs::memfd_create("burnring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, len))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

impl Rings {
    /// Maps a file of [`create_file`]. Its two ends pass different values of `first`.
    pub(super) fn map(file: impl AsFd, first: bool) -> io::Result<Self> {
        let sealed = fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK);
        let len = usize::try_from(fs::fstat(&file)?.st_size).unwrap_or(0);
        let capacity = len.saturating_sub(COUNTERS_LEN) / 2;
        if !sealed || !capacity.is_power_of_two() || len != COUNTERS_LEN + 2 * capacity {
            return Err(io::Error::other("the peer's memory is not a pair of rings"));
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base =
            unsafe { mm::mmap(std::ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0) }?;
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let side = usize::from(first);
        Ok(Self { base, capacity, side, written: 0, read: 0, peer_written: 0, peer_read: 0 })
    }

    /// The next bytes that are free to write, as far as they are in one piece.
    pub(super) fn vacant(&mut self, wanted: usize) -> io::Result<&mut [u8]> {
        if self.capacity - self.span(self.peer_read, self.written)? < wanted {
            self.peer_read = self.counters(self.side).read.0.load(Ordering::SeqCst);
        }
        let len = self.capacity - self.span(self.peer_read, self.written)?;
        let (start, len) = self.piece(self.side, self.written, len);
        // SAFETY: `piece` lies inside the mapping, and the reader leaves these bytes alone until
        // `publish` has moved `written` past them.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    /// Counts the first `count` vacant bytes as written. The peer sees them after `publish`.
    pub(super) fn fill(&mut self, count: usize) {
        self.written += count as u64;
    }

    pub(super) fn publish(&mut self) {
        self.counters(self.side).written.0.store(self.written, Ordering::SeqCst);
    }

    /// The next bytes to read, as far as they are in one piece.
    pub(super) fn arrived(&mut self) -> io::Result<&[u8]> {
        if self.peer_written == self.read {
            self.peer_written = self.counters(1 - self.side).written.0.load(Ordering::SeqCst);
        }
        let len = self.span(self.read, self.peer_written)?;
        let (start, len) = self.piece(1 - self.side, self.read, len);
        // SAFETY: `piece` lies inside the mapping, and the writer leaves these bytes alone until
        // `release` has moved `read` past them. The writer is a rank of this job, running this code.
        Ok(unsafe { std::slice::from_raw_parts(start, len) })
    }

    /// Gives the first `count` arrived bytes back to the writer, and returns whether it was told.
    ///
    /// It is told only once an eighth of the ring is due. Until then it has room enough, or there is
    /// more to read.
    pub(super) fn release(&mut self, count: usize) -> bool {
        let step = (self.capacity / 8) as u64;
        let before = self.read;
        self.read += count as u64;
        let due = before / step != self.read / step;
        if due {
            self.counters(1 - self.side).read.0.store(self.read, Ordering::SeqCst);
        }
        due
    }

    /// Asks the peer for a wake-up after its next `publish` or `release`. The caller then looks at
    /// the rings once more: all these accesses are `SeqCst`, so one end sees the other's store.
    pub(super) fn announce_sleep(&self) {
        self.counters(self.side).writer_sleeps.0.store(1, Ordering::SeqCst);
    }

    /// Whether the peer has asked for a wake-up since this was last true.
    pub(super) fn take_sleeper(&self) -> bool {
        let sleeps = &self.counters(1 - self.side).writer_sleeps.0;
        sleeps.load(Ordering::SeqCst) != 0 && sleeps.swap(0, Ordering::SeqCst) != 0
    }

    fn span(&self, from: u64, to: u64) -> io::Result<usize> {
        let len = usize::try_from(to.wrapping_sub(from)).ok().filter(|len| *len <= self.capacity);
        len.ok_or_else(|| {
            io::Error::new(io::ErrorKind::InvalidData, "it spoiled the shared memory")
        })
    }

    /// Where up to `len` bytes from `position` lie in `ring`, cut off at the ring's end.
    fn piece(&self, ring: usize, position: u64, len: usize) -> (*mut u8, usize) {
        let offset = position as usize & (self.capacity - 1);
        let start = self.base.as_ptr().wrapping_add(COUNTERS_LEN + ring * self.capacity + offset);
        (start, len.min(self.capacity - offset))
    }

    fn counters(&self, ring: usize) -> &Counters {
        const { assert!(2 * size_of::<Counters>() <= COUNTERS_LEN) };
        // SAFETY: both `Counters` fit in the mapping's first page, which is aligned and lives as long
        // as `self`. They hold only atomics, for which any bits are valid.
        unsafe { self.base.cast::<Counters>().add(ring).as_ref() }
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and every slice of it borrowed `self`.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), COUNTERS_LEN + 2 * self.capacity) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_counter_of_the_peer_leads_outside_the_ring() {
        let file = create_file(4096).unwrap();
        let peer = Rings::map(&file, true).unwrap();
        let powers = (0..64).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
        for value in powers.chain([u64::MAX]) {
            let mut rings = Rings::map(&file, false).unwrap();
            rings.fill(4096);
            peer.counters(1).written.0.store(value, Ordering::SeqCst);
            peer.counters(0).read.0.store(value, Ordering::SeqCst);

            let expected = (value <= 4096).then_some(value as usize);
            assert_eq!(rings.arrived().map(<[u8]>::len).ok(), expected);
            assert_eq!(rings.vacant(1).map(|bytes| bytes.len()).ok(), expected);
        }
    }

    #[test]
    fn a_file_that_could_shrink_is_refused() {
        let file = fs::memfd_create("unsealed", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, (COUNTERS_LEN + 2 * 4096) as u64).unwrap();
        assert!(Rings::map(file, true).is_err());
    }
}
