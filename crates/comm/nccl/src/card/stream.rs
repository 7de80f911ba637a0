use std::ffi::c_void;
use std::ptr::null_mut;

use burnring_core::CommResult;
use cudarc::driver::sys::{CUdeviceptr, CUevent, CUevent_flags, CUstream, CUstream_flags};

use super::{Card, cuda};
use crate::bindings::Driver;

/// A stream that waits for no other, not even the default one, and that goes before computation.
pub(crate) struct Stream {
    card: &'static Card,
    raw: CUstream,
}

// SAFETY: The driver lets any threads use a stream, also at once.
unsafe impl Send for Stream {}
// SAFETY: As above.
unsafe impl Sync for Stream {}

impl Stream {
    pub(crate) fn new(card: &'static Card) -> CommResult<Self> {
        let (_current, mut raw) = (card.enter()?, null_mut());
        let (flags, urgent) = (CUstream_flags::CU_STREAM_NON_BLOCKING as u32, -1);
        // SAFETY: It only writes the handle, and clamps the priority to what the card has.
        unsafe { cuda!(card.driver, cuStreamCreateWithPriority(&mut raw, flags, urgent)) }?;
        Ok(Self { card, raw })
    }

    pub(crate) fn raw(&self) -> CUstream {
        self.raw
    }

    pub(crate) fn is_idle(&self) -> CommResult<bool> {
        let _current = self.card.enter()?;
        // SAFETY: The stream lives.
        Driver::is_done("cuStreamQuery", unsafe { (self.card.driver.cuStreamQuery)(self.raw) })
    }

    /// It never returns if NCCL's work on the stream is stuck and has not been aborted.
    pub(crate) fn wait(&self) -> CommResult<()> {
        let _current = self.card.enter()?;
        // SAFETY: The stream lives.
        unsafe { cuda!(self.card.driver, cuStreamSynchronize(self.raw)) }
    }

    /// Queues a copy to the card.
    ///
    /// # Safety
    ///
    /// Both sides have the length of `from`, and are left alone until the stream is idle.
    pub(crate) unsafe fn upload(&self, from: *const [u8], to: CUdeviceptr) -> CommResult<()> {
        if from.is_empty() {
            return Ok(());
        }
        let (_current, driver) = (self.card.enter()?, self.card.driver);
        // SAFETY: The caller vouches for both sides.
        unsafe { cuda!(driver, cuMemcpyHtoDAsync_v2(to, from.cast(), from.len(), self.raw)) }
    }

    /// Queues a copy from the card.
    ///
    /// # Safety
    ///
    /// Both sides have the length of `to`, and are left alone until the stream is idle.
    pub(crate) unsafe fn download(&self, from: CUdeviceptr, to: *mut [u8]) -> CommResult<()> {
        if to.is_empty() {
            return Ok(());
        }
        let (_current, driver) = (self.card.enter()?, self.card.driver);
        // SAFETY: The caller vouches for both sides.
        unsafe { cuda!(driver, cuMemcpyDtoHAsync_v2(to.cast(), from, to.len(), self.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _current = self.card.enter();
        // SAFETY: The stream is ours, and the driver lets queued work finish.
        unsafe { (self.card.driver.cuStreamDestroy_v2)(self.raw) };
    }
}

/// A place in the queue of someone else's stream.
pub(crate) struct Event {
    pub(crate) card: &'static Card,
    raw: CUevent,
}

// SAFETY: The driver lets any thread use an event.
unsafe impl Send for Event {}

impl Event {
    /// Marks the end of the work that `stream` has now.
    ///
    /// # Safety
    ///
    /// `stream` is a living stream, or one of the default ones.
    pub(crate) unsafe fn record(card: &'static Card, stream: *mut c_void) -> CommResult<Self> {
        let (_current, mut raw) = (card.enter()?, null_mut());
        let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: It only writes the handle.
        unsafe { cuda!(card.driver, cuEventCreate(&mut raw, flags)) }?;
        let event = Self { card, raw };
        // SAFETY: The caller vouches for the stream, and the driver checks that it is this card's.
        unsafe { cuda!(card.driver, cuEventRecord(raw, stream.cast())) }?;
        Ok(event)
    }

    pub(crate) fn is_reached(&self) -> CommResult<bool> {
        let _current = self.card.enter()?;
        // SAFETY: The event lives.
        Driver::is_done("cuEventQuery", unsafe { (self.card.driver.cuEventQuery)(self.raw) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _current = self.card.enter();
        // SAFETY: The event is ours, and the driver frees it once it is reached.
        unsafe { (self.card.driver.cuEventDestroy_v2)(self.raw) };
    }
}
