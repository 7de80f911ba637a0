//! Memory that the other ranks of a host read in place.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use burnring_core::{CommError, CommResult, ErrorKind};
use bytemuck::Zeroable;

use crate::alignment::ALIGNMENT;

/// A slice of elements that the ranks of this host can read where it lies.
///
/// Pass it, or any part of it, to a collective on slices. In a long call that saves one of the two copies through
/// shared memory, from the second call on, where their cores share a cache. Other ranks never write to
/// it, and they read it only during a call. They need not use such a buffer themselves.
///
/// It starts as zeros. Its address and its memory are multiples of 64 KiB, and it holds one file
/// descriptor. Where there is no shared memory, it is ordinary memory.
pub struct SharedBuffer<E> {
    start: NonNull<E>,
    len: usize,
    _memory: Memory,
}

// SAFETY: the buffer owns its elements, as a `Box<[E]>` does.
unsafe impl<E: Send> Send for SharedBuffer<E> {}
// SAFETY: as above.
unsafe impl<E: Sync> Sync for SharedBuffer<E> {}

enum Memory {
    #[cfg(target_os = "linux")]
    Shared(crate::linux::Region),
    Private(NonNull<u8>, Layout),
}

impl<E: Zeroable + Copy> SharedBuffer<E> {
    /// Allocates `len` elements, without waiting for any other rank.
    pub fn new(len: usize) -> CommResult<Self> {
        const { assert!(align_of::<E>() <= ALIGNMENT) };
        let layout = (len.checked_mul(size_of::<E>()))
            .and_then(|size| Layout::from_size_align(size.max(1), ALIGNMENT).ok());
        let memory = layout.and_then(|layout| Memory::new(layout.pad_to_align()));
        let Some(memory) = memory else {
            let size = size_of::<E>();
            let message = format!("there is no memory for {len} elements of {size} bytes");
            return Err(CommError::new(ErrorKind::Limit, message));
        };
        Ok(Self { start: memory.start().cast(), len, _memory: memory })
    }
}

impl Memory {
    fn new(layout: Layout) -> Option<Self> {
        #[cfg(target_os = "linux")]
        match crate::linux::Region::new(layout.size()) {
            Ok(region) => return Some(Self::Shared(region)),
            Err(error) if error.kind() == std::io::ErrorKind::OutOfMemory => return None,
            Err(error) => burnring_core::warn(format_args!(
                "a SharedBuffer cannot be shared, so collectives will copy it: {error}"
            )),
        }
        // SAFETY: the layout's size is not zero.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        NonNull::new(start).map(|start| Self::Private(start, layout))
    }

    fn start(&self) -> NonNull<u8> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Shared(region) => region.start(),
            Self::Private(start, _) => *start,
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        match *self {
            #[cfg(target_os = "linux")]
            Self::Shared(_) => {}
            // SAFETY: `new` allocated this with the same layout.
            Self::Private(start, layout) => unsafe { alloc::dealloc(start.as_ptr(), layout) },
        }
    }
}

impl<E> Deref for SharedBuffer<E> {
    type Target = [E];

    fn deref(&self) -> &[E] {
        // SAFETY: the memory is aligned, holds `len` elements that began as valid zeros, and lives as
        // long as `self`. Other processes map it for reading only.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl<E> DerefMut for SharedBuffer<E> {
    fn deref_mut(&mut self) -> &mut [E] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl<E> AsRef<[E]> for SharedBuffer<E> {
    fn as_ref(&self) -> &[E] {
        self
    }
}

impl<E> AsMut<[E]> for SharedBuffer<E> {
    fn as_mut(&mut self) -> &mut [E] {
        self
    }
}

impl<E> fmt::Debug for SharedBuffer<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_aligned_and_starts_as_zeros() {
        for len in [0, 1, 100_000] {
            let buffer = SharedBuffer::<u32>::new(len).unwrap();
            assert_eq!(buffer.as_ptr().addr() % ALIGNMENT, 0);
            assert_eq!(*buffer, vec![0; len]);
        }
    }

    #[test]
    fn more_than_the_machine_has_is_refused() {
        for len in [1 << 48, usize::MAX / 4, usize::MAX] {
            assert_eq!(SharedBuffer::<u32>::new(len).unwrap_err().kind(), ErrorKind::Limit);
        }
    }
}
