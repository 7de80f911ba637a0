use std::ops::Range;

use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::prelude::*;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::on_processes;
use burnring_train::plan::SyncBatchNorm;
use burnring_train::{Precision, Trainer, TrainerOptions, autocast};

use super::model::init;
use crate::fixture::*;

const STEPS: usize = 4;

/// `[samples, channels, 2]`, which are `offset` from zero, go through `norm`.
fn terms(
    first: &Linear,
    norm: impl Fn(Tensor<3>) -> Tensor<3>,
    samples: Range<usize>,
    offset: f64,
) -> Tensor<1> {
    let hidden = first.forward(autocast(rows(samples.clone())));
    let hidden = Tensor::stack::<3>(vec![hidden.clone(), hidden.square()], 2) + offset;
    squared_errors(
        norm(hidden).tanh().mean_dim(2).squeeze_dim::<2>(2).cast(burn::tensor::DType::F32),
        samples,
    )
}

fn norm() -> BatchNorm {
    BatchNormConfig::new(WIDTH).init(&device())
}

fn alone(offset: f64) -> Vec<f64> {
    let mut reference = Reference { model: (layer(0), norm()), optimizer: sgd() };
    for step in 0..STEPS {
        reference.step(Some(8 * step..8 * step + 8), |(first, norm), own| {
            terms(first, |it| norm.forward(it), own, offset)
        });
    }
    values(&reference.model)
}

fn together(group: &ProcessGroup, plan: &str, precision: Precision, offset: f64) -> Vec<f64> {
    let plan = init(group, plan);
    let model =
        (layer(0), plan.block(plan.batch_norm(norm())).unwrap().recompute(plan.mesh().is_some()));
    let options = TrainerOptions::default().precision(precision);
    let mut trainer = Trainer::with_plan(&plan, model, sgd(), RATE, options).unwrap();
    for step in 0..STEPS {
        let own = [Handle::Existing(Batch::for_ranks(step)[group.rank()].samples.clone())];
        let step = trainer.step_on(own, |(first, norm), own| {
            loss(terms(first, |it| norm.forward(it, SyncBatchNorm::forward), own, offset))
        });
        assert!(step.unwrap().unwrap().skipped.is_none());
    }
    assert_same_bits(group, &trainer);
    values(trainer.model())
}

#[test]
fn ranks_with_unequal_batches_normalise_and_learn_as_one_process() {
    on_processes(3, |group| {
        assert_close(&together(&group, "ddp", Precision::F32, 0.0), &alone(0.0), 1e-5);
        assert_close(&together(&group, "zero", Precision::F32, 0.0), &alone(0.0), 1e-5);
        assert_close(&together(&group, "ddp", Precision::F32, 1000.0), &alone(1000.0), 1e-3);
        assert_close(&together(&group, "ddp", Precision::Bf16, 0.0), &alone(0.0), 0.02);
    });
}
