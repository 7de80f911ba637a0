use std::fmt;
use std::sync::Arc;

use crate::{CommResult, Rank};

/// A key-value store that every rank of a group can read and write, meant for small facts such as
/// addresses. It outlives any one rank, but not this process's last group of the job.
///
/// A key has at most about 1 KiB and a value 1 MiB. A failure here does not end the group.
#[derive(Clone)]
pub struct Store {
    entries: Arc<dyn StoreEntries>,
    prefix: String,
}

/// Where a [`Store`] keeps its entries.
pub trait StoreEntries: Send + Sync {
    /// See [`Store::set`].
    fn set(&self, key: &str, value: &[u8]) -> CommResult<()>;

    /// See [`Store::get`]. `writer` is the rank that is to set the key, if it is known.
    fn get(&self, key: &str, writer: Option<Rank>) -> CommResult<Vec<u8>>;
}

impl Store {
    /// Creates a view of all of `entries`.
    #[doc(hidden)]
    pub fn new(entries: Arc<dyn StoreEntries>) -> Self {
        Self { entries, prefix: String::new() }
    }

    /// Returns a view in which `key` stands for `scope/key` of this store.
    #[must_use]
    pub fn scoped(&self, scope: impl fmt::Display) -> Self {
        Self { entries: Arc::clone(&self.entries), prefix: format!("{}{scope}/", self.prefix) }
    }

    /// Publishes `value` under `key`. A key is set once, by one rank.
    pub fn set(&self, key: &str, value: impl AsRef<[u8]>) -> CommResult<()> {
        self.entries.set(&format!("{}{key}", self.prefix), value.as_ref())
    }

    /// Returns the value of `key`, waiting for it until the connect timeout.
    pub fn get(&self, key: &str) -> CommResult<Vec<u8>> {
        self.entries.get(&format!("{}{key}", self.prefix), None)
    }

    /// Like [`get`](Self::get), for a key that `writer` is to set. If that rank is lost first, the
    /// wait ends at once and the error names it.
    pub fn get_from(&self, writer: Rank, key: &str) -> CommResult<Vec<u8>> {
        self.entries.get(&format!("{}{key}", self.prefix), Some(writer))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
