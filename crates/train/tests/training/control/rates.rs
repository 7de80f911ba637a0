use burn::lr_scheduler::exponential::ExponentialLrSchedulerConfig;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrSchedulerConfig;
use burn::module::{Param, ParamGroup};
use burn::prelude::*;
use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;
use burnring_train::checkpoint::Checkpoints;
use burnring_train::sharding::Zero;
use burnring_train::{Trainer, TrainerOptions};

use crate::fixture::*;

type Weights = [Param<Tensor<1>>; 2];

/// The rate starts at 0.25 and halves. The second weight is in a group with three times that.
fn start(group: &ProcessGroup) -> Trainer<Weights> {
    let halving = |first| ExponentialLrSchedulerConfig::new(first, 0.5);
    let schedule = ModuleLrSchedulerConfig::new(halving(0.25).into())
        .with_group(ParamGroup::from_path("1"), halving(0.75));
    let schedule = schedule.init().unwrap();
    let weights = [(); 2].map(|()| Param::from_tensor(Tensor::zeros([3], &device())));
    Trainer::with_options(
        group,
        weights,
        sgd(),
        schedule,
        TrainerOptions::default().zero(Zero::Gradients),
    )
    .unwrap()
}

/// Takes a step, and checks the rate that is announced, reported and used.
#[track_caller]
fn assert_steps_at(trainer: &mut Trainer<Weights>, rate: f64) {
    let (before, announced) = (values(trainer.model()), trainer.learning_rate());
    let step =
        step(trainer, [()], |[first, second], ()| (first.val() + second.val()).sum()).unwrap();
    let moved = Vec::from_iter(
        before.iter().zip(values(trainer.model())).map(|(before, after)| before - after),
    );
    assert_eq!([announced, step.learning_rate], [rate; 2]);
    assert_close(&moved, &[[rate; 3], [3.0 * rate; 3]].concat(), 1e-6);
}

#[test]
fn a_rate_that_is_set_replaces_the_schedules_until_it_is_unset_also_after_a_resume() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(3, |group| {
        let (mut trainer, mut checkpoints) = (start(&group), Checkpoints::new(directory.path()));
        assert_steps_at(&mut trainer, 0.25);
        trainer.set_learning_rate(0.1).unwrap();
        assert_steps_at(&mut trainer, 0.1);
        checkpoints.save(&mut trainer).unwrap();

        let mut trainer = start(&group);
        checkpoints.resume_without_batches(&mut trainer).unwrap();
        assert_steps_at(&mut trainer, 0.1);
        trainer.set_learning_rate(None).unwrap();
        assert_steps_at(&mut trainer, 0.25 / 8.0);
    });
}

#[test]
fn rates_that_differ_or_are_no_rates_change_nothing() {
    on_threads(3, |group| {
        let mut trainer = start(&group);
        let own = if group.rank() == 2 { 0.2 } else { 0.1 };
        assert_says(trainer.set_learning_rate(own), &["is 0.1 on rank 0 but 0.2 on rank 2"]);
        for rate in [-1.0, f64::NAN, f64::INFINITY] {
            assert_says(trainer.set_learning_rate(rate), &["finite and at least 0"]);
        }
        assert_steps_at(&mut trainer, 0.25);
    });
}
