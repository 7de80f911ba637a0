//! Feeds each decoder of this crate with valid bytes that have been tampered with.

use std::fmt::Debug;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};

/// `decode` must accept `valid`, and must not panic on any mutation of it.
pub(crate) fn mutations_of<T, E: Debug>(valid: &[u8], decode: impl Fn(&[u8]) -> Result<T, E>) {
    decode(valid).map(drop).unwrap();

    let rng_seed = RngSeed::Fixed(17);
    let config = Config { cases: 3000, rng_seed, failure_persistence: None, ..Config::default() };
    // Runs of 0xff make the huge numbers of variable-length integers.
    let bytes = prop_oneof![
        prop::collection::vec(any::<u8>(), 0..3),
        (1..10_usize).prop_map(|len| vec![0xff; len]),
    ];
    let edits = prop::collection::vec((any::<Index>(), 0..3_usize, bytes), 1..4);
    let result = TestRunner::new(contextualize_config(config)).run(&edits, |edits| {
        let mut bytes = valid.to_vec();
        for (place, removed, inserted) in edits {
            let start = place.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + removed), inserted);
        }
        let _ = decode(&bytes);
        Ok(())
    });
    result.unwrap();
}
