//! The cost model, which estimates how long each algorithm takes.
//!
//! Its prices are round figures for a class of link. They are declared and never measured, so that
//! every run picks the same algorithm and gives the same bits. A group with one socket is priced as
//! sockets, but for the steps that an algorithm keeps within a host. In a gather, a scatter or an
//! all-to-all the two ends of each block decide by its length whether it is eager.

use super::collective::{Algorithm, Collective};
use super::prices::MEMORY;
use super::{Topology, relayed_segment_len};

const REDUCING_A_BYTE: f64 = 0.05;
/// How much more a byte costs when several hosts send to one at once.
const CROWDING: f64 = 1.25;

impl Topology {
    /// Picks the algorithm for a call whose longest block has `len` bytes.
    pub fn choose(&self, collective: Collective, len: usize) -> Algorithm {
        let len = if collective.is_pairwise() { 0 } else { len };
        let able = |algorithm: &Algorithm| self.can_run(collective, *algorithm, len);
        let time = |algorithm: &Algorithm| self.estimate(collective, *algorithm, len);
        let cheapest =
            || Algorithm::ALL.into_iter().filter(able).min_by(|a, b| time(a).total_cmp(&time(b)));
        (self.preferred.filter(able))
            .or_else(|| self.best_for_one_host(collective, len))
            .or_else(cheapest)
            .unwrap_or(Algorithm::Direct)
    }

    /// On one host the limit is the cores and their caches, of which the prices know nothing. These are
    /// the cases in which `cargo xtask bench` shows that to matter.
    fn best_for_one_host(&self, collective: Collective, len: usize) -> Option<Algorithm> {
        let share = len / self.size();
        let has_several_peers = self.hosts().len() == 1 && self.size() > 2;
        // The fewest messages are then the least work.
        let counts_messages = self.has_hub() || self.size() == 2 && self.is_in_memory();
        Some(match collective {
            _ if counts_messages && self.can_run(collective, Algorithm::Eager, len) => {
                Algorithm::Eager
            }
            // A rank then writes to one link only, whose buffer stays in its cache.
            Collective::AllReduce if has_several_peers && share >= 32 << 10 => Algorithm::Ring,
            // On loopback the sender does most of the work, which a chain shares out.
            Collective::Broadcast(_) if self.has_hub() && share >= 128 << 10 => Algorithm::Ring,
            _ if counts_messages => Algorithm::Direct,
            _ => return None,
        })
    }

    /// The nanoseconds that `algorithm` adds to a barrier, when the longest block has `len` bytes.
    pub(super) fn estimate(&self, collective: Collective, algorithm: Algorithm, len: usize) -> f64 {
        use {Algorithm::*, Collective::*};
        let link = self.prices();
        let relays = self.relays(collective, algorithm);
        let segment = len.min(relayed_segment_len(link.segment_len, len, relays)) as f64;
        let (len, ranks, hosts) = (len as f64, self.size() as f64, self.hosts().len() as f64);
        let (peers, part) = (ranks - 1.0, len / ranks);
        let local = self.hosts().iter().map(|host| host.len()).max().unwrap_or(1) as f64;
        // How many blocks cross the busiest link when each rank sends one to every other.
        let all_pairs = match self.hosts().len() {
            1 => peers,
            2 => local * (ranks - local),
            _ => local * (ranks - local) * CROWDING,
        };
        let handshake = self.handshake_messages() as f64;
        let fan_out = peers.min(link.radix as f64);
        let levels = f64::from((self.size() - 1).max(1).ilog(link.radix + 1) + 1);
        // How many edges of a tree, which knows nothing of hosts, share the busiest link.
        let branches = if hosts == 1.0 { fan_out } else { (ranks - local).min(local * fan_out) };
        let far_steps = if hosts == 1.0 { peers } else { hosts - 1.0 };

        let moving = match (collective, algorithm) {
            // A parent adds straight from shared memory, while its children do the copying.
            (Reduce(_), Direct) if self.is_in_memory() => {
                link.time(levels, levels * fan_out, segment)
            }
            (AllReduce, Eager) => link.time(0.0, 0.0, handshake * len * all_pairs / peers.max(1.0)),
            (AllReduce, Direct) => 2.0 * link.time(1.0, peers, all_pairs * part),
            (AllReduce, Ring) => 2.0 * link.time(peers, peers, peers * part),
            (AllReduce, Hosts) => {
                let within = MEMORY.time(1.0, ranks - hosts, (ranks - hosts) * part);
                2.0 * (within + (hosts - 1.0) * link.time(1.0, 1.0, len / hosts))
            }
            (Broadcast(_) | Reduce(_), Eager) => link.time(0.0, 0.0, branches * len),
            (Broadcast(_) | Reduce(_), Direct) => link.time(
                levels,
                levels * fan_out,
                branches * len + fan_out * (levels - 1.0) * segment,
            ),
            (Broadcast(_) | Reduce(_), _) => {
                let near = (peers - far_steps) * MEMORY.time(1.0, 1.0, segment);
                let rest = link.time(0.0, (len - segment) / segment.max(1.0), len - segment);
                near + far_steps * link.time(1.0, 1.0, segment) + rest
            }
            (_, Eager) => link.time(0.0, 0.0, all_pairs * len),
            (_, Direct) => link.time(1.0, peers, all_pairs * len),
            (_, Ring | Hosts) => link.time(peers, peers, peers * len),
        };
        let reduced = match (collective, algorithm) {
            (AllReduce, Eager) => handshake * len,
            (AllReduce, _) => peers * part,
            (Reduce(_), Eager | Direct) => fan_out * len,
            (Reduce(_), _) => len,
            _ => 0.0,
        };
        moving + reduced * REDUCING_A_BYTE
    }
}

