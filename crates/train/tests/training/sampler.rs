//! The sampler, as the trainer and an evaluation loop see it.

use std::collections::HashSet;

use burn::data::dataloader::DataLoaderBuilder;
use burnring_testkit::on_threads;
use burnring_train::{Batches, DatasetShard};

use crate::fixture::*;

/// The samples of each step or batch, for each rank.
type Dealt = Vec<Vec<Vec<usize>>>;

fn train(ranks: usize, batches: impl Fn() -> Batches<Vec<usize>> + Sync) -> Dealt {
    on_threads(ranks, |group| {
        let (mut trainer, mut batches) = (trainer(&group, Net::new(0), sgd()), batches());
        let next_step = || {
            let mut seen = Vec::new();
            let forward = |net: &Net, samples: Vec<usize>| {
                seen.extend(&samples);
                loss_of_numbers(net, samples)
            };
            trainer.step(&mut batches, forward).unwrap().map(|_| seen)
        };
        std::iter::from_fn(next_step).collect()
    })
}

fn evaluate(ranks: usize, len: usize, batch: usize) -> Dealt {
    on_threads(ranks, |group| {
        numbers(len, batch).evaluation(&group).unwrap().map(Result::unwrap).collect()
    })
}

fn global(dealt: &Dealt) -> Vec<Vec<usize>> {
    let batch = |step| dealt.iter().filter_map(|own| own.get(step)).flat_map(Vec::clone).collect();
    (0..dealt.iter().map(Vec::len).max().unwrap()).map(batch).collect()
}

fn counts(dealt: &Dealt) -> Vec<usize> {
    dealt.iter().map(|own| own.concat().len()).collect()
}

fn distinct(dealt: &Dealt) -> usize {
    dealt.concat().concat().iter().collect::<HashSet<_>>().len()
}

#[test]
fn training_gives_equal_counts_and_leaves_no_sample_out() {
    let dealt = train(2, || numbers(21, 4).training(1));
    assert_eq!((counts(&dealt), distinct(&dealt)), (vec![12; 2], 21));

    let dealt = train(7, || numbers(3, 7).training(1));
    assert_eq!((counts(&dealt), distinct(&dealt)), (vec![1; 7], 3));
}

#[test]
fn unequal_shares_change_who_sees_a_sample_and_not_what_is_learned() {
    let learn = |shares: &[u32]| {
        on_threads(shares.len(), |group| {
            let sampler = numbers(24, 8).share(shares[group.rank()]);
            let (mut batches, mut seen) = (sampler.training(1), 0);
            let mut trainer = trainer(&group, Net::new(0), sgd());
            let mut forward = |net: &Net, samples: Vec<usize>| {
                seen += samples.len();
                loss_of_numbers(net, samples)
            };
            while trainer.step(&mut batches, &mut forward).unwrap().is_some() {}
            assert_eq!(sampler.evaluation(&group).unwrap().flat_map(Result::unwrap).count(), seen);
            assert_same_bits(&group, &trainer);
            (seen, values(trainer.model()))
        })
    };

    let (alone, uneven) = (learn(&[1]), learn(&[1, 0, 5, 2]));
    assert_eq!(Vec::from_iter(uneven.iter().map(|(seen, _)| *seen)), [3, 0, 15, 6]);
    assert_close(&uneven[0].1, &alone[0].1, 2e-6);
}

#[test]
fn shares_that_are_all_zero_are_refused() {
    on_threads(3, |group| {
        let mut batches = numbers(24, 8).share(0).training(1);
        let mut trainer = trainer(&group, Net::new(0), sgd());
        let error = trainer.step(&mut batches, loss_of_numbers).unwrap_err();
        assert!(error.to_string().contains("every rank's share is 0"), "{error}");
    });
}

#[test]
fn evaluation_counts_each_sample_once() {
    assert_eq!(global(&evaluate(2, 21, 4)).concat(), Vec::from_iter(0..21));

    let dealt = evaluate(7, 3, 7);
    assert_eq!(global(&dealt), [[0, 1, 2]]);
    assert_eq!(counts(&dealt), [1, 1, 1, 0, 0, 0, 0]);

    assert_eq!(counts(&evaluate(3, 0, 7)), [0; 3]);
}

