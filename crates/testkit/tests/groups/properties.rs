use burnring_core::ReduceOp;
use burnring_testkit::conformance::reference::{Case, DTYPES};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{TRANSPORTS, over};

fn config() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0x6275_726e);
    ProptestConfig {
        cases: 40,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 20,
        ..Default::default()
    }
}

/// Lengths of every order of magnitude, so that each algorithm and each boundary is met.
fn length() -> impl Strategy<Value = usize> {
    (0..18_u32).prop_flat_map(|power| 0..=1_usize << power)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn collectives_match_the_sequential_reference(
        transport in select(TRANSPORTS),
        size in 1..=10_usize,
        calls in prop::collection::vec((select(DTYPES), select(ReduceOp::ALL), length(), any::<u64>()), 4),
    ) {
        let cases = calls.into_iter().map(|(dtype, op, len, seed)| {
            let case = Case::new(dtype, op, len, seed);
            let inputs: Vec<_> = (0..size).map(|rank| case.input(rank)).collect();
            (case, op, seed as usize % size, inputs, case.result(size))
        });
        let cases: Vec<_> = cases.collect();

        over(transport, size).on_threads(|group| {
            for (case, op, root, inputs, expected) in &cases {
                let own = || inputs[group.rank()].clone();
                let is_root = group.rank() == *root;
                assert!(group.all_reduce(own(), *op).ok() == *expected, "all_reduce of {case:?}");
                assert!(group.broadcast(own(), *root).unwrap() == inputs[*root], "broadcast of {case:?}");
                assert!(group.all_gather(own()).unwrap() == *inputs, "all_gather of {case:?}");
                let Some(expected) = expected else { continue };

                let reduced = group.reduce(own(), *op, *root).unwrap();
                assert!(reduced.as_ref() == is_root.then_some(expected), "reduce of {case:?}");
                let shares = group.all_gather(group.reduce_scatter(own(), *op).unwrap()).unwrap();
                let joined: Vec<_> = shares.iter().map(|share| share.as_bytes()).collect();
                assert!(joined.concat() == expected.as_bytes(), "reduce_scatter of {case:?}");
            }
        });
    }
}
