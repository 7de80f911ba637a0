use std::collections::BTreeMap;
use std::sync::Arc;

use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use parking_lot::Mutex;

/// How many samples each shard has that was read to its end. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct ShardLengths(Arc<Mutex<BTreeMap<usize, u64>>>);

impl ShardLengths {
    pub(crate) fn all(&self) -> Vec<(usize, u64)> {
        Vec::from_iter(self.0.lock().clone())
    }

    pub(crate) fn extend(&self, more: impl IntoIterator<Item = (usize, u64)>) {
        self.0.lock().extend(more);
    }

    /// Gives every rank those that any knows.
    pub(crate) fn share(&self, group: &ProcessGroup) -> CommResult<()> {
        group.all_gather_object(&self.all()).map(|all| self.extend(all.into_iter().flatten()))
    }

    pub(super) fn get(&self, shard: usize) -> Option<u64> {
        self.0.lock().get(&shard).copied()
    }

    /// Returns the length that was known before, or else `len`.
    pub(super) fn note(&self, shard: usize, len: u64) -> u64 {
        *self.0.lock().entry(shard).or_insert(len)
    }

    pub(super) fn are_all_zero(&self, shards: usize) -> bool {
        let known = self.0.lock();
        known.len() == shards && known.values().all(|&len| len == 0)
    }
}
