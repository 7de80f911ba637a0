//! Models with more in them than trainable `f32` weights.

use std::ops::Range;

use burn::module::{Lora, Param, ParamId, QLora, Quantizer};
use burn::nn::{BatchNorm, BatchNormConfig, Linear};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantStore};
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::on_threads;
use burnring_train::Loss;

use crate::fixture::*;

/// Checks three steps on unequal batches against one process.
fn follow<M: Module>(
    group: &ProcessGroup,
    model: impl Fn(usize) -> M,
    terms: impl Fn(&M, Batch) -> Tensor<1>,
) -> M {
    let mut trainer = trainer(group, model(group.rank()), sgd());
    let mut reference = Reference { model: trainer.model().clone(), optimizer: sgd() };
    for batches in (0..3).map(Batch::for_ranks) {
        step(&mut trainer, [batches[group.rank()].clone()], &terms);
        reference.step(batches, &terms);
        assert_matches(group, &trainer, &reference.model);
    }
    trainer.into_model()
}

#[test]
fn a_frozen_layer_is_broadcast_and_then_left_alone() {
    on_threads(3, |group| {
        let model = |seed| Net { tied: layer(seed + 50).no_grad(), ..Net::new(seed) };
        let trained = follow(&group, model, Net::terms);

        assert_eq!(values(&trained.tied), values(&layer(50)));
        assert_ne!(values(&trained.input), values(&Net::new(0).input));
    });
}

#[test]
fn low_rank_adapters_are_trained() {
    on_threads(3, |group| {
        let model = |seed| Net::new(seed).apply_lora(Lora::new(2, 1.0));
        let trained = follow(&group, model, Net::terms);

        assert_ne!(values(&trained.materialize()), values(&Net::new(0)));
    });
}

#[test]
fn adapters_on_quantized_weights_are_trained() {
    on_threads(3, |group| {
        let scheme = QuantScheme::default().with_store(QuantStore::Native);
        let adapters =
            || QLora::new(Lora::new(2, 1.0), Quantizer::new(Calibration::MinMax, scheme));
        let trained = follow(&group, |seed| Net::new(seed).apply_qlora(adapters()), Net::terms);

        let expected = Net::new(0).apply_qlora(adapters()).input.weight.base().into_data();
        assert!(matches!(expected.dtype(), DType::QFloat(_)));
        assert_eq!(trained.input.weight.base().into_data(), expected);
    });
}

#[test]
fn gradient_checkpointing_stays_on() {
    on_threads(3, |group| {
        let device = device().gradient_checkpointing();
        let input = |samples| Tensor::<2>::from_data(rows(samples).into_data(), &device);
        let model = || (Param::from_tensor(input(50..53)), BatchNormConfig::new(3).init(&device));
        let mut trainer = trainer(&group, model(), sgd());
        for _ in 0..2 {
            step(&mut trainer, [group.rank()], |(weight, norm), rank| {
                norm.forward(input(rank..rank + 4).matmul(weight.val())).exp().mean()
            });
        }

        let (weight, norm) = trainer.model();
        let strategy = device.gradient_checkpointing_strategy();
        assert_eq!(weight.gradient_checkpointing_strategy(), strategy);
        assert_eq!(norm.running_mean.value().gradient_checkpointing_strategy(), strategy);
        assert_same_bits(&group, &trainer);
    });
}

#[test]
fn two_fields_that_share_a_parameter_keep_sharing_it() {
    on_threads(3, |group| {
        let shared = layer(1);
        let model = Net { tied: shared.clone(), branch: shared, ..Net::new(0) };
        let mut trainer = trainer(&group, model, sgd());
        let mut reference = Reference { model: Net::new(0), optimizer: sgd() };
        let sharing = |net: &Net| Net { branch: net.tied.clone(), ..net.clone() };

        for batches in (0..3).map(Batch::for_ranks) {
            step(&mut trainer, [batches[group.rank()].clone()], Net::terms);
            reference.step(batches, |net, batch| sharing(net).terms(batch));
            assert_matches(&group, &trainer, &sharing(&reference.model));
        }
    });
}

