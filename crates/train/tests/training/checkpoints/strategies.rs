//! One run that changes its strategy and its size at every checkpoint.

use std::ops::Range;
use std::path::Path;

use burn::module::ModuleDisplay;
use burn::nn::Linear;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burnring_core::CommResult;
use burnring_group::Mesh;
use burnring_testkit::on_threads;
use burnring_train::checkpoint::{Checkpoints, Pretrained, export};
use burnring_train::parallel::{ColumnParallelLinear, RowParallelLinear};
use burnring_train::pipeline::Pipeline;
use burnring_train::sharding::{Sharded, Zero};
use burnring_train::{Batches, Step, Trainer, TrainerOptions};

use super::run::*;
use crate::fixture::*;

#[derive(Module, Debug)]
struct Layers<A, B> {
    first: A,
    second: B,
}

#[derive(Clone, Copy, Debug)]
enum Strategy {
    Replicated(Option<Zero>),
    Sharded,
    Tensor,
    ShardedTensor,
    Pipeline,
}

/// A part of the run, from one checkpoint to the next. It returns all losses so far.
struct Leg {
    mesh: Mesh,
    checkpoints: Checkpoints,
    positions: Range<u64>,
    options: TrainerOptions,
}

impl Leg {
    fn run<A: Module + ModuleDisplay, B: Module + ModuleDisplay>(
        mut self,
        (first, second): (A, B),
        mut step: impl FnMut(&mut Trainer<Layers<A, B>>, &mut Batches<Vec<usize>>) -> Stepped,
    ) -> CommResult<Vec<f64>> {
        let (model, optimizer) = (Layers { first, second }, AdamConfig::new().init());
        let mut trainer = Trainer::on_mesh(&self.mesh, model, optimizer, 0.05, self.options)?;
        let mut batches = batches(self.positions.end);
        self.checkpoints.resume(&mut trainer, &mut batches)?;
        assert_eq!(batches.position(), self.positions.start);
        while step(&mut trainer, &mut batches)?.is_some() {}
        self.checkpoints.save(&mut trainer)?;
        Ok(trainer.losses().to_vec())
    }

    fn run_whole<A: Module + ModuleDisplay, B: Module + ModuleDisplay>(
        self,
        layers: (A, B),
        first: fn(&A, Tensor<2>) -> CommResult<Tensor<2>>,
        second: fn(&B, Tensor<2>) -> CommResult<Tensor<2>>,
    ) -> CommResult<Vec<f64>> {
        let forward = |model: &Layers<A, B>, samples: Vec<usize>| {
            let hidden = first(&model.first, inputs(&samples))?.tanh();
            CommResult::Ok(loss(errors(second(&model.second, hidden)?, inputs(&samples))))
        };
        self.run(layers, |trainer, batches| trainer.step(batches, forward))
    }

    fn follow(self, strategy: Strategy) -> CommResult<Vec<f64>> {
        // Only the first leg has the run's initial weights.
        let seed = 2 * usize::from(self.positions.start > 0);
        let (first, second) = (layer(seed), layer(seed + 1));
        let data = &self.mesh.group("data")?.clone();
        let split = |mesh: &Mesh| {
            let group = mesh.group("tensor")?;
            let first = ColumnParallelLinear::from_whole(first.clone(), group)?;
            CommResult::Ok((first, RowParallelLinear::from_whole(second.clone(), group)?))
        };
        match strategy {
            Strategy::Replicated(zero) => {
                let options = zero.into_iter().fold(self.options, TrainerOptions::zero);
                let plain = |layer: &Linear, x| Ok(layer.forward(x));
                Self { options, ..self }.run_whole((first, second), plain, plain)
            }
            Strategy::Sharded => {
                let layers = (Sharded::new(data, first)?, Sharded::new(data, second)?);
                let sharded = |layer: &Sharded<Linear>, x| layer.forward(x, Linear::forward);
                self.run_whole(layers, sharded, sharded)
            }
            Strategy::Tensor => {
                let layers = split(&self.mesh)?;
                self.run_whole(layers, ColumnParallelLinear::forward, RowParallelLinear::forward)
            }
            Strategy::ShardedTensor => {
                let (first, second) = split(&self.mesh)?;
                self.run_whole(
                    (Sharded::new(data, first)?, Sharded::new(data, second)?),
                    |layer, x| layer.try_forward(x, ColumnParallelLinear::forward),
                    |layer, x| layer.try_forward(x, RowParallelLinear::forward),
                )
            }
            Strategy::Pipeline => {
                let pipeline = Pipeline::new(self.mesh.group("pipeline")?, &device())?;
                let own =
                    (pipeline.is_first().then_some(first), pipeline.is_last().then_some(second));
                self.run(own, |trainer, batches| {
                    trainer.step_pipelined(
                        &pipeline,
                        batches,
                        |samples| vec![inputs(&samples)],
                        |model, x, hidden| {
                            let first = model.first.as_ref().map(|it| it.forward(x.clone()).tanh());
                            let hidden = first.or(hidden).unwrap();
                            Ok(model.second.iter().fold(hidden, |hidden, it| it.forward(hidden)))
                        },
                        |_, x, output| Ok(loss(errors(output, x))),
                    )
                })
            }
        }
    }
}

