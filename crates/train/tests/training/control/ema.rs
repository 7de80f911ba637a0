use burn::module::Module;
use burn::optim::AdamConfig;
use burnring_testkit::on_threads;
use burnring_train::checkpoint::{self, Checkpoints, Pretrained};
use burnring_train::{Trainer, TrainerOptions};

use crate::fixture::*;
use crate::planned::model::{Run, text};

const DECAY: f64 = 0.75;

#[test]
fn the_average_starts_at_the_first_update_ignores_skipped_steps_and_is_exported() {
    let directory = tempfile::tempdir().unwrap();
    let tied = |net: Net| Net { output: net.input.clone(), ..net };
    let averages = on_threads(3, |group| {
        let options = TrainerOptions::default().ema(DECAY);
        let mut trainer = Trainer::with_options(
            &group,
            tied(Net::new(0)),
            AdamConfig::new().init(),
            RATE,
            options,
        )
        .unwrap();
        let mut expected: Option<Vec<f64>> = None;
        for number in 0..4 {
            let own = Batch::for_ranks(number)[group.rank()].clone();
            step(&mut trainer, [own.clone()], Net::terms);
            assert!(
                step(&mut trainer, [own], |net, own| net.terms(own) * f64::NAN)
                    .unwrap()
                    .skipped
                    .is_some()
            );
            let weights = values(trainer.model());
            let old = expected.unwrap_or(weights.clone());
            expected = Some(
                old.iter()
                    .zip(weights)
                    .map(|(old, new)| DECAY * old + (1.0 - DECAY) * new)
                    .collect(),
            );
        }
        Checkpoints::new(directory.path().join("saved")).save(&mut trainer).unwrap();
        let average = values(&trainer.ema_model().unwrap());
        assert_close(&average, &expected.unwrap(), 1e-6);
        average
    });

    let file = directory.path().join("average.safetensors");
    checkpoint::export_ema(directory.path().join("saved"), &file).unwrap();
    assert_eq!(values(&Pretrained::open(&file).unwrap().load(Net::new(1)).unwrap()), averages[0]);
}

#[test]
fn each_strategy_resumes_the_average_of_the_last() {
    let directory = tempfile::tempdir().unwrap();
    let train = |ranks, plan, steps, is_saved: bool| {
        let all = on_threads(ranks, |group| {
            let (mut run, mut checkpoints) = (
                Run::new(&group, plan, TrainerOptions::default().ema(DECAY)),
                Checkpoints::new(directory.path()),
            );
            is_saved.then(|| checkpoints.resume_without_batches(&mut run.trainer).unwrap());
            run.steps(steps);
            is_saved.then(|| checkpoints.save(&mut run.trainer).unwrap());
            (
                run.logits(),
                run.trainer.evaluate_ema(|model| Ok(model.all_logits(&text(&[1])))).unwrap(),
            )
        });
        all.into_iter().next().unwrap()
    };
    for (ranks, plan) in [(3, "zero"), (7, "fsdp"), (3, "tensor"), (3, "pipeline")] {
        train(ranks, plan, 1, true);
    }

    let ((of_weights, expected), (_, own)) = (train(1, "ddp", 5, false), train(2, "ddp", 1, true));
    assert_close(&own, &expected, 1e-5);
    assert!(own.iter().zip(of_weights).any(|(average, latest)| (average - latest).abs() > 1e-3));
}

#[test]
fn an_average_that_is_not_kept_or_cannot_be_is_an_error() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(1, |group| {
        let mut trainer = trainer(&group, layer(0), sgd());
        assert_says(trainer.evaluate_ema(|model| Ok(model.num_params())), &["TrainerOptions::ema"]);
        Checkpoints::new(directory.path()).save(&mut trainer).unwrap();
        assert_says(
            checkpoint::export_ema(&directory, directory.path().join("out")),
            &["no moving average"],
        );
        let options = TrainerOptions::default().ema(1.0);
        assert_says(Trainer::with_options(&group, layer(0), sgd(), RATE, options), &["below 1"]);
    });
}
