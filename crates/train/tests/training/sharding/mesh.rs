//! The trainer on a mesh, and with a backward pass that communicates.

use burn::nn::Linear;
use burn::prelude::*;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::{Mesh, ProcessGroup};
use burnring_ir::{Handle, TensorError};
use burnring_testkit::on_threads;
use burnring_train::parallel::{ColumnParallelLinear, Losses, RowParallelLinear, all_reduce};
use burnring_train::pipeline::Pipeline;
use burnring_train::sharding::{Sharded, Zero};
use burnring_train::{Batches, Loss, Trainer, TrainerOptions};

use super::refusals::assert_refused;
use super::strategies::*;
use crate::fixture::*;

type Pair = (ColumnParallelLinear, RowParallelLinear);

fn data_by_tensor(group: &ProcessGroup) -> Mesh {
    group.mesh(&[("data", 2), ("tensor", 2)]).unwrap()
}

fn pair(mesh: &Mesh) -> Pair {
    let tensor = mesh.group("tensor").unwrap();
    let up = ColumnParallelLinear::from_whole(layer(0), tensor).unwrap();
    (up, RowParallelLinear::from_whole(layer(1), tensor).unwrap())
}

fn through((up, down): &Pair, data: Tensor<2>) -> CommResult<Tensor<2>> {
    down.forward(up.forward(data)?.tanh())
}

fn data_of(samples: &[usize]) -> Tensor<2> {
    Tensor::cat(samples.iter().map(|&at| rows(at..at + 1)).collect(), 0)
}

fn terms_of(outputs: Tensor<2>) -> Tensor<1> {
    outputs.square().mean_dim(1).squeeze_dim(1)
}

/// The losses and then the norms of three steps on all of 5 samples.
fn history<M: Module>(
    mut trainer: Trainer<M>,
    forward: impl Fn(&M, Tensor<2>) -> CommResult<Tensor<2>>,
) -> Vec<f64> {
    let (mut batches, mut norms) = (numbers(5, 5).training(0).epochs(3), Vec::new());
    let forward =
        |model: &M, own: Vec<usize>| forward(model, data_of(&own)).map(terms_of).map(loss);
    while let Some(step) = trainer.step(&mut batches, forward).unwrap() {
        assert_eq!(step.samples, 5);
        norms.extend(step.gradient_norm);
    }
    [trainer.losses(), &norms].concat()
}

#[test]
fn every_strategy_combines_with_tensor_parallelism_under_one_norm() {
    let (mut model, mut optimizer) = ([0, 1, 2].map(layer), momentum());
    let (mut losses, mut norms) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        let [up, down, last] = &model;
        let loss = || terms_of(last.forward(down.forward(up.forward(rows(0..5)).tanh()))).mean();
        losses.push(loss().into_scalar());
        let (gradients, norm) = clipped_gradients(&model, loss, Some(0.2));
        norms.extend(norm);
        model = optimizer.step(RATE, model, gradients);
    }
    let expected = [losses, norms].concat();

    on_threads(4, |group| {
        let (mesh, options) = (data_by_tensor(&group), TrainerOptions::default().clip_norm(0.2));
        // What is not split takes rank 0's values along both axes.
        let last = || layer(2 + group.rank());
        for zero in [None, Some(Zero::OptimizerState), Some(Zero::Gradients)] {
            let options = zero.into_iter().fold(options.clone(), TrainerOptions::zero);
            let trainer = Trainer::on_mesh(&mesh, (pair(&mesh), last()), momentum(), RATE, options);
            let history = history(trainer.unwrap(), |(pair, last), data| {
                Ok(last.forward(through(pair, data)?))
            });
            assert_close(&history, &expected, 2e-6);
        }
        let model = (Sharded::new(mesh.group("data").unwrap(), pair(&mesh)).unwrap(), last());
        let trainer = Trainer::on_mesh(&mesh, model, momentum(), RATE, options).unwrap();
        let history = history(trainer, |(pair, last), data| {
            Ok(last.forward(pair.try_forward(data, through)?))
        });
        assert_close(&history, &expected, 2e-6);
    });
}

