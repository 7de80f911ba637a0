//! A run that does not fit the checkpoint is told what differs.

use burn::module::{Param, ParamGroup};
use burn::nn::Linear;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdamConfig, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use burn::tensor::DType;
use burnring_core::ErrorKind;
use burnring_ir::Handle;
use burnring_testkit::on_threads;
use burnring_train::Trainer;
use burnring_train::checkpoint::Checkpoints;

use super::run::*;
use crate::fixture::*;

#[test]
fn another_model_optimizer_schedule_or_dataset_is_named() {
    let directory = saved();
    on_threads(2, |group| {
        let resume = |mut trainer: Trainer<Model>, mut batches| {
            let outcome = Checkpoints::new(directory.path()).resume(&mut trainer, &mut batches);
            assert!(outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Mismatch));
            assert_eq!(trainer.updates(), 0);
            outcome
        };
        let adam = || AdamConfig::new().init();
        let with_bias = |bias: Option<Tensor<1>>| {
            let first = Linear { bias: bias.map(Param::from_tensor), ..layer(0) };
            Trainer::new(&group, Model { first, ..Model::new(0) }, adam(), schedule()).unwrap()
        };
        for (bias, words) in [
            (None, "it has `first.bias`, and the model does not"),
            (Some(Tensor::ones([4], &device())), "f32 [3] in the checkpoint but f32 [4]"),
            (Some(Tensor::ones([3], (&device(), DType::F64))), "but f64 [3] in the model"),
        ] {
            assert_says(resume(with_bias(bias), batches(3)), &["step-00000002", words]);
        }
        let mut other = trainer(&group, Net::new(0), adam());
        let resumed = Checkpoints::new(directory.path()).resume_without_batches(&mut other);
        assert_says(resumed, &["the model has `input.weight`, and the checkpoint does not"]);

        let with = |optimizer| Trainer::new(&group, Model::new(0), optimizer, schedule()).unwrap();
        let words = ["momentum.moment_1", "for `first.weight`, but this one keeps []"];
        assert_says(resume(with(sgd()), batches(3)), &words);
        let amsgrad = AdamConfig::new().with_amsgrad(true).init();
        assert_says(resume(with(amsgrad), batches(3)), &["this one keeps", "max_moment_2"]);
        let constant = trainer(&group, Model::new(0), adam());
        assert_says(resume(constant, batches(3)), &["its schedule's state is", "previous_lr"]);

        for (batches, words) in [
            (numbers(23, 6).training(3), "the dataset's length was 22 and is now 23"),
            (numbers(22, 5).training(3), "the global batch size was 6 and is now 5"),
            (numbers(22, 6).training(4), "the shuffling seed was 3 and is now 4"),
            (batches(3).accumulate(2), "batches in a step was 1 and is now 2"),
        ] {
            assert_says(resume(start(&group, 0), batches), &[words]);
        }
    });
}

#[test]
fn each_group_of_the_optimizer_is_compared() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(1, |group| {
        let momentum = || SgdConfig::new().with_momentum(Some(MomentumConfig::new()));
        let grouped =
            || sgd().with_group(ParamGroup::from_predicate("output"), momentum().build(), None);
        let mut checkpoints = Checkpoints::new(directory.path());
        let mut first = trainer(&group, Net::new(0), grouped());
        step(&mut first, [Batch::of(0..3)], Net::terms);
        checkpoints.save(&mut first).unwrap();

        let mut resume = |optimizer: ModuleOptimizer| {
            checkpoints.resume_without_batches(&mut trainer(&group, Net::new(1), optimizer))
        };
        assert_eq!(resume(grouped()).unwrap(), Some(1));
        assert_says(resume(sgd()), &["momentum.velocity\"] for `output.weight`"]);
        assert_says(resume(momentum().init()), &["kept [] for `input.weight`"]);
    });
}

#[test]
fn a_position_in_the_callers_own_data_is_not_taken_for_the_samplers() {
    let directory = saved();
    on_threads(1, |group| {
        let (mut trainer, mut checkpoints) = (start(&group, 1), Checkpoints::new(directory.path()));
        checkpoints.resume_without_batches(&mut trainer).unwrap();
        trainer.step_on([Handle::Existing(vec![4, 5])], Model::loss).unwrap();
        checkpoints.save(&mut trainer).unwrap();

        let resumed = checkpoints.resume(&mut trainer, &mut batches(4));
        assert_says(resumed, &["Use `resume_without_batches`"]);
    });
}
