//! Newcomers get the state of a running job, and change nothing about its results.

use std::time::Duration;

use burn::module::Module;
use burnring_core::ReduceOp;
use burnring_group::ProcessGroup;
use burnring_train::{Trainer, TrainerOptions};

use super::job::{Job, die, publish, within_deadline};
use super::run::{Moment, STEPS, report, take_part, train};
use crate::fixture::*;
use crate::streams::stream;

/// Holds the job up until a process waits to join it.
fn invite<M: Module>(key: &str, trainer: &mut Trainer<M>) {
    publish(key, "");
    let count = |trainer: &Trainer<M>| {
        trainer.group().all_reduce(vec![trainer.group().newcomers() as u64], ReduceOp::Sum)
    };
    within_deadline(|| (trainer.together(count).unwrap() != [0]).then_some(())).unwrap();
}

#[test]
fn a_newcomer_gets_the_whole_state_and_outlives_the_first_ranks() {
    let mut job = Job::start(2, Some(1), |name, settings| {
        take_part(name, &ProcessGroup::with_settings(&settings).unwrap(), |moment| match moment {
            Moment::After(6, trainer) => invite("room", trainer),
            Moment::After(12, trainer) => {
                let digests = trainer.together(|trainer| {
                    trainer.group().all_gather_object(&trainer.weight_digest()?)
                });
                assert_eq!(digests.unwrap(), [trainer.weight_digest().unwrap(); 3]);
            }
            Moment::During(13) if name < 2 => die(),
            _ => {}
        });
    });
    job.read("room");
    job.add();

    let [newcomer] = job.assert_undisturbed([2]);
    assert_eq!(newcomer.steps[0].ranks, 3);
    let announces = |name| job.read(name).matches("grown to 3 ranks, 1 of them new").count();
    assert_eq!(["0.output", "1.output", "2.output"].map(announces), [1, 0, 0]);
}

#[test]
fn too_few_ranks_wait_for_newcomers() {
    let mut job = Job::start(3, Some(3), |name, settings| {
        take_part(name, &ProcessGroup::with_settings(&settings).unwrap(), |moment| {
            if let (0 | 2, Moment::During(STEPS)) = (name, moment) {
                die();
            }
        });
    });
    for name in [0, 2] {
        job.wait(name);
        job.add();
    }

    for record in job.assert_undisturbed([1, 3, 4]) {
        assert!(record.steps.iter().all(|step| step.ranks == 3), "{record:?}");
    }
}

#[test]
fn too_few_ranks_give_up_after_the_connect_timeout() {
    let mut job = Job::start(3, Some(3), |name, settings| {
        let settings = settings.connect_timeout(Duration::from_secs(10));
        take_part(name, &ProcessGroup::with_settings(&settings).unwrap(), |moment| {
            if let (1, Moment::During(2)) = (name, moment) {
                die();
            }
        });
    });

    for name in [0, 2] {
        let error = job.outcome(name).unwrap_err();
        assert!(error.starts_with("TooFewRanks"), "{error}");
        assert!(
            error.contains("needs 3 ranks and has 2, and too few joined within 10s"),
            "{error}"
        );
    }
}

#[test]
fn a_newcomer_with_another_model_is_refused_and_the_job_goes_on() {
    let mut job = Job::start(2, Some(2), |name, settings| {
        let group = ProcessGroup::with_settings(&settings).unwrap();
        let tied = if name == 2 { layer(1).no_grad() } else { layer(1) };
        let outcome = train(&group, Net { tied, ..Net::new(0) }, TrainerOptions::default(), |at| {
            if let Moment::After(6, trainer) = at {
                invite("room", trainer);
            }
        });
        report(name, outcome);
    });
    job.read("room");
    job.add();

    let error = job.outcome(2).unwrap_err();
    assert!(error.contains("on rank 0 but frozen f32 [3, 3] on rank 2"), "{error}");
    job.assert_undisturbed([0, 1]);
}

#[test]
fn a_newcomer_is_not_let_in_when_the_loop_is_over() {
    let mut job = Job::start(2, Some(1), |name, settings| {
        let patience = Duration::from_secs(if name == 2 { 10 } else { 200 });
        match ProcessGroup::with_settings(&settings.connect_timeout(patience)) {
            Ok(group) => take_part(name, &group, |moment| match moment {
                Moment::After(step, trainer) if step == STEPS - 1 => invite("room", trainer),
                _ => {}
            }),
            Err(error) => report(name, Err(error)),
        }
    });
    job.read("room");
    job.add();

    job.assert_undisturbed([0, 1]);
    let error = job.outcome(2).unwrap_err();
    assert!(error.starts_with("Startup"), "{error}");
}

#[test]
fn a_stream_a_moving_average_and_a_set_rate_outlast_a_loss_and_a_join() {
    let train = |group: &ProcessGroup, name: usize| {
        let mut trainer = Trainer::with_options(
            group,
            Net::new(name),
            sgd(),
            RATE,
            TrainerOptions::default().ema(0.9),
        )
        .unwrap();
        let mut batches = stream(&[9, 30, 2, 14, 25], 6).workers(1).training(1);
        let is_elastic = group.min_ranks().is_some();
        while let Some(step) = trainer.step(&mut batches, loss_of_numbers).unwrap() {
            match step.number {
                2 => trainer.set_learning_rate(0.03).unwrap(),
                4 if name == 1 => die(),
                7 if is_elastic => invite("room", &mut trainer),
                _ => {}
            }
        }
        assert!(!is_elastic || trainer.change_model(|model| model).is_err());
        [trainer.losses(), &values(&trainer.ema_model().unwrap())].concat()
    };
    let mut job = Job::start(3, Some(1), |name, settings| {
        let outcome = train(&ProcessGroup::with_settings(&settings).unwrap(), name);
        publish(&name.to_string(), serde_json::to_string(&outcome).unwrap());
    });
    job.read("room");
    job.add();

    let expected = burnring_testkit::on_threads(1, |group| train(&group, 0)).remove(0);
    for name in ["0", "2", "3"] {
        assert_close(&serde_json::from_str::<Vec<f64>>(&job.read(name)).unwrap(), &expected, 1e-5);
    }
}
