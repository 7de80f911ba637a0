use std::ops::{Range, RangeInclusive};

use super::collective::{Algorithm, Collective};
use super::prices::Prices;
use crate::{LinkCost, Rank, WorldSize};

/// With more ranks than this, the others would wait too long for the one that serves them all.
const SIZES_WITH_HUB: RangeInclusive<usize> = 3..=16;

/// What the choice of a plan depends on. Every rank of a group has the same one, and nothing in it is
/// measured, so every run reduces in the same order.
#[derive(Clone, Debug)]
pub struct Topology {
    /// The ranks with those of each host side by side.
    order: Vec<Rank>,
    positions: Vec<usize>,
    /// The positions of each host's ranks.
    hosts: Vec<Range<usize>>,
    prices: Prices,
    rounds: Vec<usize>,
    cost: LinkCost,
    pub(super) preferred: Option<Algorithm>,
}

impl Topology {
    /// Describes a group from the host of each rank and the cost of its dearest link.
    pub fn new(hosts: &[usize], cost: LinkCost) -> Self {
        let mut order: Vec<Rank> = (0..hosts.len()).collect();
        order.sort_by_key(|&rank| hosts[rank]);
        let mut positions = vec![0; order.len()];
        for (position, &rank) in order.iter().enumerate() {
            positions[rank] = position;
        }
        let range = |ranks: &[Rank]| positions[ranks[0]]..positions[ranks[0]] + ranks.len();
        let hosts: Vec<_> = order.chunk_by(|a, b| hosts[*a] == hosts[*b]).map(range).collect();
        let prices = Prices::of(cost, hosts.len());
        let rounds = rounds(order.len(), prices.radix);
        Self { order, positions, hosts, prices, rounds, cost, preferred: None }
    }

    /// Overrides the cost model for every call that `algorithm` can run.
    #[must_use]
    pub fn preferring(self, algorithm: Option<Algorithm>) -> Self {
        Self { preferred: algorithm, ..self }
    }

    pub(super) fn can_run(&self, collective: Collective, algorithm: Algorithm, len: usize) -> bool {
        match (collective, algorithm) {
            (Collective::Barrier, _) => algorithm == Algorithm::Eager,
            (_, Algorithm::Eager) => {
                let reaches_all = self.has_hub() || self.size() <= self.radix();
                len <= self.eager_len(collective)
                    && (reaches_all || collective == Collective::AllReduce)
            }
            (_, Algorithm::Direct) => true,
            (_, Algorithm::Ring) => !collective.is_pairwise(),
            (_, Algorithm::Hosts) => {
                collective == Collective::AllReduce && (2..self.size()).contains(&self.hosts.len())
            }
        }
    }

    /// The longest block that can be eager. A handshake never waits for room on a link, so all that a rank
    /// sends in one is held to a segment.
    pub(super) fn eager_len(&self, collective: Collective) -> usize {
        use Collective::{AllGather, AllToAll, ReduceScatter};
        let blocks = match collective {
            _ if !self.has_hub() => self.handshake_messages().max(1),
            AllGather | AllToAll | ReduceScatter => (self.size() - 1).pow(2),
            _ => self.size() - 1,
        };
        self.segment_len() / blocks
    }

    /// Whether handshakes go through a [hub](super::hub).
    pub(super) fn has_hub(&self) -> bool {
        self.hosts.len() == 1 && !self.is_in_memory() && SIZES_WITH_HUB.contains(&self.size())
    }

    pub(super) fn is_in_memory(&self) -> bool {
        self.cost == LinkCost::MEMORY
    }

    pub(super) fn handshake_messages(&self) -> usize {
        self.rounds.iter().map(|ranks| ranks - 1).sum()
    }

    /// How many bytes of each block the body moves at a time.
    pub fn segment_len(&self) -> usize {
        self.prices.segment_len
    }

    /// How many hosts pass on what one sends to another. Only a chain waits for that.
    pub(super) fn relays(&self, collective: Collective, algorithm: Algorithm) -> usize {
        match (collective, algorithm) {
            (Collective::Broadcast(_) | Collective::Reduce(_), Algorithm::Ring) => {
                self.hosts.len().saturating_sub(2)
            }
            _ => 0,
        }
    }

    pub(super) fn prices(&self) -> Prices {
        self.prices
    }

    pub(super) fn hosts(&self) -> &[Range<usize>] {
        &self.hosts
    }

    pub(super) fn size(&self) -> WorldSize {
        self.order.len()
    }

    pub(super) fn radix(&self) -> usize {
        self.prices.radix
    }

    /// How many ranks exchange with each other in each round of the handshake.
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
