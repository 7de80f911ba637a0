//! The memory that MPI works on.
//!
//! A collective cannot be cancelled, and MPI may use its buffers at any later time. So MPI never sees
//! the caller's memory, which is the caller's again after an abort. It gets copies of one piece at a
//! time, and those that it does not give back are never freed.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind};
use mpi::ffi;

use crate::runtime::call;

/// MPI moves data only while it is polled, so a wait begins to sleep only when it looks like a stall.
const YIELD_AFTER: Duration = Duration::from_micros(20);
const SLEEP_AFTER: Duration = Duration::from_millis(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

/// The buffers of one piece, and the requests that are under way on them.
#[derive(Default)]
pub(crate) struct Stage {
    /// Of `u64`, so that they are aligned for every element.
    input: Vec<u64>,
    output: Vec<u64>,
    requests: Vec<ffi::MPI_Request>,
}

// SAFETY: MPI runs at `MPI_THREAD_MULTIPLE`, so any thread may use a request.
unsafe impl Send for Stage {}

impl Stage {
    /// Lays `inputs` end to end, and makes room for `output_len` bytes. Returns where both begin,
    /// which holds until the requests that are then [started](Self::start) have ended.
    pub(crate) fn load<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>,
        output_len: usize,
    ) -> (*mut c_void, *mut c_void) {
        assert!(self.is_idle(), "MPI still uses this stage");
        let inputs = inputs.into_iter();
        let mut room = room(&mut self.input, inputs.clone().map(<[u8]>::len).sum());
        for input in inputs {
            room.split_off_mut(..input.len()).unwrap_or_default().copy_from_slice(input);
        }
        self::room(&mut self.output, output_len);
        (self.input.as_mut_ptr().cast(), self.output.as_mut_ptr().cast())
    }

    /// Keeps the request that `begin` makes.
    pub(crate) fn start(
        &mut self,
        begin: impl FnOnce(&mut ffi::MPI_Request) -> CommResult<()>,
    ) -> CommResult<()> {
        // SAFETY: This is a constant, which nothing writes.
        let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
        let outcome = begin(&mut request);
        // A call that failed may have begun all the same.
        self.requests.push(request);
        outcome
    }

    /// Waits for the requests, and returns the output. It gives up once `aborted` is set.
    pub(crate) fn finish(
        &mut self,
        timeout: Option<Duration>,
        aborted: &OnceLock<CommError>,
    ) -> CommResult<&[u8]> {
        let mut since = Instant::now();
        while let Some(request) = self.requests.last_mut() {
            let mut done = 0;
            // SAFETY: The request is MPI's own, and its buffers are still here.
            unsafe { call!(MPI_Test(request, &mut done, ffi::RSMPI_STATUS_IGNORE))? };
            if done != 0 {
                self.requests.pop();
                since = Instant::now();
            } else if let Some(cause) = aborted.get() {
                return Err(cause.clone());
            } else {
                pause(since.elapsed(), timeout)?;
            }
        }
        Ok(bytemuck::cast_slice(&self.output))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if !self.is_idle() {
            std::mem::forget([&mut self.input, &mut self.output].map(std::mem::take));
        }
    }
}

/// Never of no length, since MPI refuses two buffers at one address.
fn room(buffer: &mut Vec<u64>, len: usize) -> &mut [u8] {
    buffer.resize(buffer.len().max(len / 8 + 1), 0);
    bytemuck::cast_slice_mut(buffer)
}

fn pause(waited: Duration, timeout: Option<Duration>) -> CommResult<()> {
    if let Some(limit) = timeout.filter(|limit| waited >= *limit) {
        let message =
            format!("MPI made no progress for {limit:?}; BURNRING_TIMEOUT sets that time");
        return Err(CommError::new(ErrorKind::Timeout, message));
    }
    if waited >= SLEEP_AFTER {
        std::thread::sleep(LONGEST_SLEEP.min(waited / 1000));
    } else if waited >= YIELD_AFTER {
        std::thread::yield_now();
    }
    Ok(())
}
