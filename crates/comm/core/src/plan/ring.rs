//! Blocks pass round a ring in which the ranks of each host sit side by side.
//!
//! It moves as few bytes as the direct algorithms, in n-1 steps for each lap. Only one link leaves
//! each host, so a network card carries a block once, however many ranks share it.

use super::Block::{Input, Output, Part};
use super::{Mode, Phase, PhaseBuilder, Place, Topology};
use crate::Rank;

struct Ring<'a> {
    topology: &'a Topology,
    position: usize,
    phase: PhaseBuilder,
}

impl<'a> Ring<'a> {
    fn new(topology: &'a Topology, rank: Rank) -> Self {
        Self { topology, position: topology.position(rank), phase: PhaseBuilder::default() }
    }

    /// The rank `steps` behind this one.
    fn behind(&self, steps: usize) -> Rank {
        self.topology.rank_at(self.position + 2 * self.topology.size() - steps)
    }

    fn pass_on(&mut self, from: impl Into<Place>) {
        self.phase.send(self.topology.rank_at(self.position + 1), from);
    }

    fn take(&mut self, into: impl Into<Place>, mode: Mode) {
        self.phase.receive(self.behind(1), into, mode);
    }
}

pub(super) fn all_reduce(topology: &Topology, rank: Rank) -> Phase {
    let mut ring = Ring::new(topology, rank);
    let lap = topology.size() - 1;
    for step in 0..2 * lap {
        ring.pass_on(Part(ring.behind(step)));
        ring.take(Part(ring.behind(step + 1)), if step < lap { Mode::Reduce } else { Mode::Copy });
    }
    ring.phase.finish()
}

pub(super) fn all_gather(topology: &Topology, rank: Rank) -> Phase {
    let mut ring = Ring::new(topology, rank);
    ring.phase.local(Input(0), Output(rank), Mode::Copy);
    for step in 0..topology.size() - 1 {
        ring.pass_on(Output(ring.behind(step)));
        ring.take(Output(ring.behind(step + 1)), Mode::Copy);
    }
    ring.phase.finish()
}

/// The inputs stay as they are, so the sums on their way round take turns in two scratch slots.
pub(super) fn reduce_scatter(topology: &Topology, rank: Rank) -> Phase {
    let mut ring = Ring::new(topology, rank);
    let mut sum = Place::from(Input(ring.behind(1)));
    if topology.size() == 1 {
        ring.phase.local(sum, Output(0), Mode::Copy);
    }
    for step in 0..topology.size() - 1 {
        ring.pass_on(sum);
        let owner = ring.behind(step + 2);
        sum = if owner == rank { Output(0).into() } else { Place::Scratch(step % 2, Input(owner)) };
        ring.phase.local(Input(owner), sum, Mode::Copy);
        ring.take(sum, Mode::Reduce);
    }
    ring.phase.finish()
}
