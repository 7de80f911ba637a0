//! Mixed precision.

use burn::module::{Lora, Param, RunningState};
use burn::nn::{BatchNorm, BatchNormConfig, Embedding};
use burn::prelude::*;
use burn::tensor::DType;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::checkpoint::Checkpoints;
use burnring_train::parallel::{Losses, all_reduce};
use burnring_train::plan::Block;
use burnring_train::{Loss, Precision, Step, Trainer, TrainerOptions, autocast, in_f32};

use crate::fixture::*;
use crate::planned::PLANS;
use crate::planned::model::{Run, alone, history, init};

fn mixed(precision: Precision) -> TrainerOptions {
    TrainerOptions::default().precision(precision)
}

fn largest_gap(own: &[f64], exact: &[f64]) -> f64 {
    own.iter().zip(exact).map(|(own, exact)| (own / exact - 1.0).abs()).fold(0.0, f64::max)
}

#[test]
fn every_strategy_follows_f32_within_the_rounding_of_its_type() {
    on_processes(3, |group| {
        let exact = alone(2);
        for plan in PLANS {
            for (precision, gaps) in [(Precision::Bf16, 1e-4..2e-2), (Precision::F16, 1e-5..3e-3)] {
                let mut run = Run::new(&group, plan, mixed(precision));
                let updates = std::iter::repeat_with(|| run.try_step().unwrap())
                    .take(20)
                    .filter(|it| it.skipped.is_none());
                let own = history(&Vec::from_iter(updates.take(2)));
                assert!(
                    own.len() == 6 && gaps.contains(&largest_gap(&own, &exact)),
                    "{plan} {precision}: {own:?}, {exact:?}"
                );
            }
        }
    });
}

type Weights = Block<Param<Tensor<1>>>;

/// Four weights of 1 in this type, with plain SGD at a rate of 1.
fn ones(
    group: &ProcessGroup,
    plan: &str,
    dtype: DType,
    options: TrainerOptions,
) -> Trainer<Weights> {
    let plan = init(group, plan);
    let weights = plan.block(Param::from_tensor(Tensor::ones([4], (&device(), dtype)))).unwrap();
    Trainer::with_plan(&plan, weights, sgd(), 1.0, options).unwrap()
}

/// A step of `batches`, each of which gives every weight the `gradient`.
fn push(trainer: &mut Trainer<Weights>, batches: usize, gradient: f64) -> Step {
    let loss = |weights: &Weights, ()| {
        let weights = weights.forward((), |weights, ()| weights.val());
        assert_ne!(weights.dtype(), DType::F32);
        Loss::mean(weights.cast(DType::F32).sum() * gradient, 1)
    };
    trainer.step_on(vec![Handle::Existing(()); batches], loss).unwrap().unwrap()
}

fn masters(trainer: &Trainer<Weights>) -> Vec<f64> {
    trainer.model().valid().forward((), |weights, ()| weights.val()).into_data().iter().collect()
}

#[test]
fn updates_too_small_for_bf16_add_up_and_are_saved() {
    // bf16 has no value between 1 and 1 - 2⁻⁸.
    const UPDATE: f64 = 1.0 / 4096.0;
    for (plan, dtype) in
        [("ddp", DType::F32), ("ddp", DType::BF16), ("zero", DType::F32), ("fsdp", DType::BF16)]
    {
        let directory = tempfile::tempdir().unwrap();
        on_threads(3, |group| {
            let mut trainer = ones(&group, plan, dtype, mixed(Precision::Bf16));
            (0..5).for_each(|_| drop(push(&mut trainer, 1, UPDATE)));
            Checkpoints::new(directory.path()).save(&mut trainer).unwrap();
            assert_close(&masters(&trainer), &[1.0 - 5.0 * UPDATE; 4], 1e-7);

            let mut resumed = ones(&group, "ddp", DType::F32, TrainerOptions::default());
            Checkpoints::new(directory.path()).resume_without_batches(&mut resumed).unwrap();
            assert_eq!(masters(&resumed), masters(&trainer));
        });
    }
}

