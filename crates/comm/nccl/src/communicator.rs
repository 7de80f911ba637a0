//! One NCCL communicator that never blocks, with its own stream and staging memory.
//!
//! Between calls its stream is idle. A call that fails aborts the communicator before it returns, so
//! the thread that aborts is never one of two inside NCCL.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::mpsc;
use std::time::Duration;

use burn_std::DType;
use burnring_core::{CommError, CommResult, DeviceBuffer, ErrorKind, Rank, WorldSize, warn};
use cudarc::driver::sys::CUdeviceptr;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclUniqueId};

use crate::CudaBuffer;
use crate::bindings::{Config, Nccl};
use crate::card::{Card, Division, Staging, Stream};
use crate::step::{Arithmetic, Step};
use crate::watch::Watch;

/// How long an abort may take. `ncclCommAbort` blocks, and on a wedged card for ever.
pub(crate) const ABORT_LIMIT: Duration = Duration::from_secs(10);

/// What the members of a communicator find each other by.
pub(crate) type Address = [u8; size_of::<ncclUniqueId>()];

pub(crate) struct Communicator {
    /// `None` once it is aborted.
    live: Option<Live>,
    /// Whether the card may still be at work on the last call, because the abort did not end.
    is_wedged: bool,
}

struct Live {
    nccl: &'static Nccl,
    card: &'static Card,
    raw: ncclComm_t,
    rank: Rank,
    size: WorldSize,
    stream: Stream,
    staging: Staging,
}

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Live {}

impl Communicator {
    /// Makes NCCL listen for the members of a new communicator. One of them calls it.
    pub(crate) fn listen(card: &Card) -> CommResult<Address> {
        let (nccl, _current) = (Nccl::get()?, card.enter()?);
        let mut id = ncclUniqueId { internal: [0; _] };
        // SAFETY: It only writes the id.
        nccl.check("ncclGetUniqueId", unsafe { (nccl.ncclGetUniqueId)(&mut id) })?;
        Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]))
    }

    /// Joins the communicator at `address`. Gives up as soon as `check` fails.
    pub(crate) fn connect(
        card: &'static Card,
        address: Address,
        (rank, size): (Rank, WorldSize),
        watch: Watch,
        check: impl Fn() -> CommResult<()>,
    ) -> CommResult<Self> {
        let (nccl, stream, staging) = (Nccl::get()?, Stream::new(card)?, Staging::new(card)?);
        let live = Live { nccl, card, raw: null_mut(), rank, size, stream, staging };
        let mut communicator = Self { live: Some(live), is_wedged: false };
        communicator.attempt(watch, |live| {
            let id = ncclUniqueId { internal: address.map(|byte| byte as _) };
            let mut config = Config::NON_BLOCKING;
            let (raw, config) = (&raw mut live.raw, (&raw mut config).cast());
            // SAFETY: NCCL has copied the id, and as much of the config as its size says, on return.
            let code =
                unsafe { (nccl.ncclCommInitRankConfig)(raw, size as _, id, rank as _, config) };
            nccl.check("ncclCommInitRankConfig", code)?;
            let name = "NCCL's start-up";
            watch.until(name, || check().and_then(|()| live.is_ready(name)))
        })?;
        Ok(communicator)
    }

    /// The host's side of the staging memory.
    pub(crate) fn staging(&mut self) -> CommResult<&mut [u8]> {
        let (host, _) = self.live.as_ref().ok_or_else(aborted)?.staging.part(0..Staging::LEN);
        // SAFETY: It is initialised, and the stream is idle for as long as `self` is borrowed.
        Ok(unsafe { &mut *host })
    }

    /// Runs `step` on the first `len` bytes of the staging memory. Of these, `input` goes to the card
    /// before it and `output` comes back after it.
    pub(crate) fn run_staged(
        &mut self,
        step: Step,
        len: usize,
        [input, output]: [Range<usize>; 2],
        watch: Watch,
    ) -> CommResult<()> {
        self.attempt(watch, |live| {
            let [(_, region), input, output] =
                [0..len, input, output].map(|range| live.staging.part(range));
            // SAFETY: All lie in the staging memory, which is neither lent nor freed until the stream
            // is idle again.
            unsafe {
                live.stream.upload(input.0, input.1)?;
                live.launch(step, region, len, watch)?;
                live.stream.download(output.1, output.0)?;
            }
            live.finish(step, watch)
        })
    }

    /// Reduces a `buffer` of this communicator's card where it is. With a `mean_in` that dtype,
    /// `arithmetic` is its sum, and the result is divided by the number of ranks.
    pub(crate) fn all_reduce(
        &mut self,
        buffer: &mut CudaBuffer,
        arithmetic: Arithmetic,
        mean_in: Option<DType>,
        watch: Watch,
    ) -> CommResult<()> {
        let (step, dtype) = (Step::AllReduce(arithmetic), buffer.dtype());
        let (address, len) = buffer.region();
        // SAFETY: The buffer has sole use of its region, and is borrowed until the stream is idle. If
        // that never comes, it is made to keep the region for ever.
        let result = self.attempt(watch, |live| unsafe {
            match mean_in {
                Some(wide) => live.average(step, [dtype, wide], address, len, watch),
                None => live.launch(step, address, len, watch),
            }?;
            live.finish(step, watch)
        });
        if self.is_wedged {
            buffer.never_release();
        }
        result
    }

    /// Stops what the communicator has on the card, and frees it. It waits for no other rank.
    pub(crate) fn abort(&mut self) {
        // If the thread does not start, nothing may be freed.
        let Some(live) = self.live.take().map(ManuallyDrop::new) else { return };
        let (index, (report, done)) = (live.card.index, mpsc::channel());
        let abort = move || {
            ManuallyDrop::into_inner(live).abort();
            let _ = report.send(());
        };
        let _detached = std::thread::Builder::new().name("burnring-abort".into()).spawn(abort);
        self.is_wedged = done.recv_timeout(ABORT_LIMIT).is_err();
        if self.is_wedged {
            warn(format_args!(
                "NCCL has not stopped on card {index} {ABORT_LIMIT:?} after an abort, and may \
                 still write to the buffer of its last call"
            ));
        }
    }

    fn attempt(
        &mut self,
        watch: Watch,
        work: impl FnOnce(&mut Live) -> CommResult<()>,
    ) -> CommResult<()> {
        let live = self.live.as_mut().ok_or_else(aborted)?;
        let current = watch.check().and_then(|()| live.card.enter());
        current.and_then(|_current| work(live)).inspect_err(|_| self.abort())
    }
}

