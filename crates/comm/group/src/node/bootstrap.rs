use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use burnring_control::Job;
use burnring_core::{
    Bootstrap, CommError, CommResult, ErrorKind, Rank, Store, StoreEntries, WorldSize,
};

/// The job as one transport, backend or group sees it: with its own ranks, keys and secrets.
#[derive(Clone)]
pub(crate) struct View {
    pub(crate) job: Arc<Job>,
    pub(crate) members: Arc<[Rank]>,
    pub(crate) rank: Rank,
    pub(crate) name: String,
}

impl Bootstrap for View {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn world_size(&self) -> WorldSize {
        self.members.len()
    }

    fn host_of(&self, rank: Rank) -> usize {
        self.job.host_of(self.members[rank])
    }

    fn local_address(&self) -> IpAddr {
        self.job.local_address()
    }

    fn store(&self) -> Store {
        Store::new(Arc::new(self.clone()))
    }

    fn secret(&self, purpose: &str) -> [u8; 32] {
        self.job.secret(&format!("{}/{purpose}", self.name))
    }

    fn connect_timeout(&self) -> Duration {
        self.job.connect_timeout()
    }
}

impl StoreEntries for View {
    fn set(&self, key: &str, value: &[u8]) -> CommResult<()> {
        self.job.store().scoped(&self.name).set(key, value)
    }

    fn get(&self, key: &str, writer: Option<Rank>) -> CommResult<Vec<u8>> {
        let store = self.job.store().scoped(&self.name);
        let Some(writer) = writer else { return store.get(key) };
        let writer = self.members.get(writer).ok_or_else(|| {
            let message = format!("rank {writer} is not in this group of {}", self.members.len());
            CommError::new(ErrorKind::InvalidCall, message)
        })?;
        store.get_from(*writer, key)
    }
}
