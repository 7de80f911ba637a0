use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64;

/// The same on every system, and made without allocating unless the value is long.
pub(crate) fn hash(value: &impl Serialize) -> u64 {
    match postcard::to_slice(value, &mut [0; 128]) {
        Ok(bytes) => xxh3_64(bytes),
        Err(_) => xxh3_64(&postcard::to_stdvec(value).unwrap_or_default()),
    }
}