/// `ncclCommDestroy` would wait for the other ranks of the host to call it too.
impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}

impl Live {
    /// Returns once `step` is on the stream. Until then nothing else may be put there.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `region` are on this card, and are left alone until the stream is idle.
    unsafe fn launch(
        &self,
        step: Step,
        region: CUdeviceptr,
        len: usize,
        watch: Watch,
    ) -> CommResult<()> {
        let Self { nccl, raw, .. } = *self;
        let (stream, bytes) = (self.stream.raw().cast(), ncclDataType_t::ncclUint8);
        let at = |offset: usize| (region as usize + offset) as *mut c_void;
        let (all, block) = (at(0), len / self.size);
        let own = at(self.rank * block);
        // SAFETY: Every block lies in the region, at the place that NCCL asks of calls in place.
        let code = unsafe {
            match step {
                Step::AllReduce(Arithmetic { dtype, op, width }) => {
                    (nccl.ncclAllReduce)(all, all, len / width, dtype, op, raw, stream)
                }
                Step::Reduce(Arithmetic { dtype, op, width }, root) => {
                    (nccl.ncclReduce)(all, all, len / width, dtype, op, root as _, raw, stream)
                }
                Step::Broadcast(root) => {
                    (nccl.ncclBroadcast)(all, all, len, bytes, root as _, raw, stream)
                }
                Step::AllGather => (nccl.ncclAllGather)(own, all, block, bytes, raw, stream),
                Step::ReduceScatter(Arithmetic { dtype, op, width }) => {
                    (nccl.ncclReduceScatter)(all, own, block / width, dtype, op, raw, stream)
                }
                Step::Exchange { sends, receives } => {
                    assert!(sends.iter().chain(receives).all(|(_, part)| part.end <= len));
                    nccl.check("ncclGroupStart", (nccl.ncclGroupStart)())?;
                    let sends = sends.iter().map(|(peer, part)| {
                        (nccl.ncclSend)(at(part.start), part.len(), bytes, *peer as _, raw, stream)
                    });
                    let receives = receives.iter().map(|(peer, part)| {
                        (nccl.ncclRecv)(at(part.start), part.len(), bytes, *peer as _, raw, stream)
                    });
                    let mut codes = sends.chain(receives);
                    let queued = codes.try_for_each(|code| nccl.check(name(step), code).map(drop));
                    // Even after an error, or this thread's later calls would join the open group.
                    let code = (nccl.ncclGroupEnd)();
                    queued.map(|()| code)?
                }
            }
        };
        if nccl.check(name(step), code)? {
            return Ok(());
        }
        watch.until(name(step), || self.is_ready(name(step)))
    }

