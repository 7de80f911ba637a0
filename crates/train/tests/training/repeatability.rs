//! Seeds decide a run, and timing does not. These need real processes, because threads share
//! Burn's random number generator.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use burn::nn::{DropoutConfig, LinearConfig};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burnring_testkit::on_processes;

use crate::fixture::*;

#[test]
fn one_seed_gives_equal_weights_and_different_dropout_masks() {
    on_processes(3, |group| {
        let masks = |seed| {
            device().seed(seed);
            let trainer = trainer(&group, LinearConfig::new(4, 4).init(&device()), sgd());
            assert_same_bits(&group, &trainer);
            let mask = DropoutConfig::new(0.5).init().forward(Tensor::<1>::ones([64], &device()));
            group.all_gather_object(&mask.into_data().iter().collect::<Vec<f32>>()).unwrap()
        };
        let first = masks(42);

        assert!(first[0] != first[1] && first[1] != first[2] && first[0] != first[2]);
        assert_eq!(masks(42), first);
        assert_ne!(masks(43)[group.rank()], first[group.rank()]);
    });
}

#[test]
fn the_same_seed_gives_the_same_bits_whatever_the_delays() {
    on_processes(4, |group| {
        let dropout = DropoutConfig::new(0.2).init();
        let run = |seed| {
            device().seed(seed);
            let mut trainer = trainer(&group, Net::new(0), AdamConfig::new().init());
            for index in (0..8).map(|step| 5 * step + group.rank()) {
                let samples = index..index + 1 + index % 4;
                let batch = Batch { samples, tied_uses: index % 3, branch: index % 2 == 0 };
                step(&mut trainer, [batch], |net, batch| {
                    let delay = RandomState::new().hash_one(index) % 20;
                    std::thread::sleep(Duration::from_millis(delay));
                    dropout.forward(net.terms(batch))
                });
            }
            assert_same_bits(&group, &trainer);
            trainer.weight_digest().unwrap()
        };
        let first = run(7);

        assert_eq!([run(7), run(7)], [first; 2]);
        assert_ne!(run(8), first);
    });
}
