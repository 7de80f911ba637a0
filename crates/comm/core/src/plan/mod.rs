//! Plans: the transfers that make up a collective, listed before any byte moves.
//!
//! A plan names *blocks* and knows no lengths, so one plan serves all calls of its kind, and can be
//! checked on symbols. It has two phases:
//!
//! - The *handshake* has the same messages for every collective of a group. Ranks that make different
//!   calls therefore still hear from each other, and find out. Small payloads go with it, *eagerly*.
//! - The *body* moves larger payloads. It is run once for each *segment* of the blocks, which keeps
//!   the data in cache and lets one segment be reduced while the next arrives.
//!
//! # The algorithms
//!
//! The model in `cost` picks one for each call. With `n` ranks on `h` hosts:
//!
//! | Algorithm | Used for | Message times | Share of an all-reduce's buffer on the busiest link |
//! |---|---|---|---|
//! | `eager` | Short payloads | log₈ n on shared memory, log₄ n on TCP | All, for each message |
//! | `direct`, or a wide tree | Longer ones on one host, middling ones on several | The handshake and 2 | 2(n-1)/n for each rank of a host |
//! | `ring`, or a chain | Long ones on several hosts, long broadcasts and reduces | The handshake and 2(n-1) | 2(n-1)/n |
//! | `hosts` | All-reduce where hosts have several ranks | The handshake and 2h | 2(h-1)/h |
//!
//! Collectives other than all-reduce go eagerly only up to 8 ranks, or 4 on TCP. On loopback TCP, 3
//! to 16 ranks meet at a `hub`, which carries any collective in two message times. There, and on two
//! ranks in shared memory, a call is eager if it fits in a segment, and otherwise direct.
//!
//! Two segments are under way at a time, or up to 32 between distant hosts. A chain through several
//! hosts has shorter segments, so that all its links soon work at once.
//!
//! The tests in `symbolic` show that each input is counted once, that all ranks reduce in one
//! order, and that nothing deadlocks even with no buffering.

mod cache;
mod collective;
mod cost;
mod direct;
mod handshake;
mod hosts;
mod hub;
mod phase;
mod prices;
mod ring;
#[cfg(test)]
mod symbolic;
mod topology;
mod tree;

pub use cache::Plans;
pub use collective::{Algorithm, Collective};
pub(crate) use phase::{
    Block, Mode, Phase, PhaseBuilder, Place, Send, Source, Write, relayed_segment_len,
};
pub(crate) use prices::LANES;
pub use topology::Topology;

use crate::Rank;

/// What one rank does in one collective.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub(crate) handshake: Phase,
    pub(crate) body: Phase,
}

impl Plan {
    /// Whether anything follows the handshake.
    pub fn has_body(&self) -> bool {
        !(self.body.sends.is_empty() && self.body.writes.is_empty())
    }

    /// Lists what `rank` does. `algorithm` is one that [`Topology::choose`] may pick.
    pub fn new(
        collective: Collective,
        algorithm: Algorithm,
        topology: &Topology,
        rank: Rank,
    ) -> Self {
        let size = topology.size();
        let fan_out = match algorithm {
            Algorithm::Eager => size,
            Algorithm::Direct => topology.radix(),
            Algorithm::Ring | Algorithm::Hosts => 1,
        };
        let transfers = match (collective, algorithm) {
            (Collective::Barrier, _) => return Self::of(handshake::barrier(topology, rank)),
            (Collective::AllReduce, Algorithm::Eager) => Phase::default(),
            (Collective::AllReduce, Algorithm::Direct) => direct::all_reduce(rank, size),
            (Collective::AllReduce, Algorithm::Ring) => ring::all_reduce(topology, rank),
            (Collective::AllReduce, Algorithm::Hosts) => hosts::all_reduce(topology, rank),
            (Collective::AllGather, Algorithm::Ring) => ring::all_gather(topology, rank),
            (Collective::AllGather, _) => direct::all_gather(rank, size),
            (Collective::ReduceScatter, Algorithm::Ring) => ring::reduce_scatter(topology, rank),
            (Collective::ReduceScatter, _) => direct::reduce_scatter(rank, size),
            (Collective::Broadcast(root), _) => tree::broadcast(topology, rank, root, fan_out),
            (Collective::Reduce(root), _) => tree::reduce(topology, rank, root, fan_out),
            (Collective::Gather(root), _) => direct::gather(rank, size, root),
            (Collective::Scatter(root), _) => direct::scatter(rank, size, root),
            (Collective::AllToAll, _) => direct::all_to_all(rank, size),
        };
        match algorithm {
            Algorithm::Eager if collective.is_pairwise() => {
                let handshake = handshake::eager(collective, transfers.clone(), topology, rank);
                let shortest = topology.eager_len(collective) + 1;
                let handshake = Phase { too_long: Some(shortest), ..handshake };
                Self { handshake, body: Phase { shortest, ..transfers } }
            }
            Algorithm::Eager => Self::of(handshake::eager(collective, transfers, topology, rank)),
            _ => {
                let relays = topology.relays(collective, algorithm);
                let body = Phase { relays, lanes: Some(topology.prices().lanes), ..transfers };
                Self { handshake: handshake::barrier(topology, rank), body }
            }
        }
    }

    fn of(handshake: Phase) -> Self {
        Self { handshake, body: Phase::default() }
    }
}
