//! The layers in a trainer on a mesh, against plain Burn with the whole model and the whole batch.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burnring_core::CommResult;
use burnring_group::{Mesh, ProcessGroup};
use burnring_ir::Handle;
use burnring_testkit::on_threads;
use burnring_train::parallel::RingAttention;
use burnring_train::pipeline::Pipeline;
use burnring_train::sharding::Zero;
use burnring_train::{Loss, Step, Trainer, TrainerOptions};

use super::models::*;
use super::support::*;
use crate::fixture::{RATE, assert_close, device, sgd, values};

const MAX_NORM: f64 = 0.5;

/// Each step is a length, and the sequences of each coordinate along the data axis.
type Steps<'a> = &'a [(usize, &'a [&'a [usize]])];

/// In the second, one rank of a ring of two counts no token of sequence 0.
const TWO_STEPS: Steps = &[(5, &[&[0], &[1, 2]]), (3, &[&[0], &[3, 4, 5]])];

/// Trains `model` on `mesh`, and returns it with the whole model that one process trained.
fn train<M: Module>(
    mesh: &Mesh,
    model: M,
    steps: Steps,
    loss: impl Fn(&M, Text) -> CommResult<Loss>,
) -> (M, Whole) {
    train_with(mesh, model, None, steps, |trainer, own| trainer.step_on([own], &loss))
}

fn train_with<M: Module>(
    mesh: &Mesh,
    model: M,
    zero: Option<Zero>,
    steps: Steps,
    step: impl Fn(&mut Trainer<M>, Handle<Text>) -> CommResult<Option<Step>>,
) -> (M, Whole) {
    let options = TrainerOptions::default().bucket_bytes(1).clip_norm(MAX_NORM);
    let options = zero.into_iter().fold(options, TrainerOptions::zero);
    let mut trainer = Trainer::on_mesh(mesh, model, sgd(), RATE, options).unwrap();
    let mut whole = with_noise(Whole::init());
    for &(len, sequences) in steps {
        let own = Text::new(sequences[mesh.group("data").map_or(0, ProcessGroup::rank)], len);
        let step = step(&mut trainer, Handle::Existing(own)).unwrap().unwrap();

        let text = Text::new(&sequences.concat(), len);
        assert_eq!(step.samples, text.counted() as u64);
        let expected = whole.loss(text);
        let gradients = expected.backward();
        let squares = values(&gradients_of(&whole, &gradients)).into_iter().map(|it| it * it);
        let norm = squares.sum::<f64>().sqrt();
        assert!(norm > MAX_NORM);
        let ratios =
            [step.loss / expected.into_scalar::<f64>(), step.gradient_norm.unwrap() / norm];
        assert_close(&ratios, &[1.0; 2], 2e-6);
        let gradients = GradientsParams::from_grads(gradients, &whole);
        whole = sgd().step(RATE * MAX_NORM / norm, whole, gradients);
    }
    (trainer.into_model(), whole)
}

fn ring_of(mesh: &Mesh) -> RingAttention {
    RingAttention::new(mesh.group("sequence").unwrap().clone()).causal(true)
}

fn loss_on(ring: &RingAttention) -> impl Fn(&Whole, Text) -> CommResult<Loss> {
    |model, text| {
        let own = text.held_by(ring);
        Ok(Loss::mean(model.loss_on(ring, own.clone())?, own.counted()))
    }
}

#[test]
fn data_by_tensor_follows_one_process_with_clipping() {
    on_threads(4, |group| {
        let mesh = group.mesh(&[("data", 2), ("tensor", 2)]).unwrap();
        let split = |whole| Split::from_whole(whole, mesh.group("tensor").unwrap());
        let steps: [(_, &[&[_]]); 2] = [(5, &[&[0], &[1, 2, 3]]), (3, &[&[4, 5], &[6]])];
        let loss =
            |model: &Split, text: Text| Ok(Loss::mean(model.loss(text.clone())?, text.counted()));
        let (model, whole) = train(&mesh, split(with_noise(Whole::init())), &steps, loss);
        assert_weights_near(&model, &split(whole));
    });
}

