use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind, Rank, WorldSize};
use parking_lot::{Condvar, Mutex};

const MAX_KEY_BYTES: usize = 1024;
const MAX_VALUE_BYTES: usize = 1 << 20;

/// Divided equally among the ranks, so that each can tell by itself whether a write fits.
const MAX_STORE_BYTES: usize = 256 << 20;

/// What an entry counts for beyond its key and value.
const ENTRY_OVERHEAD: usize = 64;

/// This rank's copy of the job's store.
pub(super) struct Replica {
    contents: Mutex<Contents>,
    changed: Condvar,
}

struct Contents {
    entries: HashMap<String, Vec<u8>>,
    /// The bytes that each rank has written.
    used: Vec<usize>,
    /// Why each rank will write no more, if so.
    lost: Vec<Option<CommError>>,
}

impl Replica {
    pub(super) fn new(world_size: WorldSize) -> Self {
        let (used, lost) = (vec![0; world_size], vec![None; world_size]);
        let contents = Mutex::new(Contents { entries: HashMap::new(), used, lost });
        Self { contents, changed: Condvar::new() }
    }

    pub(super) fn insert(&self, writer: Rank, key: &str, value: &[u8]) -> CommResult<()> {
        let Contents { entries, used, .. } = &mut *self.contents.lock();
        let total = used[writer] + key.len() + value.len() + ENTRY_OVERHEAD;
        for (what, bytes, limit) in [
            ("a key", key.len(), MAX_KEY_BYTES),
            ("a value", value.len(), MAX_VALUE_BYTES),
            ("one rank's entries", total, MAX_STORE_BYTES / used.len()),
        ] {
            if bytes > limit {
                let message = format!(
                    "the store takes {limit} bytes for {what}, not {bytes}; send large data with \
                     a collective"
                );
                return Err(CommError::new(ErrorKind::Limit, message));
            }
        }
        let Entry::Vacant(entry) = entries.entry(key.to_owned()) else {
            let message =
                format!("rank {writer} set {key:?} in the store, but a key is set only once");
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        };
        entry.insert(value.to_vec());
        used[writer] = total;
        self.changed.notify_all();
        Ok(())
    }

    pub(super) fn get(
        &self,
        key: &str,
        writer: Option<Rank>,
        timeout: Duration,
    ) -> CommResult<Vec<u8>> {
        let deadline = Instant::now() + timeout;
        let mut contents = self.contents.lock();
        loop {
            if let Some(value) = contents.entries.get(key) {
                return Ok(value.clone());
            }
            let error = match writer.map(|writer| (writer, contents.lost.get(writer))) {
                Some((_, Some(Some(lost)))) => lost.clone(),
                Some((writer, None)) => {
                    CommError::new(ErrorKind::InvalidCall, format!("there is no rank {writer}"))
                }
                _ if Instant::now() >= deadline => {
                    let who =
                        writer.map_or("no rank set".into(), |it| format!("rank {it} did not set"));
                    let message = format!("{who} it within {timeout:?}");
                    CommError::new(ErrorKind::Timeout, message).about(writer)
                }
                _ => {
                    self.changed.wait_until(&mut contents, deadline);
                    continue;
                }
            };
            return Err(error.context(format_args!("waiting for {key:?} in the store")));
        }
    }

    pub(super) fn give_up_on(&self, writer: Rank, error: CommError) {
        self.contents.lock().lost[writer].get_or_insert(error);
        self.changed.notify_all();
    }
}
