//! MPI's non-blocking calls, which unlike its blocking ones can be given up.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burnring_core::{Bootstrap, Call, CommError, CommResult, Library, Rank, Reduction, WorldSize};
use mpi::ffi;
use parking_lot::Mutex;

use crate::communicator::Communicator;
use crate::datatypes::Arithmetic;
use crate::ending;
use crate::runtime::call;
use crate::staging::Stage;

/// A piece has this much for each rank, so that it is copied within the cache and MPI's messages are
/// still long.
const BLOCK_LEN: usize = 256 << 10;

/// With many ranks blocks are shorter. This also keeps every count far within a C `int`.
const MAX_PIECE_LEN: usize = 16 << 20;

/// How many pieces are under way at once.
const DEPTH: usize = 2;

pub(crate) struct Mpi {
    communicator: Communicator,
    group: Arc<dyn Bootstrap>,
    size: WorldSize,
    block_len: usize,
    stages: Mutex<[Stage; DEPTH]>,
    ended: OnceLock<CommError>,
}

impl Mpi {
    pub(crate) fn new(communicator: Communicator, group: Arc<dyn Bootstrap>) -> Self {
        let (size, (stages, ended)) = (group.world_size(), Default::default());
        let block_len = BLOCK_LEN.min(MAX_PIECE_LEN / size).next_multiple_of(8);
        Self { communicator, group, size, block_len, stages, ended }
    }

    /// Works through `len` bytes of `blocks` in pieces of `step`. `begin` loads a stage and starts
    /// MPI on it, and `unload` gets that stage's output.
    fn pipeline<T: ?Sized>(
        &self,
        call: &Call,
        blocks: &mut T,
        (len, step): (usize, usize),
        begin: impl Fn(&T, Range<usize>, &mut Stage) -> CommResult<()>,
        unload: impl Fn(&mut T, Range<usize>, &[u8]),
    ) -> CommResult<()> {
        let mut stages = self.stages.lock();
        let count = len.div_ceil(step);
        let piece = |index: usize| index * step..len.min((index + 1) * step);
        let turn = |index: usize| {
            self.ended.get().cloned().map_or(Ok(()), Err)?;
            let stage = &mut stages[index % DEPTH];
            if let Some(earlier) = index.checked_sub(DEPTH) {
                unload(blocks, piece(earlier), stage.finish(call.timeout, &self.ended)?);
            }
            if index < count { begin(blocks, piece(index), stage) } else { Ok(()) }
        };
        let result = (0..count + DEPTH).try_for_each(turn);
        result.map_err(|error| self.ended.get_or_init(|| error).clone())
    }

    fn whole(&self, len: usize) -> (usize, usize) {
        (len, self.block_len * self.size)
    }

    fn blockwise(&self, len: usize) -> (usize, usize) {
        (len, self.block_len)
    }
}

// Each `unsafe` block below starts MPI on a stage that was just loaded with the lengths that it names.
// The stage keeps the request, and so keeps that memory until MPI is done with it.
impl Library for Mpi {
    fn abort(&self, cause: &CommError) {
        self.ended.get_or_init(|| cause.clone());
    }

    fn exchange(&self, call: &Call, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        let comm = self.communicator.handle();
        let lens = inputs.iter().map(|input| input.len());
        let longest = lens.chain(outputs.iter().map(|output| output.len())).max().unwrap_or(0);
        let begin = |outputs: &[&mut [u8]], piece: Range<usize>, stage: &mut Stage| {
            let sends = inputs.iter().map(|input| &input[within(&piece, input)]);
            let receives = outputs.iter().map(|output| within(&piece, output).len());
            let (mut from, mut into) = stage.load(sends.clone(), receives.clone().sum());
            for (peer, len) in (0..).zip(receives).filter(|(_, len)| *len > 0) {
                // SAFETY: See above.
                stage.start(|request| unsafe {
                    call!(MPI_Irecv(into, len as c_int, byte(), peer, 0, comm, request))
                })?;
                into = into.wrapping_byte_add(len);
            }
            for (peer, len) in (0..).zip(sends.map(<[u8]>::len)).filter(|(_, len)| *len > 0) {
                // SAFETY: See above.
                stage.start(|request| unsafe {
                    call!(MPI_Isend(from, len as c_int, byte(), peer, 0, comm, request))
                })?;
                from = from.wrapping_byte_add(len);
            }
            Ok(())
        };
        self.pipeline(call, outputs, self.blockwise(longest), begin, unload_each)
    }

    fn barrier(&self, call: &Call) -> Option<CommResult<()>> {
        let comm = self.communicator.handle();
        let begin = |(): &(), _, stage: &mut Stage| {
            // SAFETY: It has no buffers.
            stage.start(|request| unsafe { call!(MPI_Ibarrier(comm, request)) })
        };
        Some(self.pipeline(call, &mut (), (1, 1), begin, |(), _, _| {}))
    }

