use std::time::Duration;

use burn_std::DType;

use crate::{
    CommError, CommResult, DeviceBuffer, Rank, ReduceOp, Reduction, WorldSize, through_host,
};

/// A library of whole collectives for one group. Two are required, and the rest are built on them
/// unless the library has better.
///
/// The group checks everything first, so a backend may assume that all ranks make the same call, one
/// call at a time, that roots are in range, and that lists of blocks have one block for each rank,
/// of the length that its peer has. Blocks may be empty, and may differ in length.
///
/// Each method blocks until it is done, is [aborted](Self::abort), or has made no progress for
/// [`Call::timeout`]. Any error ends the group, on all ranks.
pub trait Backend: Send + Sync {
    /// This process's rank in the group.
    fn rank(&self) -> Rank;

    /// The size of the group.
    fn world_size(&self) -> WorldSize;

    /// Makes a call that is under way on another thread, and all later ones, return an error. It
    /// must not block. The group calls it when a rank is lost.
    fn abort(&self, cause: &CommError);

    /// Replaces `data` with the reduction of every rank's.
    fn all_reduce(&self, call: &Call, data: &mut [u8], reduction: Reduction) -> CommResult<()>;

    /// Sends `inputs[r]` to rank `r`, and fills `outputs[r]` with what rank `r` sends here.
    fn all_to_all(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> CommResult<()>;

    /// Returns once every rank has called it.
    fn barrier(&self, call: &Call) -> CommResult<()> {
        self.all_reduce(call, &mut [0], Reduction::new(DType::U8, ReduceOp::Max)?)
    }

    /// Replaces `data` with that of `root`.
    fn broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> CommResult<()> {
        if self.rank() != root {
            return self.scatter(call, &[], data, root);
        }
        let mut inputs = vec![&*data; self.world_size()];
        inputs[root] = &[];
        self.scatter(call, &inputs, &mut [], root)
    }

    /// Fills `outputs[r]` with the `input` of rank `r`.
    fn all_gather(&self, call: &Call, input: &[u8], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        self.all_to_all(call, &vec![input; self.world_size()], outputs)
    }

    /// Like [`all_gather`](Self::all_gather) on `root`. On other ranks `outputs` is an empty list.
    fn gather(
        &self,
        call: &Call,
        input: &[u8],
        outputs: &mut [&mut [u8]],
        root: Rank,
    ) -> CommResult<()> {
        let mut inputs = vec![&[][..]; self.world_size()];
        inputs[root] = input;
        if self.rank() == root {
            self.all_to_all(call, &inputs, outputs)
        } else {
            self.all_to_all(call, &inputs, &mut empty_blocks(self.world_size()))
        }
    }

    /// Fills the `output` of rank `r` with `inputs[r]` of `root`. On other ranks `inputs` is an
    /// empty list.
    fn scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        root: Rank,
    ) -> CommResult<()> {
        let mut outputs = empty_blocks(self.world_size());
        outputs[root] = output;
        if self.rank() == root {
            self.all_to_all(call, inputs, &mut outputs)
        } else {
            self.all_to_all(call, &vec![&[][..]; self.world_size()], &mut outputs)
        }
    }

    /// Replaces the `data` of `root` with the reduction of every rank's, and leaves the others'.
    fn reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
        root: Rank,
    ) -> CommResult<()> {
        data.chunks_mut(COPY_LEN).try_for_each(|piece| {
            if self.rank() == root {
                self.all_reduce(call, piece, reduction)
            } else {
                self.all_reduce(call, &mut piece.to_vec(), reduction)
            }
        })
    }

    /// Fills the `output` of rank `r` with the reduction of every rank's `inputs[r]`.
    fn reduce_scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction,
    ) -> CommResult<()> {
        for (owner, input) in inputs.iter().enumerate() {
            if owner == self.rank() {
                output.copy_from_slice(input);
            }
            for (index, piece) in input.chunks(COPY_LEN).enumerate() {
                if owner == self.rank() {
                    let piece = &mut output[index * COPY_LEN..][..piece.len()];
                    self.reduce(call, piece, reduction, owner)?;
                } else {
                    self.reduce(call, &mut piece.to_vec(), reduction, owner)?;
                }
            }
        }
        Ok(())
    }

    /// [`all_reduce`](Self::all_reduce) for a buffer that may be on a device. Unless this is
    /// overridden, the buffer goes [`through_host`]. A library that queues its work on a stream is a
    /// [`CardBackend`](crate::CardBackend) instead.
    ///
    /// An override downcasts the buffer, and sends any other kind through the host. The ranks of one
    /// call may have different kinds, so either both ways exchange the same pieces, or the ranks first
    /// agree on one way over [`Bootstrap::native`](crate::Bootstrap::native).
    ///
    /// An error with a [`tensor_error`](CommError::tensor_error) leaves the group usable. It says that
    /// this rank's device failed, and that the rank has nonetheless done all that the others wait for.
    fn all_reduce_device(
        &self,
        call: &Call,
        buffer: &mut dyn DeviceBuffer,
        reduction: Reduction,
    ) -> CommResult<()> {
        through_host(call, buffer, |piece| self.all_reduce(call, piece, reduction))
    }

    /// Whether the backend itself compares fingerprints and watches for lost ranks. If not, the
    /// group puts a native round before and after each call.
    #[doc(hidden)]
    fn checks_calls(&self) -> bool {
        false
    }
}

/// The most that a provided method copies at a time. Every element's size divides it.
const COPY_LEN: usize = 4 << 20;

pub(crate) fn empty_blocks<'a>(count: usize) -> Vec<&'a mut [u8]> {
    std::iter::repeat_with(Default::default).take(count).collect()
}

/// What goes with each call to a [`Backend`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Call {
    /// A hash of everything that the ranks must agree on.
    pub fingerprint: u64,
    /// How long the call may go without progress before it fails. With `None` it waits for as long
    /// as the other ranks live.
    pub timeout: Option<Duration>,
}