#[test]
fn what_goes_wrong_on_one_rank_reaches_the_whole_mesh() {
    on_threads(4, |group| {
        let (mesh, is_odd) = (data_by_tensor(&group), group.rank() == 3);
        let start = || Trainer::on_mesh(&mesh, pair(&mesh), sgd(), RATE, TrainerOptions::default());
        let forward = |pair: &Pair, data| through(pair, data).map(terms_of).map(loss);
        let good = || Handle::Existing(rows(0..2));

        let mut trainer = start().unwrap();
        let batch = if is_odd { Handle::Errored(TensorError::new("unreadable")) } else { good() };
        let step = trainer.step_on([batch], forward).unwrap().unwrap();
        assert_eq!(step.skipped.unwrap().root_cause(), "unreadable");
        assert!(trainer.step_on([good()], forward).unwrap().unwrap().skipped.is_none());

        let miscount = |pair: &Pair, data| {
            through(pair, data).map(|it| Loss::mean(it.mean(), 2 + usize::from(is_odd)))
        };
        assert_refused(
            trainer.step_on([good()], miscount),
            ErrorKind::Mismatch,
            "from 4 to 5 samples",
        );

        let error = trainer.step_on((!is_odd).then(good), forward).unwrap_err();
        assert!(error.to_string().contains("some of them have more than others"), "{error}");
    });
}

/// The failing rank stays alive, and its peer is already waiting in the first layer.
#[test]
fn a_forward_that_fails_on_one_rank_releases_the_others() {
    on_threads(4, |group| {
        for error in
            [CommError::new(ErrorKind::Backend, "no ink"), TensorError::new("no ink").into()]
        {
            let (mesh, options) = (data_by_tensor(&group), TrainerOptions::default());
            let mut trainer = Trainer::on_mesh(&mesh, pair(&mesh), sgd(), RATE, options).unwrap();
            let outcome =
                trainer.step_on([Handle::Existing(rows(0..2))], |pair, data| match group.rank() {
                    3 => Err(error.clone()),
                    _ => through(pair, data).map(terms_of).map(loss),
                });

            let error = outcome.unwrap_err();
            assert!(error.to_string().contains("no ink"), "{error}");
            group.barrier().unwrap();
        }
    });
}

/// Both stages hold the one layer, so it is tied.
#[test]
fn zero_combines_with_a_pipeline() {
    let (mut model, mut optimizer) = (layer(0), momentum());
    for _ in 0..2 {
        let loss = || terms_of(model.forward(model.forward(rows(0..5)).tanh()).tanh()).mean();
        let (gradients, _) = clipped_gradients(&model, loss, Some(0.01));
        model = optimizer.step(RATE, model, gradients);
    }
    let expected = values(&model);
    on_threads(4, |group| {
        let mesh = group.mesh(&[("data", 2), ("pipeline", 2)]).unwrap();
        let pipeline = Pipeline::new(mesh.group("pipeline").unwrap(), &device()).unwrap();
        let options = TrainerOptions::default().zero(Zero::Gradients).clip_norm(0.01);
        let start = |model| Trainer::on_mesh(&mesh, model, momentum(), RATE, options.clone());
        assert_refused(start(layer(0).no_grad()), ErrorKind::InvalidCall, "requires a gradient");

        let mut trainer = start(layer(0)).unwrap();
        let mut step = |batches: &mut Batches<Vec<usize>>| {
            let stage = |layer: &Linear, own: &Vec<usize>, input: Option<Tensor<2>>| {
                CommResult::Ok(layer.forward(input.unwrap_or_else(|| data_of(own))).tanh())
            };
            let finish = |_: &Linear, _: Vec<usize>, output| CommResult::Ok(loss(terms_of(output)));
            trainer.step_pipelined(&pipeline, batches, |own| vec![own], stage, finish)
        };
        let unlike = numbers(5, 5).share(if group.rank() == 3 { 4 } else { 1 });
        assert_refused(
            step(&mut unlike.training(0)),
            ErrorKind::Mismatch,
            "part of a shared batch",
        );
        let mut batches = numbers(5, 5).training(0).epochs(2);
        while step(&mut batches).unwrap().is_some() {}

        assert_close(&values(trainer.model()), &expected, 2e-6);
    });
}

