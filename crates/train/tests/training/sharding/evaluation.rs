//! Sharded blocks outside a step.

use burn::nn::Linear;
use burn::prelude::*;
use burnring_core::{CommError, CommResult, ErrorKind, ReduceOp};
use burnring_testkit::on_threads;
use burnring_train::sharding::Sharded;

use super::strategies::*;
use crate::fixture::*;

fn outputs(block: &Sharded<Linear>, samples: std::ops::Range<usize>) -> CommResult<Vec<f64>> {
    Ok(block.forward(rows(samples).inner(), Linear::forward)?.into_data().iter().collect())
}

#[test]
fn ranks_evaluate_unequal_numbers_of_batches_and_count_each_sample_once() {
    for (ranks, len) in [(2, 21), (4, 3)] {
        let expected: f64 = layer(0).forward(rows(0..len)).sum().into_scalar();
        on_threads(ranks, |group| {
            let mut trainer = trainer(&group, Sharded::new(&group, layer(0)).unwrap(), sgd());
            let total = trainer.together(|trainer| {
                let samples = numbers(len, 4).evaluation(trainer.group())?.flat_map(Result::unwrap);
                let own: CommResult<f64> = trainer.evaluate(|block| {
                    samples.map(|at| Ok(outputs(block, at..at + 1)?.iter().sum::<f64>())).sum()
                });
                trainer.group().all_reduce(vec![own?], ReduceOp::Sum)
            });

            assert_close(&total.unwrap(), &[expected], 1e-5);
        });
    }
}

#[test]
fn a_rank_that_fails_before_the_others_evaluate_gives_them_its_cause() {
    on_threads(3, |group| {
        let mut trainer = trainer(&group, Sharded::new(&group, layer(0)).unwrap(), sgd());
        let outcome = trainer.together(|trainer| match trainer.group().rank() {
            1 => Err(CommError::new(ErrorKind::InvalidCall, "no test set")),
            _ => trainer.evaluate(|block| outputs(block, 0..1)),
        });

        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Aborted);
        assert!(error.to_string().contains("no test set"), "{error}");
    });
}

#[test]
fn a_valid_copy_needs_no_trainer_but_the_same_calls_on_all_ranks() {
    on_threads(3, |group| {
        let (block, own) = (Sharded::new(&group, layer(0)).unwrap().valid(), group.rank()..5);
        let expected: Vec<f64> = layer(0).forward(rows(own.clone())).into_data().iter().collect();
        assert_eq!(outputs(&block, own.clone()).unwrap(), expected);

        let uneven =
            if group.rank() == 1 { group.barrier() } else { outputs(&block, own).map(drop) };
        let error = uneven.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert_eq!(error.to_string().contains("the same sharded blocks"), group.rank() != 1);
    });
}

/// The teacher has the shapes of the student's blocks, so only their values tell them apart.
#[test]
fn a_step_may_use_the_blocks_of_another_model() {
    on_threads(2, |group| {
        let teacher = Sharded::new(&group, layer(9).no_grad()).unwrap();
        let mut trainer = trainer(&group, ShardedNet::new(&group, Net::new(0)), sgd());
        let expected: Vec<f64> = layer(9).forward(rows(0..2)).into_data().iter().collect();
        for _ in 0..2 {
            step(&mut trainer, [Batch::of(0..2)], |student, batch| {
                let taught = teacher.forward(rows(0..2), Linear::forward).unwrap();
                assert_eq!(taught.into_data().iter().collect::<Vec<f64>>(), expected);
                student.try_terms(batch).unwrap()
            });
        }

        let alone = |_: &ShardedNet| match group.rank() {
            0 => outputs(&teacher.valid(), 0..1).map(drop),
            _ => Ok(()),
        };
        let error = trainer.evaluate(alone).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        group.barrier().unwrap();
    });
}
