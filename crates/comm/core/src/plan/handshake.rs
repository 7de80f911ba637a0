//! The handshake: a butterfly exchange, after which every rank has heard from every other.
//!
//! In each round the ranks form small sets, and each sends to all others of its set. Ranks that do
//! not fill a set hand their part to a partner first, and get the result from it last. With `n`
//! ranks and sets of `k` it takes about log_k(n) message times. On loopback a [`hub`] takes its place.

use super::{
    Block, Collective, Mode, Phase, PhaseBuilder, Place, Send, Source, Topology, Write, hub,
};
use crate::{Rank, WorldSize};

pub(super) fn barrier(topology: &Topology, rank: Rank) -> Phase {
    eager(Collective::Barrier, Phase::default(), topology, rank)
}

/// The handshake that does all of `collective`, whose direct `transfers` are given.
pub(super) fn eager(
    collective: Collective,
    transfers: Phase,
    topology: &Topology,
    rank: Rank,
) -> Phase {
    match collective {
        _ if topology.has_hub() => hub::handshake(collective, rank, topology.size()),
        Collective::Barrier => exchange(topology, rank, None),
        Collective::AllReduce => exchange(topology, rank, Some(Block::Output(0))),
        _ => carrying(transfers, rank, topology.size()),
    }
}

fn exchange(topology: &Topology, rank: Rank, block: Option<Block>) -> Phase {
    let data = block.map_or(Place::Nothing, Place::Block);
    let position = topology.position(rank);
    let inner: usize = topology.rounds().iter().product();
    let mut phase = PhaseBuilder::default();

    if position >= inner {
        let partner = topology.rank_at(position - inner);
        phase.send(partner, data);
        phase.receive(partner, data, Mode::Copy);
        return phase.finish();
    }
    let extra = (position + inner < topology.size()).then(|| topology.rank_at(position + inner));
    if let Some(extra) = extra {
        phase.receive(extra, data, Mode::Reduce);
    }
    let mut stride = 1;
    for &set_size in topology.rounds() {
        let own = position / stride % set_size;
        let member = |index: usize| topology.rank_at(position - own * stride + index * stride);
        for offset in 1..set_size {
            phase.send(member((own + offset) % set_size), data);
        }
        // All members must add in one order, so those before this rank are summed on the side.
        let aside = block.filter(|_| own > 1).map(|block| Place::Scratch(0, block));
        for index in 0..set_size {
            match aside {
                Some(aside) if index == 0 => phase.receive(member(index), aside, Mode::Copy),
                Some(aside) if index < own => phase.receive(member(index), aside, Mode::Reduce),
                Some(aside) if index == own => phase.local(aside, data, Mode::Reduce),
                None if index == own => {}
                _ => phase.receive(member(index), data, Mode::Reduce),
            }
        }
        stride *= set_size;
    }
    if let Some(extra) = extra {
        phase.send(extra, data);
    }
    phase.finish()
}

/// Makes a handshake of one round out of `transfers`, which has at most one message for each pair of
/// ranks, by adding an empty message for every other pair.
fn carrying(mut transfers: Phase, rank: Rank, size: WorldSize) -> Phase {
    let mut empty = PhaseBuilder::default();
    for peer in (0..size).filter(|peer| *peer != rank) {
        if transfers.sends.iter().all(|send| send.to != peer) {
            empty.send(peer, Place::Nothing);
        }
        if transfers.writes.iter().all(|write| write.from != Source::Peer(peer)) {
            empty.receive(peer, Place::Nothing, Mode::Copy);
        }
    }
    let Phase { sends, writes, .. } = empty.finish();
    transfers.sends.extend(sends.into_iter().map(|send| Send { after: 0, ..send }));
    transfers.writes.extend(writes.into_iter().map(|write| Write { after: 0, ..write }));
    transfers
}
