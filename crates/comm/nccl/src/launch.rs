//! NCCL's calls for each kind of work.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use burn_std::DType;
use burnring_core::{
    CardBuffer, CommError, CommResult, ErrorKind, Rank, ReduceOp, Work, WorldSize,
};
use burnring_cuda::{Allocation, Stream};
use cudarc::nccl::sys::ncclDataType_t::ncclUint8;

use crate::arithmetic::Arithmetic;
use crate::bindings::is_error;
use crate::communicator::Communicator;

/// The size of the memory in which a mean of f16 is summed as f32.
pub(crate) const SCRATCH_LEN: usize = 8 << 20;

/// Puts work on a communicator's stream.
pub(crate) struct Launcher<'a> {
    pub(crate) communicator: &'a Communicator,
    pub(crate) stream: &'a Stream,
    pub(crate) scratch: &'a Allocation,
    pub(crate) rank: Rank,
    pub(crate) size: WorldSize,
    /// Ends the wait for a launch.
    pub(crate) check: &'a dyn Fn() -> CommResult<()>,
}

/// Who gets the result of a reduction.
#[derive(Clone, Copy)]
pub(crate) enum Receivers {
    All,
    Root(Rank),
    /// Each rank gets that of its own block.
    Owners,
}

impl Launcher<'_> {
    /// # Safety
    ///
    /// The buffers of `work` are on this card and have the lengths that it asks for, and they are held
    /// until the stream has run it.
    pub(crate) unsafe fn enqueue(&self, work: &Work) -> CommResult<()> {
        let stream = self.stream.raw().cast();
        // SAFETY: The caller vouches for the buffers, and no count goes beyond one.
        unsafe {
            match *work {
                Work::Reduce { ref input, ref output, dtype, op, root } => {
                    let (count, to) = (
                        input.byte_len() / dtype.size(),
                        root.map_or(Receivers::All, Receivers::Root),
                    );
                    self.reduce([input.address(), output.address()], count, (dtype, op), to)
                }
                Work::ReduceScatter { ref input, ref output, dtype, op } => {
                    let count = output.byte_len() / dtype.size();
                    self.reduce(
                        [input.address(), output.address()],
                        count,
                        (dtype, op),
                        Receivers::Owners,
                    )
                }
                Work::Broadcast { ref data, root } => {
                    self.communicator.launch("ncclBroadcast", self.check, |nccl, comm| {
                        let (at, len) = (pointer(data), data.byte_len());
                        (nccl.ncclBroadcast)(at, at, len, ncclUint8, root as _, comm, stream)
                    })
                }
                Work::AllGather { ref input, ref output } => {
                    self.communicator.launch("ncclAllGather", self.check, |nccl, comm| {
                        let (from, to, len) = (pointer(input), pointer(output), input.byte_len());
                        (nccl.ncclAllGather)(from, to, len, ncclUint8, comm, stream)
                    })
                }
                Work::AllToAll { ref inputs, ref outputs } => self.exchange(inputs, outputs),
            }
        }
    }

    /// Reduces `count` elements, or for [`Receivers::Owners`] that many for each rank.
    ///
    /// # Safety
    ///
    /// `from` has those elements on this card. On a receiver `to` has room for `count`, and is `from` or
    /// lies apart. Both are held until the stream has run this.
    pub(crate) unsafe fn reduce(
        &self,
        [from, to]: [u64; 2],
        count: usize,
        (dtype, op): (DType, ReduceOp),
        receivers: Receivers,
    ) -> CommResult<()> {
        if (dtype, op) == (DType::F16, ReduceOp::Mean) {
            // SAFETY: The same contract.
            return unsafe { self.mean_of_halves([from, to], count, receivers) };
        }
        let Arithmetic { element, combine } = Arithmetic::new(dtype, op).ok_or_else(|| {
            CommError::new(ErrorKind::InvalidCall, format!("NCCL has no such {op}"))
        })?;
        let (input, output, stream) =
            (from as *const c_void, to as *mut c_void, self.stream.raw().cast());
        let name = match receivers {
            Receivers::All => "ncclAllReduce",
            Receivers::Root(_) => "ncclReduce",
            Receivers::Owners => "ncclReduceScatter",
        };
        // SAFETY: The caller vouches for the memory. NCCL leaves the output of a reduce alone off its root.
        self.communicator.launch(name, self.check, |nccl, comm| unsafe {
            match receivers {
                Receivers::All => {
                    (nccl.ncclAllReduce)(input, output, count, element, combine, comm, stream)
                }
                Receivers::Root(root) => (nccl.ncclReduce)(
                    input, output, count, element, combine, root as _, comm, stream,
                ),
                Receivers::Owners => {
                    (nccl.ncclReduceScatter)(input, output, count, element, combine, comm, stream)
                }
            }
        })?;
        if op == ReduceOp::Mean && self.is_among(receivers) {
            // SAFETY: This rank has an output.
            unsafe { self.stream.divide([(to, dtype); 2], count, self.size as u32) }?;
        }
        Ok(())
    }

    /// Sums as f32, as the native backend does, so that nothing overflows.
    ///
    /// # Safety
    ///
    /// As for [`reduce`](Self::reduce).
    unsafe fn mean_of_halves(
        &self,
        [from, to]: [u64; 2],
        count: usize,
        receivers: Receivers,
    ) -> CommResult<()> {
        use DType::{F16, F32};
        let (wide, most) = (self.scratch.address(), SCRATCH_LEN / F32.size());
        let at = |start: u64, index: usize| start + (index * F16.size()) as u64;
        let blocks = match receivers {
            Receivers::Owners => {
                (0..self.size).map(|it| (at(from, it * count), Receivers::Root(it))).collect()
            }
            _ => vec![(from, receivers)],
        };
        for (from, receivers) in blocks {
            for start in (0..count).step_by(most) {
                let count = most.min(count - start);
                // SAFETY: The piece lies in the caller's memory and fits the scratch memory, which the
                // stream is done with before it starts on the next.
                unsafe {
                    self.stream.divide([(at(from, start), F16), (wide, F32)], count, 1)?;
                    self.reduce([wide; 2], count, (F32, ReduceOp::Sum), receivers)?;
                    if self.is_among(receivers) {
                        self.stream.divide(
                            [(wide, F32), (at(to, start), F16)],
                            count,
                            self.size as u32,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`enqueue`](Self::enqueue).
    unsafe fn exchange(&self, inputs: &[CardBuffer], outputs: &[CardBuffer]) -> CommResult<()> {
        let stream = self.stream.raw().cast();
        let with_bytes = |(_, buffer): &(c_int, &CardBuffer)| buffer.byte_len() > 0;
        // SAFETY: The caller vouches for the buffers.
        self.communicator.launch("ncclSend and ncclRecv", self.check, |nccl, comm| unsafe {
            let sends = (0..).zip(inputs).filter(with_bytes).map(|(peer, it)| {
                (nccl.ncclSend)(pointer(it), it.byte_len(), ncclUint8, peer, comm, stream)
            });
            let receives = (0..).zip(outputs).filter(with_bytes).map(|(peer, it)| {
                (nccl.ncclRecv)(pointer(it), it.byte_len(), ncclUint8, peer, comm, stream)
            });
            let started = (nccl.ncclGroupStart)();
            let refusal =
                [started].into_iter().chain(sends).chain(receives).find(|code| is_error(*code));
            // Even after an error, or this thread's later calls would join the open group.
            let ended = (nccl.ncclGroupEnd)();
            refusal.unwrap_or(ended)
        })
    }

    fn is_among(&self, receivers: Receivers) -> bool {
        !matches!(receivers, Receivers::Root(root) if root != self.rank)
    }
}

fn pointer(buffer: &CardBuffer) -> *mut c_void {
    buffer.address() as *mut c_void
}