#[test]
fn gradients_of_many_batches_and_of_many_uses_of_a_word_add_up_in_f32() {
    // In bf16 a sum of ones stops at 256.
    on_threads(1, |group| {
        let mut trainer = ones(&group, "ddp", DType::F32, mixed(Precision::Bf16));
        push(&mut trainer, 512, 1.0);
        assert_eq!(masters(&trainer), [0.0; 4]);

        let table = Embedding { weight: Param::from_tensor(Tensor::zeros([2, 1], &device())) };
        let table = init(&group, "ddp").embedding(table).unwrap();
        let mut trainer =
            Trainer::with_options(&group, table, sgd(), 1.0, mixed(Precision::Bf16)).unwrap();
        step(&mut trainer, [()], |table, ()| {
            table.forward(Tensor::ones([1, 512], &device())).flatten(0, 2)
        });
        assert_eq!(values(trainer.model()), [0.0, -1.0]);
    });
}

#[test]
fn f16_scales_a_gradient_that_it_would_round_to_zero() {
    on_threads(3, |group| {
        for plan in ["ddp", "fsdp"] {
            let mut trainer = ones(&group, plan, DType::F32, mixed(Precision::F16).clip_norm(1.0));
            let step = push(&mut trainer, 1, 1e-8);
            assert_close(
                &[step.gradient_norm.unwrap(), step.loss_scale.unwrap()],
                &[2e-8, 65_536.0],
                2e-11,
            );
        }
    });
}

#[test]
fn an_overflow_on_one_rank_halves_the_scale_on_all_and_a_resumed_run_keeps_that() {
    let directory = tempfile::tempdir().unwrap();
    on_processes(3, |group| {
        let directory = group.broadcast_object(Some(&directory.path().to_owned()), 0).unwrap();
        let start = || ones(&group, "fsdp", DType::F32, mixed(Precision::F16).max_skipped_steps(0));
        let (mut trainer, gradient) = (start(), [0.25, 3.0, 0.5][group.rank()]);
        let steps = [(); 3].map(|()| push(&mut trainer, 1, gradient));

        assert_eq!(
            steps.each_ref().map(|it| it.loss_scale.unwrap()),
            [65_536.0, 32_768.0, 16_384.0]
        );
        assert_eq!(
            steps.map(|it| it.skipped.and_then(|cause| cause.rank())),
            [Some(1), Some(1), None]
        );
        assert_close(&masters(&trainer), &[1.0 - 3.75 / 3.0; 4], 1e-6);

        let (mut checkpoints, mut resumed) = (Checkpoints::new(directory), start());
        checkpoints.save(&mut trainer).unwrap();
        checkpoints.resume_without_batches(&mut resumed).unwrap();
        assert_eq!(push(&mut resumed, 1, gradient).loss_scale, Some(16_384.0));
    });
}

#[test]
fn the_first_steps_do_not_lower_the_scale_for_the_size_of_their_batches() {
    on_threads(3, |group| {
        let mut trainer = ones(&group, "ddp", DType::F32, mixed(Precision::F16));
        let loss = |weights: &Weights, ()| {
            let own = weights.forward((), |weights, ()| weights.val()).cast(DType::F32);
            all_reduce(&group, own, Losses::Summed).map(|all| Loss::mean(all.sum() / 16.0, 1 << 16))
        };
        let steps =
            [(); 2].map(|()| trainer.step_on([Handle::Existing(())], loss).unwrap().unwrap());
        assert_eq!(
            steps.map(|it| (it.skipped.is_some(), it.loss_scale.unwrap())),
            [(true, 65_536.0), (false, 65_536.0)]
        );
    });
}

