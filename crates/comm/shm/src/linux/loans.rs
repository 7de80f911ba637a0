//! The shared buffers that the two ends of a link know of each other.
//!
//! A buffer is *offered* the first time that it could be lent, and is copied until the peer has
//! mapped it. So a peer that cannot map it costs only speed.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use rustix::mm::ProtFlags;

use super::mapping::Mapping;
use super::ring::spoiled;

/// This end's buffers by their number, each with the packet that offered it.
#[derive(Default)]
pub(super) struct Offered(Vec<(Weak<OwnedFd>, u64)>);

impl Offered {
    pub(super) fn find(&self, file: &Arc<OwnedFd>) -> Option<(u8, u64)> {
        let number = self.0.iter().position(|(known, _)| known.as_ptr() == Arc::as_ptr(file))?;
        Some((number as u8, self.0[number].1))
    }

    /// The number of a buffer that was dropped, or a new one, unless all 256 are in use.
    pub(super) fn free_number(&self) -> Option<u8> {
        let dropped = self.0.iter().position(|(file, _)| file.strong_count() == 0);
        dropped.unwrap_or(self.0.len()).try_into().ok()
    }

    pub(super) fn insert(&mut self, number: u8, file: &Arc<OwnedFd>, packet: u64) {
        let entry = (Arc::downgrade(file), packet);
        match self.0.get_mut(usize::from(number)) {
            Some(dropped) => *dropped = entry,
            None => self.0.push(entry),
        }
    }
}

/// The peer's buffers by their number, mapped for reading only.
#[derive(Default)]
pub(super) struct Borrowed(Vec<Option<Mapping>>);

impl Borrowed {
    pub(super) fn map(&mut self, number: u8, file: OwnedFd) -> io::Result<()> {
        let number = usize::from(number);
        self.0.resize_with(self.0.len().max(number + 1), || None);
        self.0[number] = None;
        self.0[number] = Some(Mapping::new(file, ProtFlags::READ)?);
        Ok(())
    }

    pub(super) fn bytes(&self, number: u8, offset: usize, len: usize) -> io::Result<&[u8]> {
        let mapping = self.0.get(usize::from(number)).and_then(Option::as_ref);
        let holds = |mapping: &&Mapping| offset <= mapping.len() && len <= mapping.len() - offset;
        let mapping = mapping.filter(holds).ok_or_else(spoiled)?;
        // SAFETY: the bytes lie inside the mapping, and the lender leaves them alone until the loan
        // is returned. One that gives up sooner recalls it: the bytes are then only copied or added,
        // never used as an index or a length, and the result is thrown away.
        Ok(unsafe { std::slice::from_raw_parts(mapping.start().as_ptr().add(offset), len) })
    }
}
