//! Replicas that synchronise only now and then.

use burn::module::Param;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn::prelude::*;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::checkpoint::Checkpoints;
use burnring_train::plan::SyncBatchNorm;
use burnring_train::{Batches, Diloco, DistributedSampler, Loss, Step, Trainer, TrainerOptions};

use crate::fixture::*;
use crate::planned::model::{self, Model, Texts, text};

/// The losses and then the logits after 4 steps.
fn outcome(group: &ProcessGroup, plan: &str, diloco: Option<Diloco>) -> Vec<f64> {
    let (options, build) =
        (TrainerOptions::default().diloco(diloco), |plan: &_, _: &_| Model::new(plan));
    let trainer = Trainer::build(
        group,
        &plan.parse().unwrap(),
        &device(),
        build,
        model::optimizer(),
        0.02,
        options,
    );
    let mut batches =
        DistributedSampler::new(Numbers(23), Texts, &device(), 7).training(5).steps(4);
    let mut trainer = trainer.unwrap();
    while trainer.step_planned(&mut batches, Model::forward, Model::loss).unwrap().is_some() {}
    [
        trainer.losses().to_vec(),
        trainer.evaluate(|model| Ok(model.all_logits(&text(&[1])))).unwrap(),
    ]
    .concat()
}

fn one_process() -> Vec<f64> {
    on_threads(1, |group| outcome(&group, "ddp", None)).remove(0)
}

fn plain(period: u64) -> Diloco {
    Diloco::every(period).bits(32).outer_sgd(1.0, 0.0)
}

#[test]
fn with_a_period_of_one_and_a_plain_outer_step_it_is_data_parallelism() {
    on_processes(3, |group| {
        assert_close(&outcome(&group, "ddp", Some(plain(1))), &one_process(), 2e-5)
    });
}

#[test]
fn so_it_is_when_each_replica_is_divided() {
    let expected = one_process();
    for plan in ["zero=2", "fsdp=2", "tensor=2", "pipeline=2", "ring=2"] {
        for own in on_threads(4, |group| outcome(&group, plan, Some(plain(1)))) {
            assert_close(&own, &expected, 2e-5);
        }
    }
}

type Point = Param<Tensor<1>>;

/// Each rank's loss is half the squared distance to a target of its own.
fn target(rank: usize) -> [f64; 2] {
    [[4.0, 0.01], [-1.0, 0.03], [2.0, 0.02]][rank]
}

struct Descent {
    trainer: Trainer<Point>,
    batches: Batches<Vec<usize>>,
}

impl Descent {
    /// The ranks have 1, 2 and 3 samples of each batch.
    fn new(group: &ProcessGroup, diloco: Diloco, steps: u64) -> CommResult<Self> {
        let (point, options) =
            (Param::from_data([0.0, 0.0], &device()), TrainerOptions::default().diloco(diloco));
        let batches = numbers(24, 6).share(group.rank() as u32 + 1).training(0).steps(steps);
        Ok(Self { trainer: Trainer::with_options(group, point, sgd(), RATE, options)?, batches })
    }

    /// The loss is multiplied by `factor`.
    fn try_step(&mut self, factor: f64) -> CommResult<Option<Step>> {
        let target = Tensor::<1>::from_data(target(self.trainer.group().rank()), &device());
        self.trainer.step(&mut self.batches, |point, samples| {
            Loss::mean(
                (point.val() - target.clone()).square().sum() * (factor / 2.0),
                samples.len(),
            )
        })
    }

    fn step(&mut self) -> Option<Step> {
        self.try_step(1.0).unwrap()
    }

    fn finish(mut self) -> Vec<f64> {
        while self.step().is_some() {}
        values(self.trainer.model())
    }
}

