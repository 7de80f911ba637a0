//! Long runs and models with many tensors.

use std::fs;

use burn::module::Param;
use burn::optim::AdamConfig;
use burn::prelude::*;
use burnring_testkit::{Ranks, on_threads};
use burnring_train::Trainer;
use burnring_train::checkpoint::{Checkpoints, export};
use tempfile::tempdir;

use super::run::*;
use crate::fixture::*;

#[cfg(unix)]
#[test]
fn checkpoints_share_their_old_losses_and_each_resumes_all() {
    use std::os::unix::fs::MetadataExt;

    let directory = tempdir().unwrap();
    let folder = |updates| step_folder(directory.path(), updates);
    let resumed_losses = |updates| {
        let resume = |group| {
            let mut trainer = trainer(&group, layer(1), sgd());
            Checkpoints::new(folder(updates)).resume_without_batches(&mut trainer).unwrap();
            trainer.losses().to_vec()
        };
        on_threads(3, resume).remove(2)
    };
    let train = |group| {
        let mut trainer = trainer(&group, layer(0), sgd());
        let mut checkpoints = Checkpoints::new(directory.path()).every(512).keep(3);
        for at in 0..3584 {
            let terms = |model: &burn::nn::Linear, at: std::ops::Range<usize>| {
                squared_errors(model.forward(rows(at.clone())), at)
            };
            step(&mut trainer, Some(at..at + 1), terms);
            checkpoints.save_if_due(&mut trainer).unwrap();
        }
        trainer.losses().to_vec()
    };
    let losses = Ranks::new(1).on_threads(train).remove(0);

    let links = |updates| {
        let shards = names_in(&folder(updates)).split_off(1);
        Vec::from_iter(shards.iter().map(|it| folder(updates).join(it).metadata().unwrap().nlink()))
    };
    // Rank 0's shard, 2,048 losses that all three have, and 1,024 that the last two have.
    assert_eq!(links(3584), [1, 3, 2]);
    for updates in [2560, 3072, 3584] {
        assert_eq!(resumed_losses(updates), losses[..updates as usize]);
    }

    let shared = folder(3584).join(&names_in(&folder(3584))[3]);
    let mut bytes = fs::read(&shared).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(shared, bytes).unwrap();
    let mut damaged = resumed_losses(3584);
    assert!(damaged.drain(2048..3072).all(f64::is_nan));
    assert_eq!(damaged, [&losses[..2048], &losses[3072..]].concat());
}

/// With Adam's two tensors for each, Burn's reader would refuse the optimizer's record.
#[test]
fn a_model_with_51_000_tensors_saves_resumes_and_exports() {
    type Many = Vec<Param<Tensor<1>>>;
    const COUNT: usize = 51_000;

    let directory = tempdir().unwrap();
    let file = directory.path().join("model.safetensors");
    let test = |group| {
        let start = |offset: f32| {
            let weight = |at| Tensor::from_floats([offset + at as f32 / COUNT as f32], &device());
            let model: Many = (0..COUNT).map(|at| Param::from_tensor(weight(at))).collect();
            Trainer::new(&group, model, AdamConfig::new().init(), RATE).unwrap()
        };
        let terms =
            |model: &Many, ()| Tensor::cat(model.iter().map(Param::val).collect(), 0).square();
        let (mut first, mut checkpoints) = (start(0.5), Checkpoints::new(directory.path()));
        step(&mut first, [()], terms);
        checkpoints.save(&mut first).unwrap();
        export(directory.path(), &file).unwrap();
        let last = &contents_of(&file)[&(COUNT - 1).to_string()];
        assert_eq!(last.1, first.model()[COUNT - 1].to_data().as_bytes());

        let mut second = start(3.0);
        assert_eq!(checkpoints.resume_without_batches(&mut second).unwrap(), Some(1));
        // Adam's second step shows whether it has the state of the first.
        step(&mut first, [()], terms);
        step(&mut second, [()], terms);
        assert!(values(second.model()) == values(first.model()));
    };
    // Each backward pass of Burn's looks at all graphs in its process, so these would slow every other test.
    Ranks::new(1).deadline(std::time::Duration::from_secs(1200)).on_processes(test);
}