#[test]
fn ranks_of_a_ring_may_count_unequal_numbers_of_tokens_or_none() {
    on_each_size(|group| {
        let mesh = group.mesh(&[("sequence", group.world_size())]).unwrap();
        let (ring, short) = (ring_of(&mesh), group.world_size() + 1);
        assert_eq!(Text::new(&[0], short).held_by(&ring).counted() == 0, group.rank() == 1);
        let steps: [(_, &[&[_]]); 2] = [(7, &[&[1, 2]]), (short, &[&[0]])];
        let (model, whole) = train(&mesh, with_noise(Whole::init()), &steps, loss_on(&ring));
        assert_weights_near(&model, &whole);
    });
}

#[test]
fn data_by_sequence_follows_one_process_with_and_without_zero() {
    on_threads(4, |group| {
        let mesh = group.mesh(&[("data", 2), ("sequence", 2)]).unwrap();
        let ring = ring_of(&mesh);
        assert_eq!(Text::new(&[0], 3).held_by(&ring).counted() == 0, group.rank() % 2 == 1);
        for zero in [None, Some(Zero::OptimizerState), Some(Zero::Gradients)] {
            let step = |trainer: &mut Trainer<Whole>, own| trainer.step_on([own], loss_on(&ring));
            let (model, whole) =
                train_with(&mesh, with_noise(Whole::init()), zero, TWO_STEPS, step);
            assert_weights_near(&model, &whole);
        }
    });
}

#[test]
fn a_ring_runs_inside_a_sharded_block() {
    on_threads(4, |group| {
        let mesh = group.mesh(&[("data", 2), ("sequence", 2)]).unwrap();
        let (ring, model) = (ring_of(&mesh), WithShards::of(with_noise(Whole::init()), &group));
        let (model, whole) = train(&mesh, model, TWO_STEPS, |model, text| {
            let own = text.held_by(&ring);
            Ok(Loss::mean(model.loss_on(&ring, own.clone())?, own.counted()))
        });
        assert_weights_near(&model.gather(), &whole);
    });
}

#[test]
fn a_ring_runs_inside_either_stage_of_two_pipelines() {
    on_threads(8, |group| {
        let mesh = group.mesh(&[("data", 2), ("pipeline", 2), ("sequence", 2)]).unwrap();
        let pipeline = Pipeline::new(mesh.group("pipeline").unwrap(), &device()).unwrap();
        let ring = ring_of(&mesh);
        let step = |trainer: &mut Trainer<Stage>, own| {
            trainer.step_pipelined_on(
                &pipeline,
                [own],
                |text: Text| text.held_by(&ring).one_by_one(),
                |stage, own, input| stage.hidden(&ring, own, input),
                |stage, own, hidden| Ok(Loss::mean(stage.loss(own.clone(), hidden), own.counted())),
            )
        };
        for (attends, zero) in [(0, None), (1, Some(Zero::Gradients))] {
            let stage = |whole| Stage::of(whole, pipeline.stage(), attends);
            let (model, whole) =
                train_with(&mesh, stage(with_noise(Whole::init())), zero, TWO_STEPS, step);
            assert_weights_near(&model, &stage(whole));
        }
    });
}

#[test]
fn sequence_by_tensor_follows_one_process() {
    on_threads(4, |group| {
        let mesh = group.mesh(&[("sequence", 2), ("tensor", 2)]).unwrap();
        let (ring, split) =
            (ring_of(&mesh), |whole| Split::from_whole(whole, mesh.group("tensor").unwrap()));
        let loss = |model: &Split, text: Text| {
            let own = text.held_by(&ring);
            Ok(Loss::mean(model.loss_on(&ring, own.clone())?, own.counted()))
        };
        let model = split(with_noise(Whole::init()));
        let (model, whole) = train(&mesh, model, &[(5, &[&[0, 1]])], loss);
        assert_weights_near(&model, &split(whole));
    });
}
