//! Two trainers in one loop and one checkpoint.

use std::fs;
use std::path::Path;

use burn::nn::{BatchNormConfig, Linear};
use burn::optim::AdamConfig;
use burn::prelude::*;
use burn::tensor::DType;
use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;
use burnring_train::checkpoint::{Checkpoints, Metric, best};
use burnring_train::plan::Block;
use burnring_train::{Batches, Precision, Trainer, TrainerOptions, autocast};

use super::run::{inputs, names_in, step_folder};
use crate::fixture::*;
use crate::planned::model::init;
use crate::streams::stream;

type Player = Block<Linear>;

struct Gan {
    critic: Trainer<Player>,
    generator: Trainer<Player>,
    real: Batches<Vec<usize>>,
    noise: Batches<Vec<usize>>,
}

impl Gan {
    fn new(group: &ProcessGroup, plan: &str, precision: Precision) -> Self {
        let plan = init(group, plan);
        let [critic, generator] = [0, 1].map(|seed| {
            let (model, options) = (
                plan.block(layer(seed)).unwrap(),
                TrainerOptions::default().precision(precision).ema(0.5),
            );
            Trainer::with_plan(&plan, model, AdamConfig::new().init(), 0.02, options).unwrap()
        });
        Self {
            critic,
            generator,
            real: stream(&[4, 9, 2], 6).training(1).steps(99),
            noise: numbers(22, 6).training(2).steps(99),
        }
    }

    /// The critic takes two steps for each of the generator's.
    fn rounds(&mut self, count: usize) {
        let run = |player: &Player, input| {
            player.forward(input, |layer, input| layer.forward(autocast(input)).tanh())
        };
        let score = |critic: &Player, input| {
            run(critic, input).cast(DType::F32).mean_dim(1).flatten(0, 1) / 64.0
        };
        for _ in 0..count {
            let generator = self.generator.frozen_model();
            for _ in 0..2 {
                let gap = |critic: &Player, own: Vec<usize>| {
                    loss(
                        score(critic, run(&generator, inputs(&own).cos()))
                            - score(critic, inputs(&own)),
                    )
                };
                self.critic.step(&mut self.real, gap).unwrap();
            }
            let critic = self.critic.frozen_model();
            let fooling = |generator: &Player, own: Vec<usize>| {
                loss(-score(&critic, run(generator, inputs(&own))))
            };
            self.generator.step(&mut self.noise, fooling).unwrap();
        }
    }

    fn resume(&mut self, directory: impl AsRef<Path>) {
        let mut checkpoints = Checkpoints::new(directory.as_ref());
        checkpoints
            .with(&mut self.generator)
            .resume(&mut self.critic, &mut self.real)
            .unwrap()
            .unwrap();
        self.generator.resume_batches(&mut self.noise).unwrap();
    }

    fn outcome(&self) -> Vec<f64> {
        let of = |trainer: &Trainer<Player>| {
            let outputs = [trainer.model().valid(), trainer.ema_model().unwrap()]
                .map(|it| it.forward(rows(0..3).inner(), Linear::forward));
            [
                trainer.losses(),
                &Vec::from_iter(
                    outputs.into_iter().flat_map(|it| Vec::from_iter(it.into_data().iter::<f64>())),
                ),
            ]
            .concat()
        };
        [of(&self.critic), of(&self.generator)].concat()
    }
}

#[test]
fn a_gan_that_is_sharded_saved_and_resumed_follows_one_process() {
    let expected = on_threads(1, |group| {
        let mut gan = Gan::new(&group, "ddp", Precision::F32);
        gan.rounds(4);
        gan.outcome()
    });
    for is_in_background in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        on_threads(3, |group| {
            let mut gan = Gan::new(&group, "fsdp", Precision::F32);
            let checkpoints = Checkpoints::new(directory.path()).every(2).keep(1);
            let mut checkpoints =
                checkpoints.in_background(is_in_background).gathered(is_in_background);
            for _ in 0..2 {
                gan.rounds(1);
                assert!(checkpoints.with(&mut gan.generator).save_if_due(&mut gan.critic).unwrap());
            }
        });
        on_threads(2, |group| {
            let mut gan = Gan::new(&group, "zero", Precision::F32);
            gan.resume(&directory);
            gan.rounds(2);
            assert_close(&gan.outcome(), &expected[0], 1e-4);
        });
    }
}

