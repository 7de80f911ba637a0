use std::fmt;
use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use super::Library;
use crate::backend::empty_blocks;
use crate::{
    Backend, Call, CommError, CommResult, DeviceBuffer, Rank, Reduction, WorldSize, through_host,
};

/// Every element's size divides it, so blocks are cut at its multiples.
const GRAIN: usize = 8;

/// How much a composed reduction receives from all ranks together before it combines that.
const SCRATCH_LEN: usize = 4 << 20;

/// A whole [`Backend`], made of a [`Library`].
///
/// | The library lacks | This does |
/// |---|---|
/// | Long blocks | Cuts them into pieces |
/// | Uneven or empty blocks, or a whole collective | Exchanges messages |
/// | A dtype or a reduction | Sends each rank its share, which it reduces with burnring's kernels |
///
/// After an error or an abort it calls the library no more.
pub struct Composed<L> {
    library: L,
    rank: Rank,
    size: WorldSize,
    max_len: usize,
    ended: OnceLock<CommError>,
    scratch: Mutex<Vec<u8>>,
}

impl<L: Library> Composed<L> {
    /// Wraps the `library` of `rank`, in a group of `world_size`.
    pub fn new(library: L, rank: Rank, world_size: WorldSize) -> Self {
        let max_len = (library.max_len() / GRAIN).max(1) * GRAIN;
        let (ended, scratch) = Default::default();
        Self { library, rank, size: world_size, max_len, ended, scratch }
    }

    /// Makes a call of the library, or `composes` it if there is none.
    fn either<T: ?Sized>(
        &self,
        blocks: &mut T,
        calls: impl FnOnce(&mut T) -> Option<CommResult<()>>,
        composes: impl FnOnce(&mut T) -> CommResult<()>,
    ) -> CommResult<()> {
        self.check()?;
        let result = calls(blocks).unwrap_or_else(|| composes(blocks));
        result.map_err(|error| match error.tensor_error() {
            // A device has failed, and the library has not.
            Some(_) => error,
            None => self.ended.get_or_init(|| error).clone(),
        })
    }

    fn check(&self) -> CommResult<()> {
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    /// An all-to-all that leaves out this rank's own two blocks.
    fn exchange(&self, call: &Call, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        let lens =
            inputs.iter().zip(&*outputs).map(|(input, output)| input.len().max(output.len()));
        let longest = lens.enumerate().filter(|(peer, _)| *peer != self.rank).map(|(_, len)| len);
        self.in_pieces(longest.max().unwrap_or(0), self.max_len, |piece| {
            let (mut inputs, mut outputs) = (parts(inputs, &piece), parts_mut(outputs, &piece));
            (inputs[self.rank], outputs[self.rank]) = (&[], &mut []);
            let result = self.library.exchange(call, &inputs, &mut outputs);
            result.map_err(|error| self.ended.get_or_init(|| error).clone())
        })
    }

    fn in_pieces(
        &self,
        len: usize,
        step: usize,
        mut work: impl FnMut(Range<usize>) -> CommResult<()>,
    ) -> CommResult<()> {
        self.check()?;
        (0..len).step_by(step).try_for_each(|start| {
            work(start..len.min(start.saturating_add(step))).and_then(|()| self.check())
        })
    }

    /// The most of its share that a rank reduces at a time.
    fn share_len(&self) -> usize {
        (SCRATCH_LEN / self.size / GRAIN).max(1) * GRAIN
    }

    /// Sends `inputs[r]` to rank `r`, and combines what the others send into `own`, in order of rank.
    fn reduce_share(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        own: &mut [u8],
        reduction: Reduction,
    ) -> CommResult<()> {
        let mut scratch = self.scratch.lock().unwrap_or_else(PoisonError::into_inner);
        let len = scratch.len().max(own.len() * self.size);
        scratch.resize(len, 0);
        let mut arrivals = shares(&mut scratch, own.len(), self.size);
        self.exchange(call, inputs, &mut arrivals)?;
        arrivals.remove(self.rank);
        arrivals.iter().for_each(|arrival| reduction.apply(own, arrival));
        Ok(())
    }

    /// Each rank reduces one share, and sends it to all.
    fn compose_all_reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
    ) -> CommResult<()> {
        data.chunks_mut(self.share_len() * self.size).try_for_each(|piece| {
            let share_len = piece.len().div_ceil(self.size).next_multiple_of(GRAIN);
            let mut others = shares(piece, share_len, self.size);
            let own = std::mem::take(&mut others[self.rank]);
            let inputs: Vec<&[u8]> = others.iter().map(|share| &**share).collect();
            self.reduce_share(call, &inputs, own, reduction)?;
            self.exchange(call, &vec![&*own; self.size], &mut others)
        })
    }

