//! Memory that burnring allocates for itself. Freeing it waits for all work on the card.

#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::atomic::AtomicU32;

use burnring_core::CommResult;
use cudarc::driver::sys::CUdeviceptr;

use crate::context::{Context, cuda};

/// Memory on a card.
pub struct Allocation {
    context: &'static Context,
    address: CUdeviceptr,
}

impl Allocation {
    /// Allocates `len` bytes, which are not initialised.
    pub fn new(context: &'static Context, len: usize) -> CommResult<Self> {
        let (_current, mut address) = (context.enter()?, 0);
        // SAFETY: The driver only writes the address.
        unsafe { cuda!(context.driver, cuMemAlloc_v2(&mut address, len)) }?;
        Ok(Self { context, address })
    }

    /// Where it starts.
    pub fn address(&self) -> CUdeviceptr {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: It is ours, and whoever queued work on it has waited for that.
        unsafe { (self.context.driver.cuMemFree_v2)(self.address) };
    }
}

/// Host memory that a card reaches too, at the same address.
pub struct Pinned {
    context: &'static Context,
    bytes: *mut [u8],
}

// SAFETY: It owns the memory, which belongs to no thread.
unsafe impl Send for Pinned {}
// SAFETY: A shared reference gives only raw pointers and atomics.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Allocates `len` zeros.
    pub fn new(context: &'static Context, len: usize) -> CommResult<Self> {
        let (_current, mut start) = (context.enter()?, null_mut::<u8>());
        // SAFETY: The driver only writes the address, which then has `len` bytes.
        unsafe {
            cuda!(context.driver, cuMemAllocHost_v2((&raw mut start).cast(), len))?;
            start.write_bytes(0, len);
        }
        Ok(Self { context, bytes: std::ptr::slice_from_raw_parts_mut(start, len) })
    }

    /// The first `len` bytes, which the host must leave alone while the card works on them.
    pub fn prefix(&self, len: usize) -> *mut [u8] {
        assert!(len <= self.bytes.len(), "{len} bytes are not pinned");
        std::ptr::slice_from_raw_parts_mut(self.bytes.cast(), len)
    }

    /// A word through which the host and the card tell each other something with no call of the driver.
    pub fn word(&self, index: usize) -> &AtomicU32 {
        let words = self.prefix((index + 1) * size_of::<u32>()).cast::<u32>();
        // SAFETY: It lies in the memory, which is initialised and starts on a page.
        unsafe { AtomicU32::from_ptr(words.add(index)) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: It is ours, and whoever queued work on it has waited for that.
        unsafe { (self.context.driver.cuMemFreeHost)(self.bytes.cast()) };
    }
}