#[cfg(test)]
mod tests {
    use super::Algorithm::*;
    use super::Collective::*;
    use super::*;
    use crate::LinkCost;

    #[test]
    fn short_calls_save_hops_and_long_ones_save_the_network_card() {
        for (hosts, ranks_each, collective, len, expected) in [
            (1, 2, AllReduce, 1 << 10, Eager),
            (1, 8, AllReduce, 64 << 10, Direct),
            (1, 8, AllReduce, 1 << 20, Ring),
            (1, 2, AllReduce, 1 << 20, Direct),
            (1, 4, Reduce(0), 1 << 20, Direct),
            (1, 8, Reduce(0), 16 << 20, Ring),
            (4, 1, Broadcast(0), 64 << 10, Ring),
            (4, 1, Reduce(0), 64 << 10, Ring),
            (8, 1, AllReduce, 8, Eager),
            (8, 1, AllReduce, 64 << 20, Ring),
            (2, 4, AllReduce, 4 << 20, Hosts),
            (2, 8, Broadcast(0), 512 << 10, Ring),
            (2, 32, Reduce(0), 4 << 20, Ring),
            (8, 1, Broadcast(0), 1 << 20, Ring),
            (64, 1, Broadcast(0), 1 << 10, Direct),
            (4, 4, AllGather, 1 << 20, Ring),
        ] {
            let places = Vec::from_iter((0..hosts * ranks_each).map(|rank| rank / ranks_each));
            let link = if hosts == 1 { LinkCost::MEMORY } else { LinkCost::SOCKET };
            let chosen = Topology::new(&places, link).choose(collective, len);
            assert_eq!(chosen, expected, "{collective:?} of {len} on {hosts} x {ranks_each}");
        }
    }

    #[test]
    fn on_loopback_short_calls_save_messages_and_long_ones_share_the_work() {
        let topology = Topology::new(&[0; 4], LinkCost::SOCKET);
        let choices = |call| [64 << 10, 256 << 10, 1 << 20].map(|len| topology.choose(call, len));
        assert_eq!(choices(AllReduce), [Eager, Ring, Ring]);
        assert_eq!(choices(Broadcast(1)), [Eager, Direct, Ring]);
        assert_eq!(choices(Reduce(1)), [Eager, Direct, Direct]);
    }

    #[test]
    fn a_longer_chain_has_shorter_segments() {
        let segment = |len: usize, relays| relayed_segment_len(512 << 10, len << 10, relays) >> 10;
        assert_eq!([0, 2, 6, 62].map(|relays| segment(1 << 10, relays)), [512, 64, 32, 16]);
        assert_eq!(segment(1 << 20, 6), 512);
    }
}