/// One coordinate after 11 steps with a period of 3, as the algorithm is defined.
fn by_hand(coordinate: usize, overlap: u64) -> f64 {
    let mean = |values: [f64; 3]| (values[0] + 2.0 * values[1] + 3.0 * values[2]) / 6.0;
    let (mut global, mut velocity, mut own, mut sent) = (0.0, 0.0, [0.0; 3], [0.0; 3]);
    for step in 1..=11 {
        own = std::array::from_fn(|rank| own[rank] - RATE * (own[rank] - target(rank)[coordinate]));
        if step % 3 == 0 {
            sent = own;
        }
        if step >= 3 && step % 3 == overlap {
            // The warm-up holds the momentum below its setting in the first outer step.
            let momentum = (step as f64 / (step + 8 * 3) as f64).min(0.15);
            velocity = momentum * velocity + (global - mean(sent));
            global -= 0.7 * ((global - mean(sent)) + momentum * velocity);
            own = std::array::from_fn(|rank| global + own[rank] - sent[rank]);
        }
    }
    mean(own)
}

#[test]
fn the_outer_optimizer_follows_the_mean_progress_by_samples_and_keeps_what_was_learned_meanwhile() {
    for overlap in [0, 1] {
        let diloco = Diloco::every(3).fragments(1).overlap(overlap).bits(32).outer_sgd(0.7, 0.15);
        let all = on_threads(3, |group| Descent::new(&group, diloco, 11).unwrap().finish());
        assert_close(&all[0], &[by_hand(0, overlap), by_hand(1, overlap)], 1e-5);
        assert_eq!([&all[1], &all[2]], [&all[0]; 2]);
    }
}

#[test]
fn progress_that_is_too_small_for_4_bits_adds_up_until_it_is_sent() {
    // The second coordinate moves a hundredth as far as the first, and so always rounds to 0.
    let run = |bits| {
        on_threads(3, |group| Descent::new(&group, plain(1).bits(bits), 200).unwrap().finish())
    };
    let (exact, rounded) = (run(32)[0][1], run(4)[0][1]);
    assert!(exact > 0.02 && (rounded / exact - 1.0).abs() < 0.4, "{rounded} for {exact}");
}

#[test]
fn a_checkpoint_holds_the_outer_optimizer_s_weights_and_momentum() {
    let directory = tempfile::tempdir().unwrap();
    let new = |group: &_| {
        Descent::new(group, Diloco::every(3).fragments(1).overlap(1).bits(32), 14).unwrap()
    };
    let unbroken = on_threads(3, |group| {
        let mut descent = new(&group);
        (0..8).for_each(|_| _ = descent.step());
        Checkpoints::new(directory.path()).save(&mut descent.trainer).unwrap();
        descent.finish()
    });
    let resumed = on_threads(3, |group| {
        let mut descent = new(&group);
        let position =
            Checkpoints::new(directory.path()).resume(&mut descent.trainer, &mut descent.batches);
        assert_eq!(position.unwrap(), Some(8));
        descent.finish()
    });
    assert_eq!(resumed, unbroken);
}

#[test]
fn a_step_that_one_replica_skips_leaves_all_with_one_count_and_the_same_saves() {
    let directory = tempfile::tempdir().unwrap();
    let all = on_threads(3, |group| {
        let mut descent = Descent::new(&group, plain(4), 6).unwrap();
        let (mut checkpoints, mut saves) =
            (Checkpoints::new(directory.path()).every(3), Vec::new());
        for number in 1..=6 {
            let is_bad = (group.rank(), number) == (1, 3);
            let step = descent.try_step(if is_bad { f64::NAN } else { 1.0 }).unwrap().unwrap();
            assert_eq!(step.skipped.is_some(), is_bad);
            saves.extend(checkpoints.save_if_due(&mut descent.trainer).unwrap().then_some(number));
        }
        (saves, descent.trainer.losses().to_vec(), descent.finish())
    });
    assert_eq!([&all[1], &all[2]], [&all[0]; 2]);
    assert_eq!(all[0].0, [3, 6]);
    assert!(all[0].1.iter().all(|loss| loss.is_finite()), "{all:?}");
}

