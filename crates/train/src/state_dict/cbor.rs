//! What checkpoints need beyond [the encoding of objects](burnring_core::cbor).

use burnring_core::cbor::Error;
pub(crate) use burnring_core::cbor::decode;
use ciborium::Value;
use serde::Serialize;
use serde::de::IgnoredAny;

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>, Error> {
    let bytes = burnring_core::cbor::encode(value)?;
    // Reading limits the depth, and that must not show only when the run resumes.
    decode::<IgnoredAny>(&bytes).map(|_| bytes)
}

/// Whether two encodings are the same but for the order of maps, which for a `HashMap` is chance.
pub(crate) fn are_equal(a: &[u8], b: &[u8]) -> bool {
    let sorted =
        |bytes: &[u8]| ciborium::from_reader(bytes).map(|value| write(&with_sorted_maps(value)));
    a == b || matches!((sorted(a), sorted(b)), (Ok(a), Ok(b)) if a == b)
}

fn with_sorted_maps(value: Value) -> Value {
    match value {
        Value::Array(items) => Value::Array(items.into_iter().map(with_sorted_maps).collect()),
        Value::Map(entries) => {
            let sorted = |(key, value)| (key, with_sorted_maps(value));
            let mut entries: Vec<_> = entries.into_iter().map(sorted).collect();
            entries.sort_by_cached_key(|(key, _)| write(key));
            Value::Map(entries)
        }
        other => other,
    }
}

fn write(value: &Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).expect("every `Value` can be written to memory");
    bytes
}
