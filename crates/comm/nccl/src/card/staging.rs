use std::ops::Range;
use std::ptr::null_mut;

use burnring_core::CommResult;
use cudarc::driver::sys::CUdeviceptr;

use super::{Card, cuda};

/// Pinned host memory, and as much on the card, through which host payloads pass in pieces.
pub(crate) struct Staging {
    card: &'static Card,
    host: *mut u8,
    device: CUdeviceptr,
}

// SAFETY: It owns both allocations, which belong to no thread.
unsafe impl Send for Staging {}

impl Staging {
    pub(crate) const LEN: usize = 8 << 20;

    pub(crate) fn new(card: &'static Card) -> CommResult<Self> {
        let _current = card.enter()?;
        let mut staging = Self { card, host: null_mut(), device: 0 };
        // SAFETY: The driver only writes the addresses, and the host's then has `LEN` bytes.
        unsafe {
            cuda!(card.driver, cuMemAlloc_v2(&mut staging.device, Self::LEN))?;
            cuda!(card.driver, cuMemAllocHost_v2((&raw mut staging.host).cast(), Self::LEN))?;
            staging.host.write_bytes(0, Self::LEN);
        }
        Ok(staging)
    }

    /// Where `range` lies on the host and on the card.
    pub(crate) fn part(&self, range: Range<usize>) -> (*mut [u8], CUdeviceptr) {
        assert!(range.start <= range.end && range.end <= Self::LEN, "{range:?} is not staged");
        let host = self.host.wrapping_add(range.start);
        (std::ptr::slice_from_raw_parts_mut(host, range.len()), self.device + range.start as u64)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _current = self.card.enter();
        // SAFETY: Each is ours if it was allocated, and whoever queued work on it has waited for that.
        unsafe {
            if !self.host.is_null() {
                (self.card.driver.cuMemFreeHost)(self.host.cast());
            }
            if self.device != 0 {
                (self.card.driver.cuMemFree_v2)(self.device);
            }
        }
    }
}