#[test]
fn global_batches_depend_on_seed_and_epoch_but_not_on_ranks_or_workers() {
    let batches = |seed, workers| move || numbers(11, 5).workers(workers).training(seed).epochs(2);
    let expected = global(&train(1, batches(1, 0)));

    assert_eq!(expected.iter().map(Vec::len).collect::<Vec<_>>(), [5; 6]);
    for (ranks, workers) in [(2, 1), (3, 0), (5, 2), (7, 9)] {
        assert_eq!(global(&train(ranks, batches(1, workers))), expected, "on {ranks} ranks");
    }
    assert_ne!(expected[..3], expected[3..]);
    assert_ne!(global(&train(1, batches(2, 0))), expected);
}

#[test]
fn a_run_can_accumulate_end_early_and_resume() {
    let batches = || numbers(11, 4).training(1);
    let plain = global(&train(1, || batches().epochs(2)));

    let accumulated = [0..2, 2..3, 3..5, 5..6].map(|batches| plain[batches].concat());
    assert_eq!(global(&train(1, || batches().accumulate(2).epochs(2))), accumulated);
    assert_eq!(global(&train(3, || batches().steps(5).resume_at(2))), plain[2..5]);
}

#[test]
fn a_batch_that_fails_to_load_is_reported_once_and_the_rest_follow() {
    for workers in [0, 2] {
        let dealt = on_threads(3, |group| {
            let batches = numbers(40, 12).workers(workers).evaluation(&group).unwrap();
            batches.map(|batch| Some(batch.ok()?[0])).collect::<Vec<_>>()
        });

        assert_eq!(dealt[0], [Some(0), Some(12), None, Some(36)]);
        assert_eq!(dealt[1], [Some(4), Some(16), Some(28)]);
    }
}

#[test]
fn ranks_that_differ_and_sizes_that_cannot_work_are_refused() {
    on_threads(3, |group| {
        let mut trainer = trainer(&group, Net::new(0), sgd());
        let odd = usize::from(group.rank() == 2);
        let usual = || numbers(20, 4).training(0);
        for (mut batches, expected) in [
            (numbers(20 + odd, 4).training(0), "length is 20 on rank 0 but 21 on rank 2"),
            (numbers(20, 4 * odd).training(0), "batch size is 0 on rank 0 but 4 on rank 2"),
            (numbers(20, 4).training(odd as u64), "seed is 0 on rank 0 but 1 on rank 2"),
            (usual().epochs(1 + odd as u64), "steps is 5 on rank 0 but 10 on rank 2"),
            (usual().resume_at(odd as u64), "in the data is 0 on rank 0 but 1 on rank 2"),
            (usual().accumulate(0), "it needs at least 1"),
            (numbers(20, 0).training(0), "it must be at least 1"),
            (numbers(0, 4).training(0), "it has no samples"),
        ] {
            let error = trainer.step(&mut batches, loss_of_numbers).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
        let error = numbers(20 + odd, 4).evaluation(&group).err().unwrap();
        assert!(error.to_string().contains("length is 20 on rank 0 but 21"), "{error}");
    });
}

#[test]
fn burns_own_loader_gets_the_same_batches_from_a_shard() {
    let load = |shard: DatasetShard<usize>| {
        shard.loader(DataLoaderBuilder::new(AsIs).set_device(device()))
    };
    for (ranks, len, batch) in [(2, 21, 4), (3, 11, 5), (7, 3, 5)] {
        let dealt = on_threads(ranks, |group| {
            let (mut trainer, mut steps) = (trainer(&group, Net::new(0), sgd()), Vec::new());
            for epoch in 0..2 {
                let loader =
                    load(DatasetShard::training(&group, Numbers(len), batch, 1, epoch).unwrap());
                let (mut batches, mut seen) = (loader.iter(), Vec::new());
                while let Some(_step) = {
                    let next = batches.next().inspect(|it| seen.clone_from(it.as_ref().unwrap()));
                    trainer.step_on(next, loss_of_numbers).unwrap()
                } {
                    steps.push(std::mem::take(&mut seen));
                }
            }
            let loader = load(DatasetShard::evaluation(&group, Numbers(len), batch).unwrap());
            (steps, loader.iter().map(Result::unwrap).collect::<Vec<_>>())
        });

        let (trained, evaluated): (Dealt, Dealt) = dealt.into_iter().unzip();
        assert_eq!(trained, train(ranks, || numbers(len, batch).training(1).epochs(2)));
        assert_eq!(evaluated, evaluate(ranks, len, batch));
    }

    let firsts = on_threads(3, |group| {
        let loader = load(DatasetShard::evaluation(&group, Numbers(40), 12).unwrap());
        loader.iter().take(9).map(|batch| Some(batch.ok()?[0])).collect::<Vec<_>>()
    });
    assert_eq!(firsts[0], [Some(0), Some(12), None, Some(36)]);
}
