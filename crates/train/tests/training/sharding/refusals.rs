//! What cannot be divided is refused on every rank, with its cause.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::{ModuleVisitor, Param};
use burn::nn::Linear;
use burn::optim::*;
use burn::prelude::*;
use burnring_core::{CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::{Ranks, on_threads};
use burnring_train::parallel::{Losses, all_reduce};
use burnring_train::sharding::{Sharded, Zero};
use burnring_train::{Trainer, TrainerOptions};

use super::strategies::*;
use crate::fixture::*;

#[track_caller]
pub(super) fn assert_refused<T>(outcome: CommResult<T>, kind: ErrorKind, words: &str) {
    let error = outcome.err().expect("it must be refused");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

fn zero<M: Module>(
    group: &ProcessGroup,
    model: M,
    optimizer: ModuleOptimizer,
) -> CommResult<Trainer<M>> {
    let options = TrainerOptions::default().zero(Zero::OptimizerState);
    Trainer::with_options(group, model, optimizer, RATE, options)
}

#[test]
fn an_optimizer_that_has_state_already_is_refused() {
    on_threads(2, |group| {
        let mut earlier = Reference { model: Net::new(0), optimizer: momentum() };
        earlier.step([Batch::of(0..2)], Net::terms);

        let outcome = zero(&group, earlier.model, earlier.optimizer);
        assert_refused(outcome, ErrorKind::InvalidCall, "already has state");
    });
}

#[test]
fn ranks_that_differ_in_shapes_or_in_what_they_divide_are_named() {
    on_threads(2, |group| {
        let rank = group.rank();
        let weight = Sharded::new(&group, Param::from_tensor(rows(0..3 + rank))).unwrap();
        let words = "[3, 3], sharded on rank 0 but trainable f32 [4, 3], sharded on rank 1";
        assert_refused(Trainer::new(&group, weight, sgd(), RATE), ErrorKind::Mismatch, words);

        let options = TrainerOptions::default().zero([Zero::OptimizerState, Zero::Gradients][rank]);
        let outcome = Trainer::with_options(&group, layer(0), sgd(), RATE, options);
        assert_refused(outcome, ErrorKind::Mismatch, "zero is OptimizerState on rank 0");
    });
}

#[test]
fn blocks_that_are_nested_tied_to_the_outside_or_on_other_ranks_are_refused() {
    on_threads(2, |group| {
        let (kind, whole) = (ErrorKind::InvalidCall, layer(0));
        let block = Sharded::new(&group, whole.clone()).unwrap();
        assert_refused(Sharded::new(&group, block.clone()), kind, "cannot contain another");
        assert_refused(Trainer::new(&group, (block, whole), sgd(), RATE), kind, "split otherwise");

        let alone = Sharded::new(&group.subgroup(&[group.rank()]).unwrap(), layer(0)).unwrap();
        assert_refused(
            Trainer::new(&group, alone, sgd(), RATE),
            kind,
            "the trainer shards over [0, 1]",
        );
    });
}

#[test]
fn a_block_refuses_gradients_that_would_get_lost() {
    on_threads(1, |group| {
        let model = (layer(0), Sharded::new(&group, layer(1)).unwrap());
        let outside_a_step = model.1.forward(rows(0..2), Linear::forward);
        assert_refused(outside_a_step, ErrorKind::InvalidCall, "call `valid()`");

        let mut trainer = trainer(&group, model, sgd());
        let outcome = trainer.step_on([Handle::Existing(())], |(first, block), ()| {
            let tracked = first.forward(rows(0..2));
            let output = block.forward((), move |layer, ()| layer.forward(tracked.clone()));
            output.map(|output| loss(output.flatten(0, 1)))
        });
        assert_refused(outcome, ErrorKind::InvalidCall, "Pass it as one of the inputs");
    });
}

#[test]
fn a_block_that_does_not_repeat_itself_and_a_loss_on_a_shard_are_refused() {
    struct Penalty(Tensor<1>);

    impl ModuleVisitor for Penalty {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0 = self.0.clone() + param.val().square().sum();
        }
    }

    on_threads(1, |group| {
        for (is_fickle, words) in [(true, "computed something else"), (false, "`weight` directly")]
        {
            let mut trainer = trainer(&group, Sharded::new(&group, layer(0)).unwrap(), sgd());
            let outcome = trainer.step_on([Handle::Existing(())], |block, ()| -> CommResult<_> {
                let calls = AtomicUsize::new(0);
                let output = block.forward((), move |layer, ()| {
                    let first = calls.fetch_add(is_fickle.into(), Ordering::Relaxed);
                    layer.forward(rows(first..first + 2))
                })?;
                let mut penalty = Penalty(output.sum());
                block.visit(&mut penalty);
                Ok(loss(penalty.0))
            });
            assert_refused(outcome, ErrorKind::InvalidCall, words);
        }
    });
}

#[test]
fn an_elastic_job_refuses_a_model_that_is_tied_to_its_first_ranks() {
    Ranks::new(2).configure(|_, settings| settings.min_ranks(1)).on_threads(|group| {
        let (kind, words) = (ErrorKind::InvalidCall, "without --min-ranks");
        let sharded = Sharded::new(&group, layer(0)).unwrap();
        assert_refused(Trainer::new(&group, sharded, sgd(), RATE), kind, words);
        let (mesh, options) = (group.mesh(&[("data", 2)]).unwrap(), TrainerOptions::default());
        assert_refused(Trainer::on_mesh(&mesh, layer(0), sgd(), RATE, options), kind, words);

        let mut trainer = trainer(&group, layer(0), sgd());
        let outcome = trainer.step(&mut numbers(4, 2).training(0), |layer, _| {
            let sum = all_reduce(&group, layer.forward(rows(0..1)), Losses::Summed);
            sum.map(|sum| loss(sum.flatten(0, 1)))
        });
        assert_refused(outcome, kind, words);
    });
}