    /// Queues a mean of `dtype`, of which `sum` adds the elements as `wide` ones.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    unsafe fn average(
        &self,
        sum: Step,
        [dtype, wide]: [DType; 2],
        region: CUdeviceptr,
        len: usize,
        watch: Watch,
    ) -> CommResult<()> {
        let (count, ranks) = (len / dtype.size(), self.size as u32);
        let divide = Division::load(self.card, wide, dtype)?;
        if wide == dtype {
            // SAFETY: The caller vouches for the region.
            return unsafe {
                self.launch(sum, region, len, watch)?;
                divide.queue(&self.stream, [region; 2], count, ranks)
            };
        }
        let (widen, most) = (Division::load(self.card, dtype, wide)?, Staging::LEN / wide.size());
        (0..count).step_by(most).try_for_each(|start| {
            let (piece, count) = (region + (start * dtype.size()) as u64, most.min(count - start));
            let (_, widened) = self.staging.part(0..count * wide.size());
            // SAFETY: The piece lies in the region, and the stream is done with the staging memory of
            // one piece before it starts on the next.
            unsafe {
                widen.queue(&self.stream, [piece, widened], count, 1)?;
                self.launch(sum, widened, count * wide.size(), watch)?;
                divide.queue(&self.stream, [widened, piece], count, ranks)
            }
        })
    }

    /// After an error the stream may never become idle, or may do so with the work undone.
    fn finish(&self, step: Step, watch: Watch) -> CommResult<()> {
        watch.until(name(step), || Ok(self.stream.is_idle()? & self.is_ready(name(step))?))
    }

    /// Whether NCCL has done what it was doing in the background. Fails with any error it has met.
    fn is_ready(&self, attempt: &str) -> CommResult<bool> {
        let mut state: c_int = 0;
        // SAFETY: The communicator lives, and NCCL's enums are ints.
        let code = unsafe { (self.nccl.ncclCommGetAsyncError)(self.raw, (&raw mut state).cast()) };
        self.nccl.check(attempt, code)?;
        self.nccl.check(attempt, state)
    }

    fn abort(self) {
        let _current = self.card.enter();
        // SAFETY: No other thread has the communicator, and it is not used again. NCCL accepts null.
        unsafe { (self.nccl.ncclCommAbort)(self.raw) };
        // Copies may follow the aborted work. After an error the card runs nothing any more.
        let _ = self.stream.wait();
    }
}

fn name(step: Step) -> &'static str {
    match step {
        Step::AllReduce(_) => "ncclAllReduce",
        Step::Reduce(..) => "ncclReduce",
        Step::Broadcast(_) => "ncclBroadcast",
        Step::AllGather => "ncclAllGather",
        Step::ReduceScatter(_) => "ncclReduceScatter",
        Step::Exchange { .. } => "ncclSend and ncclRecv",
    }
}

fn aborted() -> CommError {
    CommError::new(ErrorKind::Aborted, "the NCCL communicator has been aborted")
}