    fn broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> Option<CommResult<()>> {
        let (comm, is_root) = (self.communicator.handle(), root == self.group.rank());
        let begin = |data: &[u8], piece: Range<usize>, stage: &mut Stage| {
            let len = piece.len();
            let at = if is_root { stage.load([&data[piece]], 0).0 } else { stage.load([], len).1 };
            // SAFETY: See above.
            stage.start(|request| unsafe {
                call!(MPI_Ibcast(at, len as c_int, byte(), root as c_int, comm, request))
            })
        };
        let unload = if is_root { keep } else { unload };
        Some(self.pipeline(call, data, self.whole(data.len()), begin, unload))
    }

    fn all_gather(
        &self,
        call: &Call,
        input: &[u8],
        outputs: &mut [&mut [u8]],
    ) -> Option<CommResult<()>> {
        let comm = self.communicator.handle();
        let begin = |_: &[&mut [u8]], piece: Range<usize>, stage: &mut Stage| {
            let len = piece.len() as c_int;
            let (from, into) = stage.load([&input[piece.clone()]], piece.len() * self.size);
            // SAFETY: See above.
            stage.start(|request| unsafe {
                call!(MPI_Iallgather(from, len, byte(), into, len, byte(), comm, request))
            })
        };
        Some(self.pipeline(call, outputs, self.blockwise(input.len()), begin, unload_each))
    }

    fn all_reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
    ) -> Option<CommResult<()>> {
        let (comm, how) = (self.communicator.handle(), Arithmetic::of(reduction)?);
        let begin = |data: &[u8], piece: Range<usize>, stage: &mut Stage| {
            let count = how.count(piece.len());
            // Not in place, for which Open MPI has only its slowest algorithm.
            let (from, into) = stage.load([&data[piece.clone()]], piece.len());
            // SAFETY: See above.
            stage.start(|request| unsafe {
                call!(MPI_Iallreduce(from, into, count, how.datatype, how.op, comm, request))
            })
        };
        Some(self.pipeline(call, data, self.whole(data.len()), begin, unload))
    }

    fn reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
        root: Rank,
    ) -> Option<CommResult<()>> {
        let (comm, how) = (self.communicator.handle(), Arithmetic::of(reduction)?);
        let begin = |data: &[u8], piece: Range<usize>, stage: &mut Stage| {
            let (count, root) = (how.count(piece.len()), root as c_int);
            let (from, into) = stage.load([&data[piece.clone()]], piece.len());
            // SAFETY: See above.
            stage.start(|request| unsafe {
                call!(MPI_Ireduce(from, into, count, how.datatype, how.op, root, comm, request))
            })
        };
        let unload = if root == self.group.rank() { unload } else { keep };
        Some(self.pipeline(call, data, self.whole(data.len()), begin, unload))
    }

    fn reduce_scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction,
    ) -> Option<CommResult<()>> {
        let (comm, how) = (self.communicator.handle(), Arithmetic::of(reduction)?);
        let inputs = inputs.get(..self.size)?;
        let begin = |_: &[u8], piece: Range<usize>, stage: &mut Stage| {
            let (count, Arithmetic { datatype, op, .. }) = (how.count(piece.len()), how);
            let blocks = inputs.iter().map(|input| &input[piece.clone()]);
            let (from, into) = stage.load(blocks, piece.len());
            // SAFETY: See above.
            stage.start(|request| unsafe {
                call!(MPI_Ireduce_scatter_block(from, into, count, datatype, op, comm, request))
            })
        };
        Some(self.pipeline(call, output, self.blockwise(output.len()), begin, unload))
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        ending::review(&*self.group);
        if !self.stages.get_mut().iter().all(Stage::is_idle) {
            ending::expect_trouble();
        } else if self.ended.get().is_none() && self.group.check().is_ok() {
            self.communicator.free();
        }
    }
}

fn byte() -> ffi::MPI_Datatype {
    // SAFETY: This is a constant, which nothing writes.
    unsafe { ffi::RSMPI_UINT8_T }
}

/// What `block` has of `piece`.
fn within(piece: &Range<usize>, block: &[u8]) -> Range<usize> {
    piece.start.min(block.len())..piece.end.min(block.len())
}

fn keep(_: &mut [u8], _: Range<usize>, _: &[u8]) {}

fn unload(data: &mut [u8], piece: Range<usize>, staged: &[u8]) {
    data[piece.clone()].copy_from_slice(&staged[..piece.len()]);
}

fn unload_each(outputs: &mut [&mut [u8]], piece: Range<usize>, mut staged: &[u8]) {
    for output in outputs {
        let part = within(&piece, output);
        unload(output, part.clone(), staged);
        staged = &staged[part.len()..];
    }
}
