//! Copies of a weight that differ between ranks are an error, unless the trainer can keep them alike.

use burn::lr_scheduler::linear::LinearLrSchedulerConfig;
use burn::module::Param;
use burn::nn::Linear;
use burn::optim::{AdamConfig, AdamWConfig, ModuleOptimizer};
use burn::prelude::*;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::checkpoint::Checkpoints;
use burnring_train::parallel::{self, ColumnParallelLinear, RowParallelLinear};
use burnring_train::pipeline::Pipeline;
use burnring_train::sharding::{Sharded, Zero};
use burnring_train::{Trainer, TrainerOptions};

use crate::fixture::*;

#[track_caller]
fn assert_mismatch(error: CommError, ranks: &[usize], expected: &str) {
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, ranks), "{error}");
    assert!(error.to_string().contains(expected), "{error}");
}

/// An optimizer whose results differ in their last bits if it `is_odd`, as on another device.
fn adam(is_odd: bool) -> ModuleOptimizer {
    AdamConfig::new().with_epsilon(if is_odd { 1.0001e-3 } else { 1e-3 }).init()
}

fn train(trainer: &mut Trainer<Net>, steps: u64) -> CommResult<()> {
    let mut batches = numbers(24, 6).training(1).steps(steps);
    while trainer.step(&mut batches, loss_of_numbers)?.is_some() {}
    Ok(())
}

#[test]
fn the_rank_that_drifts_is_named_in_training_or_at_its_end() {
    on_processes(3, |group| {
        for steps in [1, 50] {
            let mut trainer = trainer(&group, Net::new(0), adam(group.rank() == 0));

            let error = train(&mut trainer, steps).unwrap_err();

            assert_mismatch(error, &[0], "have drifted apart between ranks 1-2 and rank 0");
            assert_eq!(trainer.updates(), 1);
        }
    });
}

#[test]
fn one_value_that_differs_is_not_saved() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(3, |group| {
        let model = [Param::from_tensor(Tensor::<1>::zeros([1000], &device()))];
        let mut trainer = trainer(&group, model, adam(group.rank() == 2));
        for _ in 0..3 {
            step(&mut trainer, [()], |[weight], ()| weight.val().slice(77..78) * 1e-3);
        }

        let error = Checkpoints::new(directory.path()).save(&mut trainer).unwrap_err();

        assert_mismatch(error, &[2], "the copies of `0` have drifted apart");
        // The folder of the locks goes with the last rank's.
        group.barrier().unwrap();
        let saved = std::fs::read_dir(directory.path()).unwrap().flatten();
        assert_eq!(saved.filter(|entry| entry.path().is_dir()).count(), 0);
    });
}

/// There the copies stay alike, but each part of the model is trained in another way.
#[test]
fn other_settings_are_found_where_each_rank_updates_only_a_part() {
    on_threads(3, |group| {
        let plain = TrainerOptions::default;
        let decay = if group.rank() == 1 { 0.02 } else { 0.01 };
        let odd = || AdamWConfig::new().with_weight_decay(decay).init();
        for options in [plain().zero(Zero::OptimizerState), plain().share_updates(true)] {
            let error = Trainer::with_options(&group, Net::new(0), odd(), RATE, options.clone());
            assert_mismatch(error.unwrap_err(), &[1], "the optimizer of `input.weight` differs");

            let last = if group.rank() == 2 { 0.0625 } else { 0.03125 };
            let schedule = LinearLrSchedulerConfig::new(0.125, last, 8).init().unwrap();
            let trainer = Trainer::with_options(&group, Net::new(0), sgd(), schedule, options);
            assert_mismatch(train(&mut trainer.unwrap(), 9).unwrap_err(), &[2], "learning rate");
        }
        let error = Trainer::new(&group, Sharded::new(&group, layer(0)).unwrap(), odd(), RATE);
        assert_mismatch(error.unwrap_err(), &[1], "the optimizer of `weight` differs");
    });
}

/// Every rank scales its own share of the features by one `gain`.
#[derive(Module, Debug)]
struct Gated {
    up: ColumnParallelLinear,
    gain: Param<Tensor<2>>,
    down: RowParallelLinear,
}

