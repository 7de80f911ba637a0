//! What a sharded block may contain and take.

use std::sync::Mutex;

use burn::module::{Lora, Param, QLora, Quantizer};
use burn::nn::{BatchNorm, BatchNormConfig, Embedding, Linear};
use burn::optim::AdamWConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::quantization::{Calibration, QuantScheme, QuantStore};
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::on_threads;
use burnring_train::sharding::{Sharded, Zero};
use burnring_train::{Trainer, TrainerOptions};

use super::strategies::*;
use crate::fixture::*;

const WORDS: usize = 5;

/// Two steps, in which each rank has `rank + 2` samples.
fn train<M: Module>(
    group: &ProcessGroup,
    model: M,
    terms: impl Fn(&M, Batch) -> CommResult<Tensor<1>>,
) -> M {
    let mut trainer = trainer(group, model, momentum());
    for step in 0..2 {
        let batch = [Handle::Existing(batch(step, group.rank()))];
        trainer.step_on(batch, |model, batch| terms(model, batch).map(loss)).unwrap().unwrap();
    }
    trainer.into_model()
}

fn train_alone<M: Module>(ranks: usize, model: M, terms: impl Fn(&M, Batch) -> Tensor<1>) -> M {
    let mut reference = Reference { model, optimizer: momentum() };
    for step in 0..2 {
        reference.step((0..ranks).map(|rank| batch(step, rank)), &terms);
    }
    reference.model
}

fn batch(step: usize, rank: usize) -> Batch {
    let start = 20 * step + 5 * rank;
    Batch::of(start..start + rank + 2)
}

fn embedding() -> Embedding {
    Embedding { weight: Param::from_tensor(rows(500..500 + WORDS)) }
}

fn words(batch: &Batch) -> Tensor<2, Int> {
    let words: Vec<i64> = batch.samples.clone().map(|sample| (sample % WORDS) as i64).collect();
    Tensor::<1, Int>::from_data(&words[..], &device()).unsqueeze()
}

fn embed(embedding: &Embedding, words: Tensor<2, Int>) -> Tensor<2> {
    embedding.forward(words).squeeze_dim(0)
}

fn score(embedding: &Embedding, hidden: Tensor<2>) -> Tensor<2> {
    hidden.matmul(embedding.weight.val().transpose())
}

fn terms_of(scores: Tensor<2>) -> Tensor<1> {
    scores.square().mean_dim(1).squeeze_dim(1)
}

#[test]
fn an_embedding_serves_as_the_head_too_as_one_block_or_as_two() {
    for ranks in 2..=4 {
        let expected = train_alone(ranks, (embedding(), layer(0)), |(table, layer), batch| {
            terms_of(score(table, layer.forward(embed(table, words(&batch)))))
        });
        let expected = values(&expected.0);
        on_threads(ranks, |group| {
            type Model = (Sharded<Embedding>, Linear, Option<Sharded<Embedding>>);
            let terms = |(table, layer, head): &Model, batch: Batch| {
                let hidden = layer.forward(table.forward(words(&batch), embed)?);
                head.as_ref().unwrap_or(table).forward(hidden, score).map(terms_of)
            };
            for has_head in [false, true] {
                let whole = embedding();
                let shard = || Sharded::new(&group, whole.clone()).unwrap();
                let (table, _, head) =
                    train(&group, (shard(), layer(0), has_head.then(shard)), terms);

                for block in head.iter().chain([&table]) {
                    assert_close(&values(&block.gather().unwrap()), &expected, 2e-6);
                }
            }
        });
    }
}

/// The block is frozen in part, and one of its inputs comes from a trained layer twice over.
#[test]
fn a_block_takes_several_inputs_and_masks() {
    type Inputs = (Tensor<2>, Vec<Tensor<2>>, Option<Tensor<2, Bool>>);

    fn mix(
        (own, frozen): &(Linear, Linear),
        (first, others, mask): Inputs,
        scale: Tensor<2>,
    ) -> Tensor<2> {
        let mixed = own.forward(first) * frozen.forward(others[0].clone()) + others[1].clone();
        mixed.mask_fill(mask.unwrap(), 0.5) * scale
    }

    // The scale is used both inside and outside the block.
    fn inputs(first: &Linear, batch: &Batch) -> (Inputs, Tensor<2>) {
        let data = rows(batch.samples.clone());
        let hidden = first.forward(data.clone() * data.clone());
        let others = vec![hidden.clone().tanh(), data.clone()];
        ((hidden, others, Some(data.clone().greater_scalar(0.7))), data)
    }

    let block = || (layer(1), layer(2).no_grad());
    let expected = train_alone(3, (layer(0), block()), |(first, block), batch| {
        let (inputs, scale) = inputs(first, &batch);
        terms_of(mix(block, inputs, scale.clone()) + scale)
    });
    let expected = values(&expected);
    on_threads(3, |group| {
        let model = (layer(0), Sharded::new(&group, block()).unwrap());
        let (first, block) = train(&group, model, |(first, block), batch| {
            let (inputs, scale) = inputs(first, &batch);
            let inner = scale.clone();
            let mixed =
                block.forward(inputs, move |block, inputs| mix(block, inputs, inner.clone()))?;
            Ok(terms_of(mixed + scale))
        });

        assert_close(&values(&(first, block.gather().unwrap())), &expected, 2e-6);
    });
}

