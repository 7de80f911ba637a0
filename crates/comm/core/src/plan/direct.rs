//! Each block goes straight to the rank that wants it.
//!
//! In step `k` a rank sends to the rank `k` ahead and receives from the rank `k` behind, so no rank
//! is a hot spot. An all-reduce moves 2(n-1)/n of the buffer for each rank, which is the least
//! possible, and waits for its peers only twice.

use super::Block::{Input, Output, Part};
use super::{Mode, Phase, PhaseBuilder};
use crate::{Rank, WorldSize};

/// The rank to send to and the rank to receive from, in each step.
fn steps(rank: Rank, size: WorldSize) -> impl Iterator<Item = (Rank, Rank)> {
    (1..size).map(move |step| ((rank + step) % size, (rank + size - step) % size))
}

pub(super) fn all_reduce(rank: Rank, size: WorldSize) -> Phase {
    let mut phase = PhaseBuilder::default();
    for (to, from) in steps(rank, size) {
        phase.send(to, Part(to));
        phase.receive(from, Part(rank), Mode::Reduce);
    }
    for (to, from) in steps(rank, size) {
        phase.send(to, Part(rank));
        phase.receive(from, Part(from), Mode::Copy);
    }
    phase.finish()
}

pub(super) fn reduce_scatter(rank: Rank, size: WorldSize) -> Phase {
    let mut phase = PhaseBuilder::default();
    phase.local(Input(rank), Output(0), Mode::Copy);
    for (to, from) in steps(rank, size) {
        phase.send(to, Input(to));
        phase.receive(from, Output(0), Mode::Reduce);
    }
    phase.finish()
}

pub(super) fn all_gather(rank: Rank, size: WorldSize) -> Phase {
    moves(rank, size, |_| Some(0), Some)
}

pub(super) fn all_to_all(rank: Rank, size: WorldSize) -> Phase {
    moves(rank, size, Some, Some)
}

pub(super) fn gather(rank: Rank, size: WorldSize, root: Rank) -> Phase {
    moves(rank, size, |to| (to == root).then_some(0), |from| (rank == root).then_some(from))
}

pub(super) fn scatter(rank: Rank, size: WorldSize, root: Rank) -> Phase {
    moves(rank, size, |to| (rank == root).then_some(to), |from| (from == root).then_some(0))
}

/// Sends each rank the input that `input_for` names, and fills the output that `output_for` names.
fn moves(
    rank: Rank,
    size: WorldSize,
    input_for: impl Fn(Rank) -> Option<usize>,
    output_for: impl Fn(Rank) -> Option<usize>,
) -> Phase {
    let mut phase = PhaseBuilder::default();
    if let (Some(input), Some(output)) = (input_for(rank), output_for(rank)) {
        phase.local(Input(input), Output(output), Mode::Copy);
    }
    for (to, from) in steps(rank, size) {
        if let Some(input) = input_for(to) {
            phase.send(to, Input(input));
        }
        if let Some(output) = output_for(from) {
            phase.receive(from, Output(output), Mode::Copy);
        }
    }
    phase.finish()
}