fn train_gated(
    group: &ProcessGroup,
    optimizer: ModuleOptimizer,
    options: TrainerOptions,
    gain: impl Fn(&ProcessGroup, Tensor<2>) -> CommResult<Tensor<2>>,
) -> CommResult<Vec<f64>> {
    let mesh = group.mesh(&[("tensor", group.world_size())])?;
    let tensor = mesh.group("tensor")?;
    let model = Gated {
        up: ColumnParallelLinear::from_whole(layer(0), tensor)?,
        gain: Param::from_tensor(Tensor::ones([1, 1], &device())),
        down: RowParallelLinear::from_whole(layer(1), tensor)?,
    };
    let mut trainer = Trainer::on_mesh(&mesh, model, optimizer, RATE, options)?;
    let mut batches = (0..5).map(|number| Handle::Existing(4 * number..4 * number + 4));
    let forward = |model: &Gated, samples: std::ops::Range<usize>| {
        // As one hands it to a layer of Burn's.
        let gain = Param::initialized(model.gain.id, gain(tensor, model.gain.val())?);
        let hidden = model.up.forward(rows(samples.clone()))? * gain.val();
        Ok(loss(squared_errors(model.down.forward(hidden)?, samples)))
    };
    while trainer.step_on(batches.next(), forward)?.is_some() {}
    Ok(values(&trainer.model().gain))
}

#[test]
fn a_whole_weight_that_works_on_shares_is_refused_without_fan_out() {
    on_threads(3, |group| {
        let (plain, alone) = (TrainerOptions::default, group.subgroup(&[group.rank()]).unwrap());
        let expected = train_gated(&alone, sgd(), plain(), |_, gain| Ok(gain)).unwrap();

        let error = train_gated(&group, sgd(), plain(), |_, gain| Ok(gain)).unwrap_err();
        let fanned_out = train_gated(&group, sgd(), plain(), parallel::fan_out).unwrap();

        let error = error.to_string();
        assert!(error.starts_with("training step 1: ") && error.contains("`gain`"), "{error}");
        assert!(error.contains("parallel::fan_out"), "{error}");
        assert_close(&fanned_out, &expected, 2e-6);
    });
}

#[test]
fn tensor_ranks_that_round_differently_keep_the_same_bits() {
    on_threads(3, |group| {
        let is_odd = group.rank() == 1;
        // The value stays as it is, and its gradient changes a little.
        let rounded = |tensor: &ProcessGroup, gain: Tensor<2>| {
            let nudge = (gain.clone() - gain.clone().detach()) * if is_odd { 1e-4 } else { 0.0 };
            parallel::fan_out(tensor, gain + nudge)
        };
        let shared = TrainerOptions::default().share_updates(true);
        for (optimizer, options) in [(sgd(), TrainerOptions::default()), (adam(is_odd), shared)] {
            let gain = train_gated(&group, optimizer, options, rounded).unwrap();

            assert_ne!(gain, [1.0]);
            assert_eq!(group.all_gather_object(&gain).unwrap(), vec![gain; 3]);
        }
    });
}

#[test]
fn a_tied_weight_on_unlike_stages_is_kept_alike_or_named() {
    on_threads(3, |group| {
        let mesh = group.mesh(&[("pipeline", 3)]).unwrap();
        let pipeline = Pipeline::new(mesh.group("pipeline").unwrap(), &device()).unwrap();
        let train = |options| {
            let optimizer = adam(group.rank() == 2);
            let mut trainer = Trainer::on_mesh(&mesh, layer(0), optimizer, RATE, options)?;
            for _ in 0..3 {
                trainer.step_pipelined_on(
                    &pipeline,
                    [Handle::Existing(())],
                    |()| vec![()],
                    |tied: &Linear, (), input| Ok(tied.forward(input.unwrap_or(rows(0..4)))),
                    |_, (), output| Ok(loss(squared_errors(output, 0..4) * 1e-3)),
                )?;
            }
            CommResult::Ok(trainer)
        };

        assert_same_bits(&group, &train(TrainerOptions::default().share_updates(true)).unwrap());
        assert_mismatch(train(TrainerOptions::default()).unwrap_err(), &[2], "have drifted apart");
    });
}

#[test]
fn stages_with_no_weight_in_common_must_have_one_schedule_too() {
    on_threads(3, |group| {
        let mesh = group.mesh(&[("pipeline", 3)]).unwrap();
        let pipeline = Pipeline::new(mesh.group("pipeline").unwrap(), &device()).unwrap();
        let model = [0, 1, 2].map(|stage| (stage == group.rank()).then(|| layer(stage)));
        let schedule =
            LinearLrSchedulerConfig::new(0.1, 0.01, 10 + group.rank() / 2).init().unwrap();
        let mut trainer =
            Trainer::on_mesh(&mesh, model, sgd(), schedule, TrainerOptions::default()).unwrap();

        let outcome = (0..3).try_for_each(|_| {
            let step = trainer.step_pipelined_on(
                &pipeline,
                [Handle::Existing(())],
                |()| vec![()],
                |model, (), input| {
                    Ok(model[group.rank()].as_ref().unwrap().forward(input.unwrap_or(rows(0..2))))
                },
                |_, (), output: Tensor<2>| Ok(loss(output.square().flatten(0, 1))),
            );
            step.map(drop)
        });

        assert_mismatch(outcome.unwrap_err(), &[2], "the same schedule");
    });
}