#[test]
fn a_save_is_due_also_if_its_step_lay_between_two_calls() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(3, |group| {
        let mut gan = Gan::new(&group, "ddp", Precision::F32);
        let mut checkpoints = Checkpoints::new(directory.path()).every(5);
        let are_saved = [(); 6].map(|()| {
            gan.rounds(1);
            checkpoints.with(&mut gan.generator).save_if_due(&mut gan.critic).unwrap()
        });
        assert_eq!(are_saved, [false, false, true, false, true, false]);
    });
}

#[test]
fn a_call_that_would_lose_a_trainer_or_its_place_in_the_data_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(3, |group| {
        let [mut saved, mut gan] = [(); 2].map(|()| Gan::new(&group, "ddp", Precision::F32));
        let mut checkpoints = Checkpoints::new(directory.path());
        saved.rounds(1);
        checkpoints.with(&mut saved.generator).save(&mut saved.critic).unwrap();

        assert_says(
            checkpoints.save(&mut saved.critic),
            &["holds 2 trainers, and this save has 1"],
        );
        assert_says(
            checkpoints.resume(&mut gan.critic, &mut gan.real),
            &["is 2 in it but 1 in this call"],
        );
        let mut other = trainer(&group, Net::new(0), sgd());
        assert_says(
            checkpoints.with(&mut other).resume(&mut gan.critic, &mut gan.real),
            &["trainer 1 of `with`", "input.weight"],
        );
        assert_eq!(gan.critic.updates(), 0);

        checkpoints.with(&mut gan.generator).resume(&mut gan.critic, &mut gan.real).unwrap();
        let forgetful = gan.generator.step(&mut gan.noise, |_, _| loss(rows(0..1).flatten(0, 1)));
        assert_says(forgetful, &["Call `resume_batches`"]);
        assert_says(
            gan.generator.resume_batches(&mut gan.real),
            &["was a dataset and is now a stream"],
        );
    });
}

#[test]
fn a_frozen_model_leaves_the_running_statistics_alone() {
    on_threads(1, |group| {
        let trainer = trainer(&group, BatchNormConfig::new(WIDTH).init(&device()), sgd());
        let (before, input) = (values(trainer.model()), rows(0..4).require_grad());
        let gradients = trainer.frozen_model().forward(input.clone()).sin().sum().backward();

        assert!(
            input.grad(&gradients).is_some() && trainer.model().gamma.grad(&gradients).is_none()
        );
        assert_eq!(values(trainer.model()), before);
    });
}

/// What [`write_version_2_of_a_gan`] wrote. It has every member that the other example lacks.
const VERSION_2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/checkpoint-v2-gan");

fn in_f16_after_two_rounds(group: &ProcessGroup, plan: &str) -> Gan {
    let mut gan = Gan::new(group, plan, Precision::F16);
    gan.critic.set_learning_rate(0.01).unwrap();
    gan.critic.change_model(|critic| critic).unwrap();
    gan.rounds(2);
    gan
}

#[test]
#[ignore = "replaces the example, which must not change once its version is released"]
fn write_version_2_of_a_gan() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(2, |group| {
        let Gan { mut critic, mut generator, .. } = in_f16_after_two_rounds(&group, "fsdp");
        Checkpoints::new(directory.path())
            .with(&mut generator)
            .save_with_metric(&mut critic, Metric::Max(0.5))
            .unwrap();
    });
    let [from, to] = [directory.path(), Path::new(VERSION_2)].map(|it| step_folder(it, 4));
    let _ = fs::remove_dir_all(&to);
    fs::create_dir_all(&to).unwrap();
    for name in names_in(&from) {
        fs::copy(from.join(&name), to.join(&name)).unwrap();
    }
}

#[test]
fn version_2_of_a_gan_resumes() {
    assert_eq!(best(VERSION_2).unwrap().unwrap().1, Metric::Max(0.5));
    on_threads(3, |group| {
        let (mut gan, mut expected) =
            (Gan::new(&group, "ddp", Precision::F16), in_f16_after_two_rounds(&group, "ddp"));
        gan.resume(VERSION_2);
        gan.rounds(1);
        expected.rounds(1);
        assert_close(&gan.outcome(), &expected.outcome(), 2e-3);
    });
}
