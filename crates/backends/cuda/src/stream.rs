//! Streams, and the events that order them.

#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use burnring_core::{CommError, CommResult, ErrorKind, Event};
use cudarc::driver::sys::{CUdeviceptr, CUevent, CUevent_flags, CUstream, CUstream_flags};

use crate::context::{Context, cuda};
use crate::driver::Driver;

/// A stream that waits for no other, not even the default one, and that goes before computation.
pub struct Stream {
    pub(crate) context: &'static Context,
    raw: CUstream,
}

// SAFETY: The driver lets any threads use a stream, also at once.
unsafe impl Send for Stream {}
// SAFETY: As above.
unsafe impl Sync for Stream {}

impl Stream {
    /// Makes one on the card of `context`.
    pub fn new(context: &'static Context) -> CommResult<Self> {
        let (_current, mut raw) = (context.enter()?, null_mut());
        let (flags, urgent) = (CUstream_flags::CU_STREAM_NON_BLOCKING as u32, -1);
        // SAFETY: It only writes the handle, and clamps the priority to what the card has.
        unsafe { cuda!(context.driver, cuStreamCreateWithPriority(&mut raw, flags, urgent)) }?;
        Ok(Self { context, raw })
    }

    /// The driver's handle.
    pub fn raw(&self) -> CUstream {
        self.raw
    }

    /// Marks the end of the work that it has now.
    pub fn record(&self) -> CommResult<Arc<dyn Event>> {
        // SAFETY: The stream lives.
        unsafe { CudaEvent::record(self.context, self.raw) }
    }

    /// Makes its later work wait for `event`.
    pub fn wait_event(&self, event: &dyn Event) -> CommResult<()> {
        // SAFETY: The stream lives.
        unsafe { CudaEvent::make_wait(self.context, self.raw, event) }
    }

    /// Queues a store of `value`.
    ///
    /// # Safety
    ///
    /// `word` is in pinned memory, which lives until the stream is idle.
    pub unsafe fn write(&self, word: &AtomicU32, value: u32) -> CommResult<()> {
        let (_current, address) = (self.context.enter()?, word.as_ptr() as CUdeviceptr);
        // SAFETY: The caller vouches for the word.
        unsafe { cuda!(self.context.driver, cuStreamWriteValue32_v2(self.raw, address, value, 0)) }
    }

    /// It never returns if NCCL's work on the stream is stuck and has not been aborted.
    pub fn wait(&self) -> CommResult<()> {
        let _current = self.context.enter()?;
        // SAFETY: The stream lives.
        unsafe { cuda!(self.context.driver, cuStreamSynchronize(self.raw)) }
    }

    /// Queues a copy to the card.
    ///
    /// # Safety
    ///
    /// Both sides have the length of `from`, and are left alone until the stream is idle.
    pub unsafe fn upload(&self, from: *const [u8], to: CUdeviceptr) -> CommResult<()> {
        let (_current, driver) = (self.context.enter()?, self.context.driver);
        // SAFETY: The caller vouches for both sides.
        unsafe { cuda!(driver, cuMemcpyHtoDAsync_v2(to, from.cast(), from.len(), self.raw)) }
    }

    /// Queues a copy from the card.
    ///
    /// # Safety
    ///
    /// Both sides have the length of `to`, and are left alone until the stream is idle.
    pub unsafe fn download(&self, from: CUdeviceptr, to: *mut [u8]) -> CommResult<()> {
        let (_current, driver) = (self.context.enter()?, self.context.driver);
        // SAFETY: The caller vouches for both sides.
        unsafe { cuda!(driver, cuMemcpyDtoHAsync_v2(to.cast(), from, to.len(), self.raw)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: The stream is ours, and the driver lets queued work finish.
        unsafe { (self.context.driver.cuStreamDestroy_v2)(self.raw) };
    }
}

/// A place in the queue of any stream.
pub struct CudaEvent {
    context: &'static Context,
    raw: CUevent,
}

// SAFETY: The driver lets any threads use an event, also at once.
unsafe impl Send for CudaEvent {}
// SAFETY: As above.
unsafe impl Sync for CudaEvent {}

impl CudaEvent {
    /// Marks the end of the work that `stream` has now.
    ///
    /// # Safety
    ///
    /// `stream` is a living stream, or one of the default ones.
    pub unsafe fn record(
        context: &'static Context,
        stream: CUstream,
    ) -> CommResult<Arc<dyn Event>> {
        // A stream that still waits for a spare one goes on waiting for its earlier place.
        let spare = context.spare_events.lock().pop();
        let (_current, mut raw) = (context.enter()?, spare.unwrap_or(null_mut()));
        if spare.is_none() {
            let flags = CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
            // SAFETY: It only writes the handle.
            unsafe { cuda!(context.driver, cuEventCreate(&mut raw, flags)) }?;
        }
        let event = Arc::new(Self { context, raw });
        // SAFETY: The caller vouches for the stream, and the driver checks that it is this card's.
        unsafe { cuda!(context.driver, cuEventRecord(raw, stream)) }?;
        Ok(event)
    }

    /// Makes the later work of `stream` wait for `event`.
    ///
    /// # Safety
    ///
    /// As for [`record`](Self::record).
    pub unsafe fn make_wait(
        context: &Context,
        stream: CUstream,
        event: &dyn Event,
    ) -> CommResult<()> {
        let foreign = || CommError::new(ErrorKind::InvalidCall, "the event is not one of CUDA's");
        let event = (event as &dyn Any).downcast_ref::<Self>().ok_or_else(foreign)?;
        let _current = context.enter()?;
        // SAFETY: The caller vouches for the stream, and the event lives.
        unsafe { cuda!(context.driver, cuStreamWaitEvent(stream, event.raw, 0)) }
    }
}

impl Event for CudaEvent {
    fn is_reached(&self) -> CommResult<bool> {
        let _current = self.context.enter()?;
        // SAFETY: The event lives.
        Driver::is_done("cuEventQuery", unsafe { (self.context.driver.cuEventQuery)(self.raw) })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        self.context.spare_events.lock().push(self.raw);
    }
}
