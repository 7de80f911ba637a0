//! Checkpoints that are kept for their metric.

use std::path::Path;

use burnring_testkit::on_threads;
use burnring_train::checkpoint::{Checkpoints, Metric, best};

use super::run::*;
use crate::fixture::*;

/// Resumes, and saves after each step with the next of `metrics`. Returns the steps that are left.
fn save_each(directory: &Path, keep_best: usize, metrics: &[Metric]) -> Vec<u64> {
    on_threads(3, |group| {
        let (mut trainer, mut batches) = (start(&group, 0), batches(100));
        let mut checkpoints = Checkpoints::new(directory).keep(1).keep_best(keep_best);
        checkpoints.resume(&mut trainer, &mut batches).unwrap();
        for &metric in metrics {
            trainer.step(&mut batches, Model::loss).unwrap();
            checkpoints.save_with_metric(&mut trainer, metric).unwrap();
        }
        checkpoints.save(&mut trainer).unwrap();
    });
    names_in(directory).iter().filter_map(|name| name.strip_prefix("step-")?.parse().ok()).collect()
}

#[test]
fn the_best_stay_beside_the_newest_also_over_a_resume_and_a_save_with_no_metric() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path();
    assert_eq!(best(path).unwrap(), None);

    assert_eq!(save_each(path, 2, &[3.0, 2.0, f64::NAN, 4.0, 1.0].map(Metric::Min)), [2, 5]);
    assert_eq!(save_each(path, 2, &[2.0, f64::NEG_INFINITY, 7.0].map(Metric::Min)), [2, 5, 8]);
    assert_eq!(best(path).unwrap(), Some((step_folder(path, 5), Metric::Min(1.0))));
    assert_resumes_at(&step_folder(path, 5), 5);
}

#[test]
fn the_highest_may_be_the_best() {
    let directory = tempfile::tempdir().unwrap();
    assert_eq!(save_each(directory.path(), 1, &[0.5, 0.75, 0.25, 0.5].map(Metric::Max)), [2, 4]);
}

#[test]
fn metrics_that_differ_between_ranks_are_refused() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(3, |group| {
        let saved = Checkpoints::new(directory.path())
            .save_with_metric(&mut start(&group, 0), Metric::Min(group.rank() as f64));
        assert_says(saved, &["the metric is Min(0.0) on rank 0 but Min(1.0) on rank 1"]);
    });
}