#[test]
fn a_mesh_with_an_unknown_axis_or_a_difference_in_one_group_is_refused() {
    on_threads(4, |group| {
        let start =
            |mesh, model| Trainer::on_mesh(mesh, model, sgd(), RATE, TrainerOptions::default());
        let unknown = group.mesh(&[("dp", 4)]).unwrap();
        assert_refused(start(&unknown, layer(0)), ErrorKind::InvalidCall, "axis \"dp\"");

        let mesh = data_by_tensor(&group);
        let model = if group.rank() == 3 { Linear { bias: None, ..layer(0) } } else { layer(0) };
        assert_refused(start(&mesh, model), ErrorKind::Mismatch, "`bias`");
    });
}

/// Each rank's loss depends on the others' activations. The last rank counts no samples, and its
/// mean is NaN.
#[test]
fn losses_are_weighted_before_a_backward_that_communicates() {
    let count = |rank: usize, ranks: usize| if rank + 1 == ranks { 0 } else { 1 + 3 * rank };
    let hidden = |layer: &Linear, rank: usize| layer.forward(rows(rank..rank + 1)).tanh();
    let terms = |sum: Tensor<2>, rank, ranks| terms_of(rows(9..9 + count(rank, ranks)) * sum);
    for ranks in 2..=4 {
        let mut reference = Reference { model: layer(0), optimizer: sgd() };
        for _ in 0..2 {
            reference.step(0..ranks - 1, |layer, rank| {
                let sum = (0..ranks).map(|rank| hidden(layer, rank)).reduce(Tensor::add);
                terms(sum.unwrap(), rank, ranks)
            });
        }
        let expected = values(&reference.model);
        on_threads(ranks, |group| {
            let (rank, mut trainer) = (group.rank(), trainer(&group, layer(0), sgd()));
            let forward = |layer: &Linear, ()| -> CommResult<Loss> {
                let sum = all_reduce(&group, hidden(layer, rank), Losses::Summed)?;
                Ok(match count(rank, ranks) {
                    0 => Loss::mean(sum.sum() * 0.0 / 0.0, 0),
                    _ => loss(terms(sum, rank, ranks)),
                })
            };
            for _ in 0..2 {
                trainer.step_on([Handle::Existing(())], forward).unwrap();
            }

            assert_close(&values(trainer.model()), &expected, 2e-6);
        });
    }
}

/// The others would otherwise wait inside forward for the rank that has nothing to run.
#[test]
fn a_batch_that_fails_to_load_is_skipped_where_ranks_of_other_batches_communicate() {
    on_threads(4, |group| {
        let mesh = data_by_tensor(&group);
        let data = mesh.group("data").unwrap();
        let forward = |pair: &Pair, own| {
            all_reduce(data, through(pair, own)?, Losses::Summed).map(terms_of).map(loss)
        };
        let weights_after = |steps: usize, failing: &[usize]| {
            let options = TrainerOptions::default();
            let mut trainer = Trainer::on_mesh(&mesh, pair(&mesh), sgd(), RATE, options).unwrap();
            let mut batches = (0..steps).flat_map(|step| {
                let own = 2 * data.rank()..2 * data.rank() + 2;
                let first = match group.rank() == 3 && failing.contains(&step) {
                    true => Handle::Errored(TensorError::new("unreadable")),
                    false => Handle::Existing(rows(own)),
                };
                [first, Handle::Existing(rows(7..9))]
            });
            for step in 0..steps {
                let taken = trainer.step_on(batches.by_ref().take(2), forward).unwrap().unwrap();
                let cause = taken.skipped.map(|cause| cause.root_cause().to_owned());
                assert_eq!(cause.as_deref(), failing.contains(&step).then_some("unreadable"));
            }
            assert!(batches.next().is_none());
            values(trainer.model())
        };
        assert_eq!(weights_after(7, &[0, 5]), weights_after(5, &[]));
    });
}
