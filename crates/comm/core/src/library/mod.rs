//! Makes a whole [`Backend`](crate::Backend) of a library that has only a part of one.

mod composed;
mod patience;

pub use composed::Composed;
pub use patience::wait_for;

use crate::{Call, CommError, CommResult, DeviceBuffer, Rank, Reduction};

/// The calls of a collective library, as far as it has them. [`Composed`] builds the rest.
///
/// Only [`exchange`](Self::exchange) is needed. Each other call returns `None`, having done nothing,
/// where the library lacks it or would give another answer than [`Reduction::apply`]. All ranks must
/// decide that alike.
///
/// No block is longer than [`max_len`](Self::max_len). Except in `exchange`, none is empty and all
/// blocks of a call have one length on all ranks. Bytes may not be aligned for their dtype.
///
/// Each call blocks until it is done, is aborted, or has made no progress for [`Call::timeout`].
pub trait Library: Send + Sync {
    /// Makes a call that is under way on another thread, or about to begin, return an error. It must
    /// not block.
    fn abort(&self, cause: &CommError);

    /// The most bytes that one block may have. It is the same on all ranks.
    fn max_len(&self) -> usize {
        usize::MAX
    }

    /// Sends `inputs[r]` to rank `r` and fills `outputs[r]` from it, for all ranks at once.
    ///
    /// This is no collective. An empty block stands for no message, and a rank with only empty blocks
    /// is not called. A rank's own two blocks are always empty. Messages between two ranks match in
    /// order, and have the same length at both ends.
    fn exchange(&self, call: &Call, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> CommResult<()>;

    /// See [`Backend::barrier`](crate::Backend::barrier).
    fn barrier(&self, _call: &Call) -> Option<CommResult<()>> {
        None
    }

    /// See [`Backend::broadcast`](crate::Backend::broadcast).
    fn broadcast(&self, _call: &Call, _data: &mut [u8], _root: Rank) -> Option<CommResult<()>> {
        None
    }

    /// See [`Backend::all_gather`](crate::Backend::all_gather).
    fn all_gather(
        &self,
        _call: &Call,
        _input: &[u8],
        _outputs: &mut [&mut [u8]],
    ) -> Option<CommResult<()>> {
        None
    }

    /// See [`Backend::all_reduce`](crate::Backend::all_reduce).
    fn all_reduce(
        &self,
        _call: &Call,
        _data: &mut [u8],
        _reduction: Reduction,
    ) -> Option<CommResult<()>> {
        None
    }

    /// See [`Backend::reduce`](crate::Backend::reduce).
    fn reduce(
        &self,
        _call: &Call,
        _data: &mut [u8],
        _reduction: Reduction,
        _root: Rank,
    ) -> Option<CommResult<()>> {
        None
    }

    /// See [`Backend::reduce_scatter`](crate::Backend::reduce_scatter).
    fn reduce_scatter(
        &self,
        _call: &Call,
        _inputs: &[&[u8]],
        _output: &mut [u8],
        _reduction: Reduction,
    ) -> Option<CommResult<()>> {
        None
    }

    /// See [`Backend::all_reduce_device`](crate::Backend::all_reduce_device). The buffer comes whole,
    /// whatever its length, and `None` sends it through host memory.
    fn all_reduce_device(
        &self,
        _call: &Call,
        _buffer: &mut dyn DeviceBuffer,
        _reduction: Reduction,
    ) -> Option<CommResult<()>> {
        None
    }
}
