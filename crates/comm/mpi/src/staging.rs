//! The memory that MPI works on.
//!
//! A collective cannot be cancelled, and MPI may use its buffers at any later time. So MPI never sees
//! the caller's memory, which is the caller's again after an abort. It gets copies of one piece at a
//! time, and those that it does not give back are never freed.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind};
use mpi::ffi;

use crate::runtime::call;

/// MPI moves data only while it is polled, so a wait begins to sleep only when it looks like a stall.
const YIELD_AFTER: Duration = Duration::from_micros(500);
const SLEEP_AFTER: Duration = Duration::from_millis(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(5);

const CACHE_LINE: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// The buffers of one piece, and the requests that are under way on them.
#[derive(Default)]
pub(crate) struct Stage {
    /// The input, and then the output.
    memory: Memory,
    output_start: usize,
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
        // Never 0, since MPI refuses two buffers at one address.
        let input_len = inputs.clone().map(<[u8]>::len).sum::<usize>().max(1);
        self.output_start = input_len.next_multiple_of(CACHE_LINE);
        self.memory.reserve(self.output_start + output_len);
        let mut room = self.memory.bytes();
        for input in inputs {
            room.split_off_mut(..input.len()).unwrap_or_default().copy_from_slice(input);
        }
        let start = self.memory.bytes().as_mut_ptr();
        (start.cast(), start.wrapping_add(self.output_start).cast())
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
        Ok(&self.memory.bytes()[self.output_start..])
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        if !self.is_idle() {
            std::mem::forget(std::mem::take(&mut self.memory));
        }
    }
}

/// Bytes that are aligned for every element. Long ones lie on huge pages, since MPI has the kernel
/// pin each page that it copies between processes.
#[derive(Default)]
struct Memory {
    allocation: Vec<u8>,
    used: Range<usize>,
}

impl Memory {
    /// Makes it at least `len` long. What it held may be lost.
    fn reserve(&mut self, len: usize) {
        if len <= self.used.len() {
            return;
        }
        let unit = if len < HUGE_PAGE / 16 { CACHE_LINE } else { HUGE_PAGE };
        let len = len.next_multiple_of(unit);
        self.allocation = vec![0; len + unit];
        let start = self.allocation.as_ptr().addr().wrapping_neg() % unit;
        self.used = start..start + len;
        #[cfg(target_os = "linux")]
        if unit == HUGE_PAGE {
            // Pages that the allocator has used before would stay small.
            for advice in [libc::MADV_HUGEPAGE, libc::MADV_DONTNEED] {
                // SAFETY: These are whole pages of this allocation, which read as zeros afterwards too.
                unsafe { libc::madvise(self.bytes().as_mut_ptr().cast(), len, advice) };
            }
        }
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.allocation[self.used.clone()]
    }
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