#[test]
fn gradients_pass_through_a_frozen_block_on_a_device_that_checkpoints() {
    fn data(batch: &Batch) -> Tensor<2> {
        Tensor::from_data(
            rows(batch.samples.clone()).into_data(),
            &device().gradient_checkpointing(),
        )
    }

    let layers = || {
        [0, 1].map(|seed| {
            let weight = Param::from_tensor(data(&Batch::of(seed * 7..seed * 7 + WIDTH)));
            Linear { weight, bias: None }.set_require_grad(seed == 0)
        })
    };
    let run = |layer: &Linear, hidden: Tensor<2>| layer.forward(hidden).tanh();
    let expected = train_alone(2, layers(), |[a, b], batch| terms_of(run(b, run(a, data(&batch)))));
    let expected = values(&expected);
    on_threads(2, |group| {
        let model = layers().map(|layer| Sharded::new(&group, layer).unwrap());
        let model = train(&group, model, |[a, b], batch| {
            b.forward(a.forward(data(&batch), run)?, run).map(terms_of)
        });

        assert_close(&values(&model.map(|it| it.gather().unwrap())), &expected, 2e-6);
    });
}

#[test]
fn adapters_on_quantized_weights_are_trained() {
    let adapted = || {
        let scheme = QuantScheme::default().with_store(QuantStore::Native);
        layer(0)
            .apply_qlora(QLora::new(Lora::new(2, 1.0), Quantizer::new(Calibration::MinMax, scheme)))
    };
    // The adapter is random, so all start from one.
    let start = Mutex::new(adapted());
    let copy = || start.lock().unwrap().valid().train();
    let alone = train_alone(2, copy(), |layer, batch| terms_of(layer.forward(rows(batch.samples))));
    let expected = values(&alone);
    assert_ne!(expected, values(&copy()));
    on_threads(2, |group| {
        let block = train(&group, Sharded::new(&group, copy()).unwrap(), |block, batch| {
            block.forward(rows(batch.samples), Linear::forward).map(terms_of)
        });

        assert_close(&values(&block.gather().unwrap()), &expected, 2e-6);
    });
}

/// AdamW would decay a weight that got a gradient of zeros.
#[test]
fn a_block_whose_output_no_loss_uses_is_left_alone() {
    on_threads(2, |group| {
        let model = [0, 1].map(|seed| Sharded::new(&group, layer(seed)).unwrap());
        let mut trainer = trainer(&group, model, AdamWConfig::new().init());
        step(&mut trainer, [rows(0..2)], |[body, logged], data| {
            let hidden = body.forward(data, Linear::forward).unwrap();
            logged.forward(hidden.clone(), Linear::forward).unwrap();
            terms_of(hidden)
        });

        let [body, logged] = trainer.into_model().map(|block| values(&block.gather().unwrap()));
        assert_ne!(body, values(&layer(0)));
        assert_eq!(logged, values(&layer(1)));
    });
}

/// Batch norm uses each rank's own batch, so plain data parallelism is what to compare with.
#[test]
fn running_statistics_are_updated_once_and_averaged() {
    fn run((layer, norm): &(Linear, BatchNorm), data: Tensor<2>) -> Tensor<2> {
        norm.forward(layer.forward(data)).tanh()
    }

    on_threads(3, |group| {
        let block = || (layer(0), BatchNormConfig::new(WIDTH).init(&device()));
        let plain = train(&group, block(), |block, Batch { samples, .. }| {
            Ok(squared_errors(run(block, rows(samples.clone())), samples))
        });
        let sharded = Sharded::new(&group, block()).unwrap();
        let sharded = train(&group, sharded, |block, Batch { samples, .. }| {
            Ok(squared_errors(block.forward(rows(samples.clone()), run)?, samples))
        });

        assert_ne!(values(&plain.1.running_mean), values(&block().1.running_mean));
        assert_close(&values(&sharded.gather().unwrap()), &values(&plain), 2e-6);
    });
}

#[test]
fn weights_of_other_float_types_keep_their_type_and_precision() {
    fn terms(weight: &Param<Tensor<2>>, batch: Batch) -> Tensor<1> {
        terms_of(rows(batch.samples).cast(weight.dtype()).matmul(weight.val()))
    }

    for (dtype, tolerance) in [(DType::F64, 1e-14), (DType::F16, 2e-3)] {
        let weight = || Param::from_tensor(rows(40..40 + WIDTH).cast(dtype));
        let expected = values(&train_alone(2, weight(), terms));
        on_threads(2, |group| {
            let sharded = train(&group, Sharded::new(&group, weight()).unwrap(), |block, batch| {
                block.forward((), move |weight, ()| terms(weight, batch.clone()))
            });
            let options = TrainerOptions::default().zero(Zero::Gradients);
            let mut zero =
                Trainer::with_options(&group, weight(), momentum(), RATE, options).unwrap();
            (0..2).for_each(|index| drop(step(&mut zero, [batch(index, group.rank())], terms)));

            for trained in [sharded.gather().unwrap(), zero.into_model()] {
                assert_eq!(trained.dtype(), dtype);
                assert_close(&values(&trained), &expected, tolerance);
            }
        });
    }
}