#[test]
fn each_type_is_summed_without_overflow_or_lost_precision() {
    const TYPES: [DType; 4] = [DType::F16, DType::F64, DType::BF16, DType::F32];
    on_threads(3, |group| {
        let weight = |dtype| Param::from_tensor(Tensor::<1>::zeros([2], (&device(), dtype)));
        let mut trainer = trainer(&group, TYPES.map(weight), sgd());
        // Each count is beyond f16. The gradient is the mean of 1, 2 and 3 with weights 1:2:3.
        let slope = 1.0 + group.rank() as f64;
        let forward = |weights: &[Param<Tensor<1>>; 4], samples| {
            let terms = weights.iter().map(|weight| weight.val().cast(DType::F64) * slope);
            Loss::mean(Tensor::cat(terms.collect(), 0).sum(), samples)
        };
        for _ in 0..2 {
            trainer.step_on([Handle::Existing(100_000 * (1 + group.rank()))], forward).unwrap();
        }

        assert_same_bits(&group, &trainer);
        let tolerances = [1e-3, 1e-14, 1e-2, 1e-6];
        for ((weight, dtype), tolerance) in trainer.model().iter().zip(TYPES).zip(tolerances) {
            assert_eq!(weight.dtype(), dtype);
            assert_close(&values(weight), &[-2.0 * RATE * 14.0 / 6.0; 2], tolerance);
        }
    });
}

#[derive(Module, Debug)]
struct WithConstants {
    layer: Linear,
    indices: Param<Tensor<1, Int>>,
    mask: Param<Tensor<1, Bool>>,
    empty: Param<Tensor<1>>,
}

#[test]
fn integer_boolean_and_empty_tensors_come_from_rank_0() {
    on_threads(3, |group| {
        let indices = Tensor::<1, Int>::from_data([7, group.rank() as i32], &device());
        let model = WithConstants {
            layer: layer(group.rank()),
            mask: Param::initialized(ParamId::new(), indices.clone().equal_elem(0)),
            indices: Param::initialized(ParamId::new(), indices),
            empty: Param::from_tensor(Tensor::zeros([0], &device())),
        };
        let mut trainer = trainer(&group, model, sgd());
        step(&mut trainer, Some(0..2), |model, samples| model.layer.forward(rows(samples)).mean());

        let model = trainer.model();
        assert!(model.indices.to_data().iter::<i32>().eq([7, 0]));
        assert!(model.mask.to_data().iter::<bool>().eq([false, true]));
        assert_same_bits(&group, &trainer);
    });
}

#[derive(Module, Debug)]
pub(crate) struct Normalized {
    norm: BatchNorm,
    frozen: BatchNorm,
    output: Linear,
}

impl Normalized {
    pub(crate) fn new() -> Self {
        let [norm, frozen] = [(); 2].map(|()| BatchNormConfig::new(WIDTH).init(&device()));
        // Statistics that a weighted mean would not reproduce exactly.
        frozen.forward(rows(70..75));
        Self { norm, frozen: frozen.train().freeze(), output: layer(0) }
    }

    pub(crate) fn terms(&self, samples: Range<usize>) -> Tensor<1> {
        let hidden = self.frozen.forward(self.norm.forward(rows(samples.clone())));
        squared_errors(self.output.forward(hidden), samples)
    }
}

#[test]
fn running_statistics_are_averaged_by_sample_count() {
    on_threads(4, |group| {
        let mut trainer = trainer(&group, Normalized::new(), sgd());
        let whole = Normalized::new();
        let mut variance = Tensor::ones([1, WIDTH], &device());
        for start in [0, 10, 20] {
            let parts = [0..2, 2..7, 7..10].map(|part| start + part.start..start + part.end);
            step(&mut trainer, parts.get(group.rank()).cloned(), Normalized::terms);
            whole.terms(start..start + 10).into_data();
            variance = parts.into_iter().fold(variance * 0.9, |variance, part| {
                variance + rows(part.clone()).var_bias(0) * (0.1 * part.len() as f64 / 10.0)
            });
        }

        let Normalized { norm, frozen, .. } = trainer.model();
        assert_close(&values(&norm.running_mean), &values(&whole.norm.running_mean), 1e-6);
        assert_close(&values(&norm.running_var), &values(&Param::from_tensor(variance)), 1e-6);
        assert_eq!(values(frozen), values(&whole.frozen));
        assert_same_bits(&group, &trainer);
    });
}