#[test]
fn a_planned_layer_computes_in_the_type_of_its_own_weights() {
    on_threads(1, |group| {
        let [student, teacher] =
            [0, 1].map(|seed| init(&group, "ddp").columns(layer(seed)).unwrap());
        let mut trainer =
            Trainer::with_options(&group, student, sgd(), RATE, mixed(Precision::Bf16)).unwrap();
        assert_eq!(trainer.frozen_model().forward(rows(0..2)).dtype(), DType::BF16);
        step(&mut trainer, [()], |student, ()| {
            let narrow = student.forward(rows(0..2));
            let again =
                in_f32(student, narrow.clone(), |layer, input| layer.forward(autocast(input)));
            assert_eq!(
                [narrow.dtype(), teacher.forward(narrow).dtype()],
                [DType::BF16, DType::F32]
            );
            again.flatten(0, 1)
        });
    });
}

#[test]
fn statistics_that_a_layer_has_widened_return_to_the_models_type() {
    on_threads(1, |group| {
        let mut norm = BatchNormConfig::new(WIDTH).init(&device());
        norm.running_mean = RunningState::new(Tensor::zeros([WIDTH], (&device(), DType::BF16)));
        let mut trainer = trainer(&group, norm, sgd());
        step(&mut trainer, [()], |norm, ()| {
            in_f32(norm, rows(0..4).cast(DType::BF16), BatchNorm::forward).sin().flatten(0, 1)
        });
        assert_eq!(
            (trainer.updates(), trainer.model().running_mean.value().dtype()),
            (1, DType::BF16)
        );
    });
}

#[test]
fn a_loss_that_is_not_finite_is_no_overflow() {
    on_threads(3, |group| {
        let mut trainer = ones(&group, "ddp", DType::F32, mixed(Precision::F16));
        let steps = [(); 2].map(|()| push(&mut trainer, 1, f64::NAN));
        assert!(steps.iter().all(|it| it.skipped.is_some() && it.loss_scale == Some(65_536.0)));
    });
}

#[test]
fn burns_own_layers_ties_and_adapters_train_and_keep_their_types() {
    let train = |group: &ProcessGroup, precision| {
        let (tied, adapted) = (layer(0), layer(1).apply_lora(Lora::new(2, 4.0)));
        let model = (tied.clone(), BatchNormConfig::new(WIDTH).init(&device()), adapted, tied);
        let mut trainer =
            Trainer::with_options(group, model, sgd(), RATE, mixed(precision)).unwrap();
        for first in [0, 30, 60].map(|first| first + 10 * group.rank()) {
            let step =
                step(&mut trainer, Some(first..first + 10), |(first, norm, adapted, last), own| {
                    let hidden =
                        adapted.forward(norm.forward(first.forward(autocast(rows(own.clone())))));
                    squared_errors(last.forward(hidden.tanh()).cast(DType::F32), own)
                });
            assert!(step.unwrap().skipped.is_none());
        }
        assert_same_bits(group, &trainer);
        let (first, norm, adapted, last) = trainer.into_model();
        assert_eq!([first.weight.dtype(), norm.running_var.value().dtype()], [DType::F32; 2]);
        assert!(values(&adapted.weight.adapter().unwrap().b).iter().all(|&it| it != 0.0));
        assert_eq!(values(&first), values(&last));
        values(&(first, norm))
    };
    on_processes(3, |group| {
        let [exact, own] = [Precision::F32, Precision::Bf16].map(|precision| {
            device().seed(1);
            train(&group, precision)
        });
        assert_close(&own, &exact, 0.02);
    });
}

#[test]
fn a_precision_is_read_as_people_write_it_and_must_be_that_of_all_ranks() {
    assert_eq!(
        [" BF16", "fp16", "float32"].map(|it| it.parse().ok()),
        [Precision::Bf16, Precision::F16, Precision::F32].map(Some)
    );
    assert_says("int8".parse::<Precision>(), &["f32, bf16 or f16"]);
    on_threads(3, |group| {
        let precision = if group.rank() == 1 { Precision::F16 } else { Precision::Bf16 };
        let trainer = Trainer::with_options(&group, layer(0), sgd(), RATE, mixed(precision));
        assert_says(trainer, &["precision is bf16 on rank 0 but f16 on rank 1"]);
    });
}
