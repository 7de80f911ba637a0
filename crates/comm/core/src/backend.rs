use burn_std::DType;

use crate::blocks::{GRAIN, empty_blocks, parts, shares, within};
use crate::call::Call;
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
        compose_barrier(self, call)
    }

    /// Replaces `data` with that of `root`.
    fn broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> CommResult<()> {
        compose_broadcast(self, call, data, root)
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
        Shares { backend: self, call, reduction, scratch: &mut Vec::new() }.reduce(data, root)
    }

    /// Fills the `output` of rank `r` with the reduction of every rank's `inputs[r]`.
    fn reduce_scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction,
    ) -> CommResult<()> {
        Shares { backend: self, call, reduction, scratch: &mut Vec::new() }
            .reduce_scatter(inputs, output)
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
    ///
    /// A mean does not come here, and goes through the host. The trainer asks for sums.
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

pub(crate) fn compose_barrier(backend: &(impl Backend + ?Sized), call: &Call) -> CommResult<()> {
    backend.all_reduce(call, &mut [0], Reduction::new(DType::U8, ReduceOp::Max)?)
}

pub(crate) fn compose_broadcast(
    backend: &(impl Backend + ?Sized),
    call: &Call,
    data: &mut [u8],
    root: Rank,
) -> CommResult<()> {
    if backend.rank() != root {
        return backend.scatter(call, &[], data, root);
    }
    let mut inputs = vec![&*data; backend.world_size()];
    inputs[root] = &[];
    backend.scatter(call, &inputs, &mut [], root)
}

/// Reductions made of all-to-alls: each rank is sent its share, and reduces it with our kernels.
pub(crate) struct Shares<'a, B: ?Sized> {
    pub(crate) backend: &'a B,
    pub(crate) call: &'a Call,
    pub(crate) reduction: Reduction,
    pub(crate) scratch: &'a mut Vec<u8>,
}

/// How much a rank receives from all ranks together before it combines that.
const SCRATCH_LEN: usize = 4 << 20;

impl<B: Backend + ?Sized> Shares<'_, B> {
    pub(crate) fn all_reduce(mut self, data: &mut [u8]) -> CommResult<()> {
        let (rank, size) = (self.backend.rank(), self.backend.world_size());
        data.chunks_mut(self.share_len() * size).try_for_each(|piece| {
            let share_len = piece.len().div_ceil(size).next_multiple_of(GRAIN);
            let mut others = shares(piece, share_len, size);
            let own = std::mem::take(&mut others[rank]);
            self.reduce_share(others.iter().map(|share| &**share).collect(), own)?;
            let mut inputs = vec![&*own; size];
            inputs[rank] = &[];
            self.backend.all_to_all(self.call, &inputs, &mut others)
        })
    }

    pub(crate) fn reduce(mut self, data: &mut [u8], root: Rank) -> CommResult<()> {
        data.chunks_mut(self.share_len()).try_for_each(|piece| {
            let mut inputs = vec![&[][..]; self.backend.world_size()];
            if self.backend.rank() == root {
                return self.reduce_share(inputs, piece);
            }
            inputs[root] = piece;
            self.reduce_share(inputs, &mut [])
        })
    }

    pub(crate) fn reduce_scatter(mut self, inputs: &[&[u8]], output: &mut [u8]) -> CommResult<()> {
        output.copy_from_slice(inputs[self.backend.rank()]);
        let longest = inputs.iter().map(|input| input.len()).max().unwrap_or(0);
        let step = self.share_len();
        (0..longest).step_by(step).try_for_each(|start| {
            let piece = start..start + step;
            let own = within(&piece, output.len());
            self.reduce_share(parts(inputs, &piece), &mut output[own])
        })
    }

    /// The most of its share that a rank reduces at a time.
    fn share_len(&self) -> usize {
        (SCRATCH_LEN / self.backend.world_size() / GRAIN).max(1) * GRAIN
    }

    /// Sends `inputs[r]` to rank `r`, and combines what the others send into `own`, in order of rank.
    fn reduce_share(&mut self, mut inputs: Vec<&[u8]>, own: &mut [u8]) -> CommResult<()> {
        let (rank, size) = (self.backend.rank(), self.backend.world_size());
        self.scratch.resize(self.scratch.len().max(own.len() * size), 0);
        let mut arrivals = shares(self.scratch, own.len(), size);
        (inputs[rank], arrivals[rank]) = (&[], &mut []);
        self.backend.all_to_all(self.call, &inputs, &mut arrivals)?;
        arrivals.remove(rank);
        arrivals.iter().for_each(|arrival| self.reduction.apply(own, arrival));
        Ok(())
    }
}
