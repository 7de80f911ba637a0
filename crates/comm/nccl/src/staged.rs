//! NCCL's calls on host memory, which passes through the staging memory in pieces.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burnring_core::{Call, CommError, CommResult, Library, Rank, Reduction, WorldSize};
use parking_lot::Mutex;

use crate::card::Staging;
use crate::communicator::Communicator;
use crate::step::{Arithmetic, Message, Step};
use crate::watch::Watch;

/// NCCL is quickest on blocks that start at its multiples, and every element's size divides it.
const GRAIN: usize = 16;

/// The most ranks for which the staging memory has a grain to send and one to receive.
pub(crate) const MAX_RANKS: usize = Staging::LEN / GRAIN / 2;

/// A communicator as a [`Library`]. Its caller must have the turn on the card.
#[derive(Clone)]
pub(crate) struct Staged {
    pub(crate) rank: Rank,
    pub(crate) size: WorldSize,
    pub(crate) communicator: Arc<Mutex<Communicator>>,
    pub(crate) aborted: Arc<OnceLock<CommError>>,
}

impl Staged {
    pub(crate) fn watch(&self, call: &Call) -> Watch<'_> {
        Watch { aborted: &self.aborted, timeout: call.timeout }
    }

    /// Runs `step` on each piece of `data`, which this rank may give, or get, or both.
    fn in_place(
        &self,
        call: &Call,
        step: Step,
        data: &mut [u8],
        (gives, gets): (bool, bool),
    ) -> CommResult<()> {
        let mut communicator = self.communicator.lock();
        data.chunks_mut(Staging::LEN).try_for_each(|piece| {
            let [input, output] = [gives, gets].map(|moves| ..if moves { piece.len() } else { 0 });
            communicator.staging()?[input].copy_from_slice(&piece[input]);
            let moved = [0..input.end, 0..output.end];
            communicator.run_staged(step, piece.len(), moved, self.watch(call))?;
            piece[output].copy_from_slice(&communicator.staging()?[output]);
            Ok(())
        })
    }

    /// Where this rank's block lies, among blocks of `len` for all ranks.
    fn own_block(&self, len: usize) -> Range<usize> {
        self.rank * len..(self.rank + 1) * len
    }
}

impl Library for Staged {
    fn abort(&self, cause: &CommError) {
        self.aborted.get_or_init(|| cause.clone());
    }

    fn exchange(&self, call: &Call, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        let mut communicator = self.communicator.lock();
        let lens = inputs.iter().zip(&*outputs).map(|(from, to)| from.len().max(to.len()));
        for piece in pieces(lens.max().unwrap_or(0), 2 * self.size) {
            let mut end = 0;
            let sends = lay_out(inputs.iter().map(|input| input.len()), &piece, &mut end);
            let middle = end;
            let receives = lay_out(outputs.iter().map(|output| output.len()), &piece, &mut end);

            let staging = communicator.staging()?;
            for (peer, part) in sends.iter().cloned() {
                let input = &inputs[peer][piece.start..][..part.len()];
                staging[part].copy_from_slice(input);
            }
            let step = Step::Exchange { sends: &sends, receives: &receives };
            communicator.run_staged(step, end, [0..middle, middle..end], self.watch(call))?;
            let staging = communicator.staging()?;
            for (peer, part) in receives {
                outputs[peer][piece.start..][..part.len()].copy_from_slice(&staging[part]);
            }
        }
        Ok(())
    }

    fn broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> Option<CommResult<()>> {
        let is_root = self.rank == root;
        Some(self.in_place(call, Step::Broadcast(root), data, (is_root, !is_root)))
    }

    fn all_reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
    ) -> Option<CommResult<()>> {
        Some(self.in_place(call, Step::AllReduce(arithmetic(reduction)?), data, (true, true)))
    }

    fn reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
        root: Rank,
    ) -> Option<CommResult<()>> {
        let step = Step::Reduce(arithmetic(reduction)?, root);
        Some(self.in_place(call, step, data, (true, self.rank == root)))
    }

    fn all_gather(
        &self,
        call: &Call,
        input: &[u8],
        outputs: &mut [&mut [u8]],
    ) -> Option<CommResult<()>> {
        let mut communicator = self.communicator.lock();
        Some(pieces(input.len(), self.size).try_for_each(|piece| {
            let (own, len) = (self.own_block(piece.len()), self.size * piece.len());
            communicator.staging()?[own.clone()].copy_from_slice(&input[piece.clone()]);
            communicator.run_staged(Step::AllGather, len, [own, 0..len], self.watch(call))?;
            let blocks = communicator.staging()?.chunks(piece.len());
            for (output, block) in outputs.iter_mut().zip(blocks) {
                output[piece.clone()].copy_from_slice(block);
            }
            Ok(())
        }))
    }

    fn reduce_scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction,
    ) -> Option<CommResult<()>> {
        let step = Step::ReduceScatter(arithmetic(reduction)?);
        let mut communicator = self.communicator.lock();
        Some(pieces(output.len(), self.size).try_for_each(|piece| {
            let (own, len) = (self.own_block(piece.len()), self.size * piece.len());
            let blocks = communicator.staging()?.chunks_mut(piece.len());
            for (input, block) in inputs.iter().zip(blocks) {
                block.copy_from_slice(&input[piece.clone()]);
            }
            communicator.run_staged(step, len, [0..len, own.clone()], self.watch(call))?;
            output[piece].copy_from_slice(&communicator.staging()?[own]);
            Ok(())
        }))
    }
}

fn arithmetic(reduction: Reduction) -> Option<Arithmetic> {
    Arithmetic::new(reduction.dtype(), reduction.op())
}

/// Cuts `len` bytes into pieces of which `count` fit the staging memory.
fn pieces(len: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    let step = Staging::LEN / count / GRAIN * GRAIN;
    (0..len).step_by(step).map(move |start| start..len.min(start + step))
}

/// Gives what each peer's block has of `piece` a place in the staging memory, from `end` on.
fn lay_out(
    lens: impl Iterator<Item = usize>,
    piece: &Range<usize>,
    end: &mut usize,
) -> Vec<Message> {
    let place = |(peer, len): (Rank, usize)| {
        let part = *end..*end + len.min(piece.end) - piece.start;
        *end = part.end.next_multiple_of(GRAIN);
        (peer, part)
    };
    lens.enumerate().filter(|(_, len)| *len > piece.start).map(place).collect()
}