#[test]
fn a_replica_takes_its_steps_while_another_takes_none() {
    let (ahead, late) = std::sync::mpsc::channel();
    let late = std::sync::Mutex::new(late);
    on_threads(3, |group| {
        let mut descent =
            Descent::new(&group, Diloco::every(5).fragments(1).overlap(2), 9).unwrap();
        descent.step();
        if group.rank() == 2 {
            late.lock().unwrap().recv().unwrap();
        }
        // The fragment leaves after step 5, and is not waited for before step 8.
        (2..=7).for_each(|_| _ = descent.step());
        if group.rank() == 0 {
            ahead.send(()).unwrap();
        }
        descent.finish()
    });
}

#[test]
fn running_statistics_are_averaged_too() {
    let run = |diloco: Option<Diloco>| {
        on_threads(3, |group| {
            let (norm, options) = (
                BatchNormConfig::new(WIDTH).init(&device()),
                TrainerOptions::default().diloco(diloco),
            );
            let mut trainer = Trainer::with_options(&group, norm, sgd(), RATE, options).unwrap();
            let (mut batches, own) =
                (numbers(24, 6).training(0), 2 * group.rank()..2 * group.rank() + 2);
            for _ in 0..3 {
                let forward = |norm: &BatchNorm, _| {
                    loss(squared_errors(norm.forward(rows(own.clone())), own.clone()))
                };
                trainer.step(&mut batches, forward).unwrap();
            }
            trainer.together(|trainer| CommResult::Ok(values(&trainer.model().valid()))).unwrap()
        })
    };
    let expected = run(None).remove(0);
    run(Some(plain(1))).iter().for_each(|own| assert_close(own, &expected, 1e-5));
}

#[test]
fn each_trainer_of_a_joint_checkpoint_is_averaged() {
    let directory = tempfile::tempdir().unwrap();
    let all = on_threads(3, |group| {
        let [mut first, mut second] = [(); 2].map(|()| Descent::new(&group, plain(4), 9).unwrap());
        assert!(first.step().is_some() && second.step().is_some());
        Checkpoints::new(directory.path())
            .with(&mut second.trainer)
            .save(&mut first.trainer)
            .unwrap();
        [first, second].map(|it| values(it.trainer.model()))
    });
    assert!(all.as_flattened().iter().all(|own| *own == all[0][0]), "{all:?}");
}

#[test]
fn a_layer_that_spans_the_replicas_is_refused() {
    on_threads(3, |group| {
        let norm = SyncBatchNorm::new(BatchNormConfig::new(WIDTH).init(&device()), &group);
        let options = TrainerOptions::default().diloco(plain(2));
        let mut trainer = Trainer::with_options(&group, norm, sgd(), RATE, options).unwrap();
        let outcome = trainer.step(&mut numbers(24, 6).training(0), |norm, _| {
            loss(norm.forward(rows(0..2)).flatten(0, 1))
        });
        // A rank may hear first that another has refused.
        assert_says(outcome, &["with other replicas"]);
    });
}

#[test]
fn what_it_cannot_do_is_refused() {
    on_threads(3, |group| {
        for (diloco, words) in [
            (Diloco::every(0), "its period is 0"),
            (Diloco::every(4).fragments(5), "5 fragments"),
            (Diloco::every(4).overlap(4), "below the period"),
            (Diloco::every(4).bits(16), "16 bits"),
            (Diloco::every(4).outer_sgd(0.7, 1.0), "momentum"),
            (Diloco::every(4 + group.rank() as u64), "must be the same on every rank"),
        ] {
            assert_says(Descent::new(&group, diloco, 1).map(drop), &[words]);
        }
        let mut trainer = Descent::new(&group, plain(2), 1).unwrap().trainer;
        let loss = |point: &Point, ()| Loss::mean(point.val(), 2);
        assert_says(trainer.step_on([Handle::Existing(())], loss), &["DiLoCo", "Use `step`"]);
        assert_says(trainer.change_model(|point| point), &["DiLoCo"]);
    });
}
