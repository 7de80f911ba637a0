//! Batches that fail, and ranks that fail or die in the middle of a step.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::nn::Linear;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_ir::{Handle, TensorError};
use burnring_testkit::{Ranks, on_threads};
use burnring_train::sharding::{Sharded, Zero};
use burnring_train::{Step, Trainer, TrainerOptions};

use super::strategies::*;
use crate::fixture::*;

#[test]
fn a_batch_that_fails_on_one_rank_makes_all_skip_the_step() {
    fn check(mut trainer: Trainer<impl Model>) {
        let rank = trainer.group().rank();
        let second = match rank {
            1 => Handle::Errored(TensorError::new("unreadable")),
            _ => Handle::Existing(Batch::of(2..4)),
        };
        let batches = [Handle::Existing(Batch::of(0..2)), second];
        let skipped = trainer.step_on(batches, |model, batch| model.try_terms(batch).map(loss));
        assert_eq!(skipped.unwrap().unwrap().skipped.unwrap().root_cause(), "unreadable");

        try_step(&mut trainer, [Batch::for_ranks(0)[rank].clone()]).unwrap();
        let mut reference = Reference { model: Net::new(0), optimizer: sgd() };
        reference.step(Batch::for_ranks(0), Net::terms);
        assert_close(&values(&trainer.model().whole()), &values(&reference.model), 2e-6);
    }

    on_threads(3, |group| {
        let options = TrainerOptions::default().zero(Zero::Gradients);
        check(Trainer::with_options(&group, Net::new(0), sgd(), RATE, options).unwrap());
        check(trainer(&group, ShardedNet::new(&group, Net::new(0)), sgd()));
    });
}

/// A step in which rank 1 meets `fault` when backward repeats the block.
fn step_with_fault(
    trainer: &mut Trainer<Sharded<Linear>>,
    fault: fn() -> CommResult<()>,
) -> CommResult<Option<Step>> {
    let rank = trainer.group().rank();
    trainer.step_on([Handle::Existing(())], |block, ()| {
        let calls = AtomicUsize::new(0);
        let output = block.try_forward(rows(0..2), move |layer, data| {
            if calls.fetch_add(1, Ordering::Relaxed) == 1 && rank == 1 {
                fault()?;
            }
            Ok(layer.forward(data))
        });
        output.map(|output| loss(output.flatten(0, 1)))
    })
}

#[test]
fn in_backward_an_errored_tensor_skips_the_step_and_another_error_ends_it() {
    on_threads(3, |group| {
        let mut trainer = trainer(&group, Sharded::new(&group, layer(0)).unwrap(), sgd());
        let step = step_with_fault(&mut trainer, || Err(TensorError::new("no memory").into()));
        assert_eq!(step.unwrap().unwrap().skipped.unwrap().root_cause(), "no memory");

        let fault = || Err(CommError::new(ErrorKind::Backend, "the cable melted"));
        let error = step_with_fault(&mut trainer, fault).unwrap_err();
        assert!(error.to_string().contains("the cable melted"), "{error}");
        assert_eq!(values(&trainer.model().gather().unwrap()), values(&layer(0)));
    });
}

#[cfg(unix)]
#[test]
fn a_rank_that_dies_in_backward_is_named_on_the_others() {
    Ranks::new(3).expect_loss_of(1).on_processes(|group| {
        let mut trainer = trainer(&group, Sharded::new(&group, layer(0)).unwrap(), sgd());
        let before = trainer.weight_digest().unwrap();
        let die = || {
            signal_hook::low_level::raise(signal_hook::consts::SIGKILL).unwrap();
            unreachable!()
        };
        let error = step_with_fault(&mut trainer, die).unwrap_err();

        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]), "{error}");
        assert_eq!(trainer.weight_digest().unwrap(), before);
    });
}
