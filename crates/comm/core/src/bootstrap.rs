use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use crate::{Backend, CommResult, Rank, Store, WorldSize};

/// What a transport or a backend knows while it connects: who the ranks are, and how to reach them
/// before it has connections of its own.
///
/// burnring implements this and passes it to each opener. Ranks are those of the job for a transport,
/// and those of the group for a backend.
pub trait Bootstrap: Send + Sync {
    /// This process's rank.
    fn rank(&self) -> Rank;

    /// How many ranks there are.
    fn world_size(&self) -> WorldSize;

    /// The number of the host that `rank` runs on. Ranks with one number share a kernel and a
    /// network namespace.
    fn host_of(&self, rank: Rank) -> usize;

    /// The address of the network interface on which the other ranks reach this one.
    fn local_address(&self) -> IpAddr;

    /// A store for exchanging addresses. Its keys clash with nobody else's.
    fn store(&self) -> Store;

    /// A secret that only the job's ranks can derive, different for each job and each `purpose`.
    ///
    /// A listener keeps strangers out by asking each caller for one, such as that of `"2 calls 0"`.
    fn secret(&self, purpose: &str) -> [u8; 32];

    /// How long connecting may take.
    fn connect_timeout(&self) -> Duration;

    /// How long a call may wait for a living rank.
    fn timeout(&self) -> Duration {
        self.connect_timeout()
    }

    /// This process's number among the job's ranks on its host, the same in every subgroup.
    fn local_rank(&self) -> usize {
        (0..self.rank()).filter(|rank| self.host_of(*rank) == self.host_of(self.rank())).count()
    }

    /// The name of the interface that has the [local address](Self::local_address).
    fn interface_name(&self) -> Option<String> {
        None
    }

    /// Fails once a backend's group has failed, or one of its ranks has died or frozen. An opener that
    /// waits for other ranks looks at this meanwhile. For a transport it never fails:
    /// [`Store::get_from`] is the wait that ends when a peer is lost.
    fn check(&self) -> CommResult<()> {
        Ok(())
    }

    /// For a backend, its group's native one. All members must call it alike, and only while they open
    /// the backend or are in a call to it. A lost rank fails such a call.
    fn native(&self) -> Option<Arc<dyn Backend>> {
        None
    }

    /// Says goodbye to all ranks of the job, for a process that exits but has to wait for them first.
    #[doc(hidden)]
    fn leave(&self) {}
}
