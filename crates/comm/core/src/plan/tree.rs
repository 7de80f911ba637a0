//! Broadcast and reduce along a tree.
//!
//! A wide tree has few levels and suits short payloads. With a fan-out of one it is a chain, along
//! which segments follow each other, so that a long payload costs about one transfer.

use super::Block::{Input, Output};
use super::{Mode, Phase, PhaseBuilder, Place, Topology};
use crate::Rank;

/// The parent and the children of `rank`.
fn family(
    topology: &Topology,
    rank: Rank,
    root: Rank,
    fan_out: usize,
) -> (Option<Rank>, Vec<Rank>) {
    let (size, first) = (topology.size(), topology.position(root));
    let node = (topology.position(rank) + size - first) % size;
    let rank_of = |node: usize| topology.rank_at(first + node);
    let children = node * fan_out + 1..size.min((node + 1) * fan_out + 1);
    (node.checked_sub(1).map(|node| rank_of(node / fan_out)), children.map(rank_of).collect())
}

pub(super) fn broadcast(topology: &Topology, rank: Rank, root: Rank, fan_out: usize) -> Phase {
    let (parent, children) = family(topology, rank, root, fan_out);
    let mut phase = PhaseBuilder::default();
    if let Some(parent) = parent {
        phase.receive(parent, Output(0), Mode::Copy);
    }
    for child in children {
        phase.send(child, Output(0));
    }
    phase.finish()
}

pub(super) fn reduce(topology: &Topology, rank: Rank, root: Rank, fan_out: usize) -> Phase {
    let (parent, children) = family(topology, rank, root, fan_out);
    let mut phase = PhaseBuilder::default();
    let sum = match parent {
        None => Output(0).into(),
        Some(_) if children.is_empty() => Input(0).into(),
        Some(_) => {
            let scratch = Place::Scratch(0, Input(0));
            phase.local(Input(0), scratch, Mode::Copy);
            scratch
        }
    };
    for child in children {
        phase.receive(child, sum, Mode::Reduce);
    }
    if let Some(parent) = parent {
        phase.send(parent, sum);
    }
    phase.finish()
}
