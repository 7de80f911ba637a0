//! The memory of this process's shared buffers, and the way from an address to its file.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::{Arc, PoisonError, RwLock};

use rustix::fs::{self, FallocateFlags};
use rustix::mm::ProtFlags;

use super::mapping::{Mapping, create_file};

/// The length and the file of each region, by its address.
static REGIONS: RwLock<BTreeMap<usize, (usize, Arc<OwnedFd>)>> = RwLock::new(BTreeMap::new());

pub(crate) struct Region(Mapping);

impl Region {
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        let file = create_file("burnring-buffer", len)?;
        let mapping = Mapping::new(&file, ProtFlags::READ | ProtFlags::WRITE)?;
        let mut regions = REGIONS.write().unwrap_or_else(PoisonError::into_inner);
        regions.insert(mapping.start().addr().get(), (len, Arc::new(file)));
        Ok(Self(mapping))
    }

    pub(crate) fn start(&self) -> NonNull<u8> {
        self.0.start()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let address = self.start().addr().get();
        let entry = REGIONS.write().unwrap_or_else(PoisonError::into_inner).remove(&address);
        if let Some((_, file)) = entry {
            // Peers may keep the file mapped for long, which must not keep its pages.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fs::fallocate(&*file, flags, 0, self.0.len() as u64);
        }
    }
}

/// The file of the region that holds all of `bytes`, and where they start in it.
pub(super) fn find(bytes: &[u8]) -> Option<(Arc<OwnedFd>, usize)> {
    let address = bytes.as_ptr().addr();
    let regions = REGIONS.read().unwrap_or_else(PoisonError::into_inner);
    let (start, (len, file)) = regions.range(..=address).next_back()?;
    (address - start + bytes.len() <= *len).then(|| (file.clone(), address - start))
}