type Stepped = CommResult<Option<Step>>;

/// A strategy, with its ranks along the data axis and along its other axis.
type Layout = (Strategy, usize, usize);

fn run_leg(directory: &Path, layout: Layout, positions: Range<u64>) -> Vec<Vec<f64>> {
    println!("{positions:?} as {layout:?}");
    let (strategy, data, other) = layout;
    let axis = if matches!(strategy, Strategy::Pipeline) { "pipeline" } else { "tensor" };
    on_threads(data * other, |group| {
        let leg = Leg {
            mesh: group.mesh(&[("data", data), (axis, other)]).unwrap(),
            checkpoints: Checkpoints::new(directory).gathered(data == 2),
            positions: positions.clone(),
            options: TrainerOptions::default(),
        };
        leg.follow(strategy).unwrap()
    })
}

/// The samples of each step, as one rank gets them.
fn global_batches(steps: u64) -> Vec<Vec<usize>> {
    let record = |group| {
        let (mut trainer, mut batches) = (trainer(&group, Net::new(0), sgd()), batches(steps));
        let mut all = Vec::new();
        let mut forward = |net: &Net, samples| {
            all.push(samples);
            loss_of_numbers(net, vec![0])
        };
        while trainer.step(&mut batches, &mut forward).unwrap().is_some() {}
        all
    };
    on_threads(1, record).remove(0)
}

fn exported(directory: &Path) -> Layers<Linear, Linear> {
    let file = directory.join("model.safetensors");
    export(directory, &file).unwrap();
    Pretrained::open(file).unwrap().load(Layers { first: layer(8), second: layer(9) }).unwrap()
}

#[test]
fn a_run_follows_plain_burn_through_every_strategy() {
    use Strategy::*;

    // Layers have 3 rows, so some of 4 ranks hold none.
    let legs = [
        (Replicated(None), 2, 1),
        (Sharded, 4, 1),
        (Tensor, 1, 3),
        (Replicated(Some(Zero::OptimizerState)), 4, 1),
        (Pipeline, 1, 3),
        (ShardedTensor, 2, 2),
        (Sharded, 3, 1),
        (Pipeline, 2, 2),
        (Replicated(Some(Zero::Gradients)), 2, 1),
        (Tensor, 2, 2),
        (Replicated(None), 1, 1),
    ];
    let directory = tempfile::tempdir().unwrap();
    let mut model = Layers { first: layer(0), second: layer(1) };
    let (mut optimizer, mut losses) = (AdamConfig::new().init(), Vec::new());
    for (samples, layout) in global_batches(legs.len() as u64).iter().zip(legs) {
        let outputs = model.second.forward(model.first.forward(inputs(samples)).tanh());
        let loss = errors(outputs, inputs(samples)).mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(0.05, model, gradients);
        losses.push(loss.into_scalar());

        let end = losses.len() as u64;
        for own in run_leg(directory.path(), layout, end - 1..end) {
            assert_close(&own, &losses, 1e-6);
        }
        assert_close(&values(&exported(directory.path())), &values(&model), 1e-5);
    }
}

#[test]
fn under_the_same_strategy_the_bits_are_the_same() {
    use Strategy::*;

    for layout in
        [(Replicated(Some(Zero::Gradients)), 3, 1), (ShardedTensor, 2, 2), (Pipeline, 1, 2)]
    {
        let [straight, stopped] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        run_leg(stopped.path(), layout, 0..1);
        assert_eq!(run_leg(stopped.path(), layout, 1..3), run_leg(straight.path(), layout, 0..3));
        assert_eq!(record_of(exported(stopped.path())), record_of(exported(straight.path())));
    }
}
