use super::{Algorithm, Collective};
use crate::{LinkCost, Rank, WorldSize};

/// What the choice of a plan depends on. Every rank of a group has the same one, and nothing in it is
/// measured, so every run reduces in the same order.
#[derive(Clone, Debug)]
pub struct Topology {
    /// The ranks with those of each host side by side.
    order: Vec<Rank>,
    positions: Vec<usize>,
    one_host: bool,
    tuning: Tuning,
    rounds: Vec<usize>,
}

#[derive(Clone, Copy, Debug)]
struct Tuning {
    /// The most ranks that exchange with each other in one round of the opening.
    radix: usize,
    /// The most bytes that a rank sends in an opening. Beyond it, the body's fewer bytes are worth
    /// its extra messages.
    riding_len: usize,
    segment_len: usize,
}

const MEMORY: Tuning = Tuning { radix: 8, riding_len: 16 << 10, segment_len: 64 << 10 };
const SOCKET: Tuning = Tuning { radix: 4, riding_len: 256 << 10, segment_len: 256 << 10 };

/// From this length of a block, the bytes cost more than a ring's many steps.
const RING_BLOCK_LEN: usize = 64 << 10;

impl Topology {
    /// Describes a group from the host of each rank and the cost of its dearest link.
    pub fn new(hosts: &[usize], cost: LinkCost) -> Self {
        let mut order: Vec<Rank> = (0..hosts.len()).collect();
        order.sort_by_key(|&rank| hosts[rank]);
        let mut positions = vec![0; order.len()];
        for (position, &rank) in order.iter().enumerate() {
            positions[rank] = position;
        }
        let tuning = if cost == LinkCost::MEMORY { MEMORY } else { SOCKET };
        let one_host = hosts.iter().all(|host| *host == hosts[0]);
        Self { order, positions, one_host, tuning, rounds: rounds(hosts.len(), tuning.radix) }
    }

    /// Picks the algorithm for a call whose longest block has `len` bytes.
    pub fn choose(&self, collective: Collective, len: usize) -> Algorithm {
        let messages: usize = self.rounds.iter().map(|ranks| ranks - 1).sum();
        let rides = self.can_ride(collective) && len <= self.tuning.riding_len / messages.max(1);
        let ring = match collective {
            Collective::Broadcast(_) | Collective::Reduce(_) => len >= 2 * self.segment_len(),
            Collective::AllReduce => !self.one_host && len / self.size() >= RING_BLOCK_LEN,
            Collective::AllGather | Collective::ReduceScatter => {
                !self.one_host && len >= RING_BLOCK_LEN
            }
            _ => false,
        };
        match (rides, ring) {
            (true, _) => Algorithm::Riding,
            (false, true) => Algorithm::Ring,
            (false, false) => Algorithm::Direct,
        }
    }

    pub(super) fn can_ride(&self, collective: Collective) -> bool {
        match collective {
            Collective::Barrier | Collective::AllReduce => true,
            // No rank need know all their lengths, so the ranks could not choose alike.
            Collective::Gather(_) | Collective::Scatter(_) | Collective::AllToAll => false,
            _ => self.size() <= self.radix(),
        }
    }

    /// How many bytes of each block the body moves at a time.
    pub fn segment_len(&self) -> usize {
        self.tuning.segment_len
    }

    pub(super) fn size(&self) -> WorldSize {
        self.order.len()
    }

    pub(super) fn radix(&self) -> usize {
        self.tuning.radix
    }

    /// How many ranks exchange with each other in each round of the opening.
    pub(super) fn rounds(&self) -> &[usize] {
        &self.rounds
    }

    pub(super) fn position(&self, rank: Rank) -> usize {
        self.positions[rank]
    }

    /// The rank at `position`, counted round and round the ring.
    pub(super) fn rank_at(&self, position: usize) -> Rank {
        self.order[position % self.size()]
    }
}

/// Factors the largest number up to `size` that needs no more rounds than `size` must. That number
/// is over half of `size`, so each rank that is left over finds a partner of its own.
fn rounds(size: WorldSize, radix: usize) -> Vec<usize> {
    let fewest = if size > 1 { (size - 1).ilog(radix) as usize + 1 } else { 0 };
    let factored = |mut rest: usize| {
        let mut factors = Vec::new();
        while rest > 1 {
            let factor = (2..=radix).rev().find(|factor| rest.is_multiple_of(*factor))?;
            factors.push(factor);
            rest /= factor;
        }
        (factors.len() <= fewest).then_some(factors)
    };
    (1..=size).rev().find_map(factored).unwrap_or_default()
}
