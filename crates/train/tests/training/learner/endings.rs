//! However training ends on one rank, it ends so on all.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::Linear;
use burn::prelude::*;
use burn::train::metric::LossMetric;
use burn::train::metric::store::{Aggregate, Direction, Split};
use burn::train::{
    InferenceStep, Interrupter, Learner, LearningResult, MetricEarlyStoppingStrategy,
    StoppingCondition, SupervisedTraining, TrainOutput, TrainStep,
};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_testkit::{Ranks, on_threads};
use burnring_train::learner::DistributedTraining;
use burnring_train::sharding::Sharded;
use tempfile::tempdir;

use super::project::*;
use crate::fixture::{Numbers, assert_close, layer, sgd, values};

/// A loader of `len` samples that calls `event` as it makes the batch with `sample`.
fn with_event(len: usize, sample: usize, event: impl Fn() + Send + Sync + 'static) -> Loader {
    struct Eventful<F>(usize, F);

    impl<F: Fn() + Send + Sync> Batcher<usize, Vec<usize>> for Eventful<F> {
        fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
            if items.contains(&self.0) {
                self.1();
            }
            items
        }
    }

    let builder = DataLoaderBuilder::new(Eventful(sample, event)).set_device(Device::flex());
    builder.batch_size(BATCH).build(InMemDataset::new((0..len).collect()))
}

#[track_caller]
fn failure<M>(result: CommResult<LearningResult<M>>, expected: &[&str]) -> CommError {
    let error = result.err().expect("training should fail");
    assert!(expected.iter().all(|part| error.to_string().contains(part)), "{error:?}");
    error
}

#[test]
fn all_ranks_stop_early_where_one_process_does() {
    on_threads(3, |group| {
        let (folder, reference) = (tempdir().unwrap(), tempdir().unwrap());
        // The loss falls, so to this rule it gets worse.
        let rule = MetricEarlyStoppingStrategy::new(
            &LossMetric::new(),
            Aggregate::Mean,
            Direction::Highest,
            Split::Train,
            StoppingCondition::NoImprovementSince { n_epochs: 2 },
        );
        let stopping =
            |folder, loader| training(folder, loader).num_epochs(9).early_stopping(rule.clone());
        let result = stopping(folder.path(), batches(0..18)).launch_on(&group, learner(0)).unwrap();
        let alone = stopping(reference.path(), rounds(18, 3)).launch(learner(0)).model;

        let has_epoch =
            |epoch: usize| reference.path().join(format!("train/epoch-{epoch}")).exists();
        assert!(has_epoch(3) && !has_epoch(4));
        assert_close(&values(&result.model.layers), &values(&alone.layers), 2e-6);
    });
}

#[test]
fn an_interrupt_on_one_rank_stops_all_after_the_same_step() {
    on_threads(3, |group| {
        let (folder, interrupter) = (tempdir().unwrap(), Interrupter::new());
        let (own, epochs) = (interrupter.clone(), AtomicUsize::new(0));
        // The last rank's first batch, in the second epoch.
        let loader = with_event(20, 15, move || {
            if epochs.fetch_add(1, Ordering::Relaxed) == 1 {
                own.stop(Some("enough"));
            }
        });
        let interrupted = training(folder.path(), loader).with_interrupter(interrupter);
        let result = interrupted.launch_on(&group, learner(0)).unwrap();
        let alone = training(folder.path(), rounds(20, 3)).num_epochs(1).launch(learner(0)).model;

        assert_eq!(result.interrupted.unwrap().reason.as_deref(), Some("enough"));
        assert_close(&values(&result.model.layers), &values(&alone.layers), 2e-6);
    });
}

#[test]
fn a_batch_that_fails_on_one_rank_is_the_error_of_all() {
    on_threads(3, |group| {
        let folder = tempdir().unwrap();
        let unreadable = training(folder.path(), builder().build(Numbers(30)));
        let result = unreadable.launch_on(&group, learner(0));

        assert_eq!(failure(result, &["epoch 1", "unreadable", "rank 2"]).ranks(), [2]);
        group.barrier().unwrap();
    });
}

#[test]
fn a_checkpoint_that_cannot_be_loaded_or_saved_is_the_error_of_all() {
    on_threads(3, |group| {
        let folder = tempdir().unwrap();
        let saving = || training(folder.path(), batches(0..9)).with_default_checkpointers();
        let missing = saving().checkpoint(1).launch_on(&group, learner(0));
        failure(missing, &["load model checkpoint", "rank 0"]);

        let unwritable = saving().num_epochs(1);
        std::fs::remove_dir(folder.path().join("checkpoint")).unwrap();
        std::fs::write(folder.path().join("checkpoint"), "").unwrap();
        failure(unwritable.launch_on(&group, learner(0)), &["Checkpoint error", "rank 0"]);
    });
}

#[test]
fn a_lost_rank_is_named() {
    Ranks::new(3).expect_loss_of(1).on_processes(|group| {
        let folder = tempdir().unwrap();
        let loader = with_event(18, 9, || std::process::exit(3));
        let result = training(folder.path(), loader).launch_on(&group, learner(0));

        let error = failure(result, &["epoch 1", "rank 1"]);
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[1][..]));
    });
}

#[test]
fn what_cannot_work_is_refused_at_the_start() {
    on_threads(3, |group| {
        let (folder, odd) = (tempdir().unwrap(), usize::from(group.rank() == 2));
        let launch = |len, epochs| {
            training(folder.path(), batches(0..len))
                .num_epochs(epochs)
                .launch_on(&group, learner(0))
        };
        failure(launch(9 + odd, 1), &["training set's length is 9 on rank 0 but 10 on rank 2"]);
        failure(launch(9, 1 + odd), &["num_epochs is 1 on rank 0 but 2 on rank 2"]);
    });
    Ranks::new(2).configure(|_, settings| settings.min_ranks(1)).on_threads(|group| {
        let folder = tempdir().unwrap();
        failure(
            training(folder.path(), batches(0..9)).launch_on(&group, learner(0)),
            &["--min-ranks"],
        );
    });
}

#[test]
fn a_model_that_is_split_over_the_ranks_is_refused() {
    #[derive(Module, Debug)]
    struct Halved {
        block: Sharded<Linear>,
    }

    impl TrainStep for Halved {
        type Input = Vec<usize>;
        type Output = ();

        fn step(&self, _: Vec<usize>) -> TrainOutput<()> {
            unreachable!()
        }
    }

    impl InferenceStep for Halved {
        type Input = Vec<usize>;
        type Output = ();

        fn step(&self, _: Vec<usize>) {}
    }

    on_threads(2, |group| {
        let folder = tempdir().unwrap();
        let model = Halved { block: Sharded::new(&group, layer(0)).unwrap() };
        let training = SupervisedTraining::new(folder.path(), batches(0..9), batches(0..9));
        let learner = Learner::new(model, sgd(), 0.1);
        failure(
            training.with_application_logger(None).launch_on(&group, learner),
            &["Use a Trainer"],
        );
    });
}
