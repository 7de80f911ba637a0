//! Named values of the loss, and the logger.

use std::collections::BTreeMap;
use std::process::Command;

use burn::Tensor;
use burnring_ir::Handle;
use burnring_testkit::{find_or_skip, on_processes, on_threads};
use burnring_train::checkpoint::Checkpoints;
use burnring_train::{Logger, Loss, Step, Trainer};

use crate::fixture::*;

fn constant(value: f64) -> Tensor<1> {
    Tensor::full([1], value, &device())
}

fn step_with(
    trainer: &mut Trainer<Net>,
    batches: Vec<Batch>,
    name: impl Fn(Loss, &Batch) -> Loss,
) -> Step {
    let forward = |net: &Net, batch: Batch| name(loss(net.terms(batch.clone())), &batch);
    trainer.step_on(batches.into_iter().map(Handle::Existing), forward).unwrap().unwrap()
}

#[test]
fn metrics_are_averaged_by_count_over_ranks_that_name_different_ones_with_no_more_rounds() {
    on_processes(3, |group| {
        let own = || {
            [vec![Batch::of(0..1), Batch::of(1..4)], vec![Batch::of(4..10)], Vec::new()]
                [group.rank()]
            .clone()
        };
        let name = |loss: Loss, Batch { samples, .. }: &Batch| {
            let numbers =
                Tensor::arange(samples.start as i64..samples.end as i64, &device()).float();
            let loss = loss.with_metric("number", numbers).with_metric_over(
                "first",
                constant(samples.start as f64),
                1,
            );
            loss.with_metric_over("of rank 1", constant(7.0), group.rank()).with_metric_over(
                "none",
                constant(1.0),
                0,
            )
        };
        let [mut plain, mut named] = [(); 2].map(|()| trainer(&group, Net::new(0), sgd()));
        for number in 1..4 {
            let (plain, named) =
                (step_with(&mut plain, own(), |loss, _| loss), step_with(&mut named, own(), name));
            let expected = [("first", 5.0 / 3.0), ("number", 4.5), ("of rank 1", 7.0)]
                .map(|(name, it)| (name.to_owned(), it));
            assert_eq!(named.metrics, expected.into());
            assert!(plain.metrics.is_empty() && (number == 1 || plain.counters == named.counters));
        }
        let later = step_with(&mut named, own(), |loss, _| {
            loss.with_metric("later", constant(f64::INFINITY))
        });
        assert_eq!(
            (later.metrics, later.skipped),
            ([("later".to_owned(), f64::INFINITY)].into(), None)
        );
    });
}

#[test]
fn names_without_end_are_refused() {
    on_threads(1, |group| {
        let forward = |net: &Net, batch| {
            (0..1025).fold(loss(net.terms(batch)), |loss, at| {
                loss.with_metric(at.to_string(), constant(0.0))
            })
        };
        let step = trainer(&group, Net::new(0), sgd())
            .step_on([Handle::Existing(Batch::of(0..1))], forward);
        assert_says(step, &["more than 1024 metrics"]);
    });
}

const READER: &str = "
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
print(json.dumps({tag: [(it.step, it.value) for it in events.Scalars(tag)] for tag in events.Tags()['scalars']}))
";

#[test]
fn tensorboard_reads_the_curves_of_a_run_that_was_resumed_from_before_its_end() {
    let directory = tempfile::tempdir().unwrap();
    let (logs, saved) = (directory.path().join("logs"), directory.path().join("saved"));
    let [_, losses] = [(3, 6), (2, 7)].map(|(ranks, steps)| {
        let all = on_threads(ranks, |group| {
            let (mut trainer, mut batches) =
                (trainer(&group, Net::new(0), sgd()), numbers(24, 6).training(1).steps(steps));
            let mut checkpoints = Checkpoints::new(&saved).every(4);
            let mut logger = Logger::new(&mut trainer)
                .every(2)
                .unit("tokens")
                .quiet(true)
                .tensorboard(&logs)
                .unwrap();
            checkpoints.resume(&mut trainer, &mut batches).unwrap();
            let forward = |net: &Net, own| {
                loss_of_numbers(net, own)
                    .with_metric("näme\n", constant(ranks as f64))
                    .with_metric("loss", constant(0.0))
            };
            while let Some(step) = trainer.step(&mut batches, forward).unwrap() {
                logger.log(&trainer, &step);
                checkpoints.save_if_due(&mut trainer).unwrap();
            }
            logger.scalar("validation/loss", steps as f64);
            trainer.losses().to_vec()
        });
        all[0].clone()
    });
    assert_eq!(std::fs::read_dir(&logs).unwrap().count(), 2);

    let Some(program) = find_or_skip("tensorboard", "pip install tensorboard") else { return };
    let output = Command::new(program.with_file_name("python"))
        .args(["-c", READER])
        .arg(&logs)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let curves: BTreeMap<String, Vec<(u64, f64)>> = serde_json::from_slice(&output.stdout).unwrap();
    let (steps, means): (Vec<_>, Vec<_>) = curves["loss"].iter().copied().unzip();
    assert_eq!(steps, [1, 2, 4, 6, 7]);
    assert_close(
        &means,
        &[
            losses[0],
            losses[1],
            (losses[2] + losses[3]) / 2.0,
            (losses[4] + losses[5]) / 2.0,
            losses[6],
        ],
        1e-6,
    );
    assert_eq!(curves["näme\n"], [(1, 3.0), (2, 3.0), (4, 3.0), (6, 2.0), (7, 2.0)]);
    assert_eq!(curves["validation/loss"], [(7, 7.0)]);
    assert_eq!(curves["metrics/loss"].len(), 5);
    let of_linux = cfg!(target_os = "linux").then_some("peak_memory_mib");
    for name in ["learning_rate", "gradient_norm", "tokens_per_second", "waiting_percent"]
        .into_iter()
        .chain(of_linux)
    {
        assert!(
            curves[name].len() == 5 && curves[name].iter().all(|it| it.1 > 0.0),
            "{name}: {curves:?}"
        );
    }
}

#[test]
fn a_folder_that_cannot_take_a_log_is_an_error_at_the_start() {
    let file = tempfile::NamedTempFile::new().unwrap();
    on_threads(1, |group| {
        let logger = Logger::new(&mut trainer(&group, Net::new(0), sgd()))
            .tensorboard(file.path().join("logs"));
        assert_says(logger, &["cannot write a log for TensorBoard in", "logs"]);
    });
}