    fn compose_reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
        root: Rank,
    ) -> CommResult<()> {
        data.chunks_mut(self.share_len()).try_for_each(|piece| {
            let mut inputs = vec![&[][..]; self.size];
            if self.rank == root {
                return self.reduce_share(call, &inputs, piece, reduction);
            }
            inputs[root] = piece;
            self.reduce_share(call, &inputs, &mut [], reduction)
        })
    }

    fn compose_reduce_scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction,
    ) -> CommResult<()> {
        output.copy_from_slice(inputs[self.rank]);
        let longest = inputs.iter().map(|input| input.len()).max().unwrap_or(0);
        self.in_pieces(longest, self.share_len(), |piece| {
            let own = within(&piece, output.len());
            self.reduce_share(call, &parts(inputs, &piece), &mut output[own], reduction)
        })
    }

    fn compose_broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> CommResult<()> {
        let mut outputs = empty_blocks(self.size);
        if self.rank == root {
            return self.exchange(call, &vec![&*data; self.size], &mut outputs);
        }
        outputs[root] = data;
        self.exchange(call, &vec![&[][..]; self.size], &mut outputs)
    }
}

impl<L: Library> Backend for Composed<L> {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn world_size(&self) -> WorldSize {
        self.size
    }

    fn abort(&self, cause: &CommError) {
        self.library.abort(self.ended.get_or_init(|| cause.clone()));
    }

    fn all_reduce(&self, call: &Call, data: &mut [u8], reduction: Reduction) -> CommResult<()> {
        self.in_pieces(data.len(), self.max_len, |piece| {
            self.either(
                &mut data[piece],
                |data| self.library.all_reduce(call, data, reduction),
                |data| self.compose_all_reduce(call, data, reduction),
            )
        })
    }

    fn all_to_all(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> CommResult<()> {
        outputs[self.rank].copy_from_slice(inputs[self.rank]);
        self.exchange(call, inputs, outputs)
    }

    fn barrier(&self, call: &Call) -> CommResult<()> {
        self.either(
            &mut vec![0; self.size][..],
            |_| self.library.barrier(call),
            |heard| {
                self.exchange(call, &vec![&[0][..]; self.size], &mut shares(heard, 1, self.size))
            },
        )
    }

    fn broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> CommResult<()> {
        self.in_pieces(data.len(), self.max_len, |piece| {
            self.either(
                &mut data[piece],
                |data| self.library.broadcast(call, data, root),
                |data| self.compose_broadcast(call, data, root),
            )
        })
    }

    fn all_gather(&self, call: &Call, input: &[u8], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        if outputs.iter().any(|output| output.len() != input.len()) {
            return self.all_to_all(call, &vec![input; self.size], outputs);
        }
        self.in_pieces(input.len(), self.max_len, |piece| {
            let input = &input[piece.clone()];
            self.either(
                &mut parts_mut(outputs, &piece)[..],
                |outputs| self.library.all_gather(call, input, outputs),
                |outputs| self.all_to_all(call, &vec![input; self.size], outputs),
            )
        })
    }

    fn reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
        root: Rank,
    ) -> CommResult<()> {
        self.in_pieces(data.len(), self.max_len, |piece| {
            self.either(
                &mut data[piece],
                |data| self.library.reduce(call, data, reduction, root),
                |data| self.compose_reduce(call, data, reduction, root),
            )
        })
    }

    fn reduce_scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction,
    ) -> CommResult<()> {
        if inputs.iter().any(|input| input.len() != output.len()) {
            return self.compose_reduce_scatter(call, inputs, output, reduction);
        }
        self.in_pieces(output.len(), self.max_len, |piece| {
            let inputs = parts(inputs, &piece);
            self.either(
                &mut output[piece],
                |output| self.library.reduce_scatter(call, &inputs, output, reduction),
                |output| self.compose_reduce_scatter(call, &inputs, output, reduction),
            )
        })
    }

    fn all_reduce_device(
        &self,
        call: &Call,
        buffer: &mut dyn DeviceBuffer,
        reduction: Reduction,
    ) -> CommResult<()> {
        self.either(
            buffer,
            |buffer| self.library.all_reduce_device(call, buffer, reduction),
            |buffer| through_host(call, buffer, |piece| self.all_reduce(call, piece, reduction)),
        )
    }
}

impl<L> fmt::Debug for Composed<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Composed(rank {} of {})", self.rank, self.size)
    }
}

/// What a block of `len` bytes has of `piece`.
fn within(piece: &Range<usize>, len: usize) -> Range<usize> {
    piece.start.min(len)..piece.end.min(len)
}

fn parts<'a>(blocks: &[&'a [u8]], piece: &Range<usize>) -> Vec<&'a [u8]> {
    blocks.iter().map(|block| &block[within(piece, block.len())]).collect()
}

fn parts_mut<'a>(blocks: &'a mut [&mut [u8]], piece: &Range<usize>) -> Vec<&'a mut [u8]> {
    let part = |block: &'a mut &mut [u8]| {
        let range = within(piece, block.len());
        &mut block[range]
    };
    blocks.iter_mut().map(part).collect()
}

/// Cuts `count` blocks of `len` from `bytes`. Those at the end get what is left.
fn shares(mut bytes: &mut [u8], len: usize, count: usize) -> Vec<&mut [u8]> {
    let mut next = || {
        let len = len.min(bytes.len());
        bytes.split_off_mut(..len).unwrap_or_default()
    };
    (0..count).map(|_| next()).collect()
}
