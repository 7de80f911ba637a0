mod copier;
mod doorbell;
mod handover;
mod link;
mod loans;
mod mapping;
mod region;
mod ring;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use burnring_core::{Bootstrap, CommResult, Link, Rank, RankList, Transport, warn};

pub(crate) use region::Region;

/// The most that a rank maps for all its peers together, until the rings reach their least size.
const MAPPED_LEN: usize = 16 << 20;
const MIN_RING_LEN: usize = 16 << 10;
const MAX_RING_LEN: usize = 1 << 20;
/// Writing to a line that is still in the reader's private cache is several times as slow as to one
/// that has left it. So a rank's rings are together longer than such a cache.
const CYCLED_LEN: usize = 2 << 20;
/// With many peers, rings of this length are enough for that, and longer ones crowd the shared cache.
const AMPLE_RING_LEN: usize = 256 << 10;

/// The length of each ring of a rank that has `peers` peers: a power of two.
fn ring_len(peers: usize) -> usize {
    let wanted = (CYCLED_LEN / peers).max(AMPLE_RING_LEN);
    let affordable = MAPPED_LEN / (2 * peers);
    1 << wanted.min(affordable).clamp(MIN_RING_LEN, MAX_RING_LEN).ilog2()
}

pub(crate) struct SharedMemory(Arc<dyn Bootstrap>);

impl SharedMemory {
    pub(crate) fn new(bootstrap: Arc<dyn Bootstrap>) -> Self {
        Self(bootstrap)
    }
}

impl Transport for SharedMemory {
    fn reaches(&self, peer: Rank) -> bool {
        self.0.host_of(peer) == self.0.host_of(self.0.rank())
    }

    fn connect(&mut self, peers: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
        if peers.is_empty() {
            return Ok(HashMap::new());
        }
        let mut links = HashMap::new();
        let mut failures: Vec<(String, Vec<Rank>)> = Vec::new();
        for (peer, link) in handover::connect(&*self.0, peers, ring_len(peers.len()))? {
            match link {
                Ok(link) => drop(links.insert(peer, Box::new(link) as Box<dyn Link>)),
                Err(error) => {
                    match failures.iter_mut().find(|(text, _)| *text == error.to_string()) {
                        Some((_, ranks)) => ranks.push(peer),
                        None => failures.push((error.to_string(), vec![peer])),
                    }
                }
            }
        }
        for (cause, ranks) in failures {
            let (rank, ranks) = (self.0.rank(), RankList(&ranks));
            warn(format_args!("rank {rank} cannot share memory with {ranks}: {cause}"));
        }
        Ok(links)
    }
}

pub(crate) fn probe() -> io::Result<()> {
    ring::Mapped::new(ring::Mapped::create_file(MAX_RING_LEN)?).map(drop)
}

#[cfg(test)]
mod tests {
    #[test]
    fn rings_shrink_as_peers_grow() {
        let kibibytes =
            [1, 2, 3, 4, 5, 32, 33, 512, 1023].map(|peers| super::ring_len(peers) >> 10);
        assert_eq!(kibibytes, [1024, 1024, 512, 512, 256, 256, 128, 16, 16]);
    }
}
