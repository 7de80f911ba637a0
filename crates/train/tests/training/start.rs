//! What cannot work is refused at the start, on every rank and by name.

use burn::module::Param;
use burn::nn::Linear;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burnring_core::{CommError, ErrorKind};
use burnring_group::ProcessGroup;
use burnring_testkit::{Ranks, on_threads};
use burnring_train::{Trainer, TrainerOptions};

use crate::fixture::*;

fn refusal<M: Module>(group: &ProcessGroup, model: M) -> CommError {
    Trainer::new(group, model, sgd(), RATE).unwrap_err()
}

#[track_caller]
fn assert_says(error: &CommError, kind: ErrorKind, expected: &str) {
    assert!(error.kind() == kind && error.to_string().contains(expected), "{error:?}");
}

#[test]
fn a_parameter_that_differs_is_named() {
    on_threads(4, |group| {
        let with_weight = |weight| Linear { weight: Param::from_tensor(weight), ..layer(0) };
        let usual = "`tied.weight` is trainable f32 [3, 3] on rank 0 but";
        for (odd, expected) in [
            (with_weight(rows(0..3).reshape([1, 9])), format!("{usual} trainable f32 [1, 9]")),
            (with_weight(rows(0..3).cast(DType::F64)), format!("{usual} trainable f64 [3, 3]")),
            (layer(0).no_grad(), format!("{usual} frozen f32 [3, 3]")),
            (
                Linear { bias: None, ..layer(0) },
                "`tied.bias` is trainable f32 [3] on rank 0 but missing".to_owned(),
            ),
        ] {
            let tied = if group.rank() >= 2 { odd } else { layer(0) };
            let error = refusal(&group, Net { tied, ..Net::new(0) });

            assert_says(&error, ErrorKind::Mismatch, &format!("{expected} on ranks 2-3"));
            assert_eq!(error.ranks(), [2, 3]);
        }
    });
}

#[test]
fn options_and_learning_rates_that_differ_are_named() {
    on_threads(3, |group| {
        let start = |rate: f64, norm: f64| {
            let options = TrainerOptions::default().clip_norm(norm);
            Trainer::with_options(&group, Net::new(0), sgd(), rate, options).unwrap_err()
        };
        let own = if group.rank() == 1 { -1.0 } else { 0.5 };

        let expected = "is 0.5 on rank 0 but -1 on rank 1";
        assert_says(&start(own, 1.0), ErrorKind::Mismatch, &format!("learning rate {expected}"));
        assert_says(&start(RATE, own), ErrorKind::Mismatch, &format!("clip_norm {expected}"));
        assert_says(&start(RATE, f64::NAN), ErrorKind::InvalidCall, "must be above 0");
    });
}

#[test]
fn a_model_that_cannot_be_trained_is_refused() {
    on_threads(3, |group| {
        assert_says(&refusal(&group, Net::new(0).valid()), ErrorKind::InvalidCall, "autodiff");

        let online = layer(0);
        let model = Net { input: online.clone().no_grad(), tied: online, ..Net::new(0) };
        let expected = "`tied.bias` has the `ParamId` of `input.bias`";
        assert_says(&refusal(&group, model), ErrorKind::InvalidCall, expected);
    });
}

#[test]
fn an_elastic_job_refuses_optimizer_state_that_it_could_not_copy() {
    Ranks::new(3).configure(|_, settings| settings.min_ranks(2)).on_threads(|group| {
        let model = || Param::from_tensor(rows(0..3).cast(DType::F64));
        let error = Trainer::new(&group, model(), AdamConfig::new().init(), RATE).unwrap_err();
        assert_says(&error, ErrorKind::InvalidCall, "f64 state, which Burn would load as f32");

        let stateless = Trainer::new(&group, model(), sgd(), RATE).unwrap();
        assert_eq!(values(stateless.model()), values(&model()));
    });
}
