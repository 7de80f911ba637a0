//! Buffers that save a copy on one host.

use burn_std::Element;
use burnring_core::CommResult;
use burnring_shm::SharedBuffer;

use crate::ProcessGroup;
use crate::call::Signature;

impl ProcessGroup {
    /// Allocates a [`SharedBuffer`] of `len` zeros. All ranks call it, with any lengths, and if one
    /// has no memory all get an error.
    ///
    /// In an all-reduce the buffer saves one of four copies. Short payloads are still copied. A
    /// rank lends each peer up to 256 buffers at a time, and copies any others, with a warning. A
    /// peer that comes to read the buffer after this rank's call has failed gets an error.
    #[track_caller]
    pub fn alloc<E: Element>(&self, len: usize) -> CommResult<SharedBuffer<E>> {
        self.call("alloc", |operation| {
            let buffer = operation.vet(SharedBuffer::new(len))?;
            operation.round(&Signature::default(), |backend, call| backend.barrier(call))?;
            Ok(buffer)
        })
    }
}
