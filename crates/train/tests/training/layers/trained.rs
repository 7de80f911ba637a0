//! The layers in a trainer on a mesh, against plain Burn with the whole model and the whole batch.

use burn::optim::GradientsParams;
use burn::prelude::*;
use burnring_core::CommResult;
use burnring_group::{Mesh, ProcessGroup};
use burnring_ir::Handle;
use burnring_testkit::on_threads;
use burnring_train::parallel::RingAttention;
use burnring_train::{Loss, Trainer, TrainerOptions};

use super::models::*;
use super::support::*;
use crate::fixture::{RATE, assert_close, sgd, values};

const MAX_NORM: f64 = 0.5;

/// Trains `model` on `mesh`, and returns it with the whole model that one process trained.
///
/// Each step is a length, and the sequences of each coordinate along the data axis.
fn train<M: Module>(
    mesh: &Mesh,
    model: M,
    steps: &[(usize, &[&[usize]])],
    loss: impl Fn(&M, Text) -> CommResult<Loss>,
) -> (M, Whole) {
    let options = TrainerOptions::default().bucket_bytes(1).clip_norm(MAX_NORM);
    let mut trainer = Trainer::on_mesh(mesh, model, sgd(), RATE, options).unwrap();
    let mut whole = with_noise(Whole::init());
    for &(len, sequences) in steps {
        let own = Text::new(sequences[mesh.group("data").map_or(0, ProcessGroup::rank)], len);
        let step = trainer.step_on([Handle::Existing(own)], &loss).unwrap().unwrap();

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
fn data_by_sequence_follows_one_process() {
    on_threads(4, |group| {
        let mesh = group.mesh(&[("data", 2), ("sequence", 2)]).unwrap();
        let (ring, model) = (ring_of(&mesh), with_noise(Whole::init()));
        let (model, whole) = train(&mesh, model, &[(5, &[&[0], &[1, 2]])], loss_on(&ring));
        assert_weights_near(&model, &whole);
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
