//! A card's memory, which has addresses of its own.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// What is read where nothing has been written, or where the memory has been freed.
pub(super) const GARBAGE: u8 = 0xa5;

pub(super) type Bytes = Arc<Mutex<Vec<u8>>>;

#[derive(Default)]
pub(super) struct Memory {
    /// By address, and the address of the next.
    allocations: Mutex<(BTreeMap<u64, Bytes>, u64)>,
}

/// It is freed when it is dropped. Work on the framework's own stream holds the `bytes` themselves,
/// since that stream's order protects it.
pub(super) struct Allocation {
    memory: Weak<Memory>,
    pub(super) address: u64,
    pub(super) bytes: Bytes,
}

impl Memory {
    pub(super) fn allocate(self: &Arc<Self>, len: usize) -> Arc<Allocation> {
        let (allocations, end) = &mut *self.allocations.lock();
        // With a gap, so that nothing runs on into a neighbour.
        let address = (*end + 1).next_multiple_of(256);
        *end = address + len as u64;
        let bytes = Arc::new(Mutex::new(vec![GARBAGE; len]));
        allocations.insert(address, bytes.clone());
        Arc::new(Allocation { memory: Arc::downgrade(self), address, bytes })
    }

    /// Lends the bytes at `addresses`, or garbage if they are not allocated.
    pub(super) fn with<T>(&self, addresses: Range<u64>, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let len = (addresses.end - addresses.start) as usize;
        let allocations = self.allocations.lock();
        let found = allocations.0.range(..=addresses.start).next_back();
        let found = found.map(|(start, bytes)| ((addresses.start - start) as usize, bytes.clone()));
        drop(allocations);
        match found.as_ref().map(|(offset, bytes)| (*offset, bytes.lock())) {
            Some((offset, mut bytes)) if offset + len <= bytes.len() => {
                work(&mut bytes[offset..][..len])
            }
            _ => work(&mut vec![GARBAGE; len]),
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.memory
            .upgrade()
            .inspect(|memory| drop(memory.allocations.lock().0.remove(&self.address)));
    }
}
