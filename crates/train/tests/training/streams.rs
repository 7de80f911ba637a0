//! Data that is read in order from shards of unknown length.

use std::io;
use std::sync::{Arc, Mutex};

use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_testkit::{on_processes, on_threads};
use burnring_train::checkpoint::Checkpoints;
use burnring_train::{Batches, StreamSampler, Trainer};

use crate::fixture::*;

/// Among them are empty ones, and multiples of the shuffle window.
const LENGTHS: [usize; 9] = [5, 0, 17, 8, 1, 12, 0, 4, 23];

/// Sample `index` of `shard` is `100 * shard + index`.
pub(crate) fn stream(lengths: &[usize], global_batch: usize) -> StreamSampler<Vec<usize>> {
    watched(lengths, global_batch, |_, _| Ok(()))
}

/// `watch` gets each shard that is opened, and the index of each sample that is read. It may fail either.
fn watched(
    lengths: &[usize],
    global_batch: usize,
    watch: impl Fn(usize, Option<usize>) -> io::Result<()> + Clone + Send + Sync + 'static,
) -> StreamSampler<Vec<usize>> {
    let (shards, lengths) = (lengths.len(), lengths.to_vec());
    let open = move |shard: usize| {
        watch(shard, None)?;
        let watch = watch.clone();
        Ok((0..lengths[shard])
            .map(move |index| watch(shard, Some(index)).map(|()| 100 * shard + index)))
    };
    StreamSampler::new(shards, open, AsIs, &device(), global_batch).interleave(3).shuffle_window(4)
}

fn all_samples(epochs: usize) -> Vec<usize> {
    let samples =
        LENGTHS.iter().enumerate().flat_map(|(shard, len)| 100 * shard..100 * shard + len);
    samples.flat_map(|sample| vec![sample; epochs]).collect()
}

fn sorted(steps: &[Vec<usize>]) -> Vec<usize> {
    let mut samples = steps.concat();
    samples.sort_unstable();
    samples
}

/// The samples of all ranks in each of the next `steps`, or the cause of its skip.
fn take(
    trainer: &mut Trainer<Net>,
    batches: &mut Batches<Vec<usize>>,
    steps: usize,
) -> Vec<Result<Vec<usize>, String>> {
    let step = || {
        let mut own = Vec::new();
        let step = trainer.step(batches, |net, samples| {
            own.extend_from_slice(&samples);
            loss_of_numbers(net, samples)
        });
        let step = step.unwrap()?;
        let all = trainer.group().all_gather_object(&own).unwrap().concat();
        Some(step.skipped.map_or(Ok(all), |cause| Err(cause.to_string())))
    };
    std::iter::from_fn(step).take(steps).collect()
}

fn run(group: &ProcessGroup, mut batches: Batches<Vec<usize>>) -> Vec<Vec<usize>> {
    take(&mut trainer(group, Net::new(0), sgd()), &mut batches, 1000)
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

#[test]
fn any_ranks_shares_and_workers_get_the_same_batches_with_each_sample_once_in_an_epoch() {
    let expected =
        on_threads(1, |group| run(&group, stream(&LENGTHS, 6).training(3).epochs(2))).remove(0);
    assert_eq!(sorted(&expected), all_samples(2));
    assert_ne!(
        on_threads(1, |group| run(&group, stream(&LENGTHS, 6).training(4).epochs(2)))[0],
        expected
    );

    for (ranks, workers) in [(1, 2), (2, 5), (3, 0), (4, 1), (7, 0)] {
        on_threads(ranks, |group| {
            let sampler = stream(&LENGTHS, 6).workers(workers).share(1 + group.rank() as u32 % 2);
            assert_eq!(run(&group, sampler.training(3).epochs(2)), expected);
        });
    }
}

/// Saved positions rest on it.
#[test]
fn the_order_of_a_seed_never_changes() {
    let steps =
        on_threads(1, |group| run(&group, stream(&LENGTHS, 6).training(3).steps(3))).remove(0);
    let expected = [
        [203, 200, 400, 700, 800, 801],
        [201, 202, 701, 703, 802, 803],
        [207, 204, 702, 200, 806, 807],
    ];
    assert_eq!(steps, expected);
}

#[test]
fn a_run_of_steps_has_full_batches_and_accumulates_them() {
    on_threads(3, |group| {
        let single = run(&group, stream(&LENGTHS, 6).training(3).steps(30));
        let double = run(&group, stream(&LENGTHS, 6).training(3).steps(15).accumulate(2));

        assert!(single.len() == 30 && single.iter().all(|step| step.len() == 6));
        assert!(single.chunks(2).map(sorted).eq(double.chunks(1).map(sorted)));
    });
}

#[test]
fn a_stream_with_no_sample_is_refused() {
    on_threads(3, |group| {
        let empty = || stream(&[0; 4], 6).training(3);
        for mut batches in [empty(), empty().steps(30)] {
            assert_says(
                trainer(&group, Net::new(0), sgd()).step(&mut batches, loss_of_numbers),
                &["no samples"],
            );
        }
    });
}

#[test]
fn a_checkpoint_resumes_at_the_next_sample_on_other_ranks_and_reads_no_finished_shard_again() {
    let directory = tempfile::tempdir().unwrap();
    on_processes(4, |group| {
        let directory = group.broadcast_object(Some(&directory.path().to_owned()), 0).unwrap();
        let expected = run(&group, stream(&LENGTHS, 6).training(3));
        let mut steps = Vec::new();
        for (ranks, count) in [(3, 3), (4, 4), (2, 2), (1, 1000)] {
            let Some(own) = group.split((group.rank() < ranks).then_some(0), 0).unwrap() else {
                continue;
            };
            let opened = Arc::new(Mutex::new(Vec::new()));
            let log = opened.clone();
            let sampler = watched(&LENGTHS, 6, move |shard, index| {
                log.lock().unwrap().extend(index.is_none().then_some(shard));
                Ok(())
            });
            let (mut trainer, mut batches) =
                (trainer(&own, Net::new(0), sgd()), sampler.workers(ranks % 3).training(3));
            let mut checkpoints = Checkpoints::new(&directory);
            checkpoints.resume(&mut trainer, &mut batches).unwrap();
            let later = Vec::from_iter(
                take(&mut trainer, &mut batches, count).into_iter().map(Result::unwrap),
            );
            checkpoints.save(&mut trainer).unwrap();
            if ranks == 1 {
                // A shard whose last sample was the last to be used may not be known to have ended.
                let is_left = |shard: &&usize| {
                    later.concat().iter().any(|it| it / 100 == **shard) || LENGTHS[**shard] == 0
                };
                assert!(
                    opened.lock().unwrap().iter().filter(|it| !is_left(it)).count() <= 1,
                    "{opened:?}"
                );
            }
            steps.extend(later);
            drop(checkpoints);
            own.barrier().unwrap();
        }
        assert!(group.rank() > 0 || steps == expected, "{steps:?}, not {expected:?}");
        group.barrier().unwrap();
    });
}

#[test]
fn a_checkpoint_refuses_a_stream_with_another_order() {
    let directory = tempfile::tempdir().unwrap();
    on_threads(1, |group| {
        let (mut trainer, mut checkpoints) =
            (trainer(&group, Net::new(0), sgd()), Checkpoints::new(directory.path()));
        take(&mut trainer, &mut stream(&LENGTHS, 6).training(3), 1);
        checkpoints.save(&mut trainer).unwrap();
        for (mut batches, expected) in [
            (stream(&LENGTHS[1..], 6).training(3), "the number of shards was 9 and is now 8"),
            (
                stream(&LENGTHS, 6).interleave(2).training(3),
                "interleaved shards was 3 and is now 2",
            ),
            (stream(&LENGTHS, 6).shuffle_window(5).training(3), "the shuffle window was 4"),
            (stream(&LENGTHS, 6).training(3).epochs(2), "the number of epochs was 1"),
            (numbers(9, 6).training(3), "was a stream and is now a dataset"),
        ] {
            assert_says(checkpoints.resume(&mut trainer, &mut batches), &[expected]);
        }
    });
}

#[test]
fn a_sample_that_cannot_be_read_skips_its_step_and_no_other() {
    on_threads(3, |group| {
        let expected = run(&group, stream(&LENGTHS, 6).training(3));
        let fail = |shard, index| {
            if (shard, index) == (2, Some(5)) { Err(io::Error::other("not JSON")) } else { Ok(()) }
        };
        let mut batches = watched(&LENGTHS, 6, fail).workers(group.rank()).training(3);
        let steps = take(&mut trainer(&group, Net::new(0), sgd()), &mut batches, 1000);

        assert_eq!(steps.len(), expected.len());
        for (step, expected) in steps.into_iter().zip(expected) {
            match expected.contains(&205) {
                true => assert!(step.unwrap_err().contains("shard 2: sample 5: not JSON")),
                false => assert_eq!(step.unwrap(), expected),
            }
        }
    });
}

#[test]
fn a_shard_that_cannot_be_opened_ends_training_with_its_cause() {
    on_threads(3, |group| {
        let fail =
            |shard, _| if shard == 3 { Err(io::Error::other("no such file")) } else { Ok(()) };
        let (mut trainer, mut batches) =
            (trainer(&group, Net::new(0), sgd()), watched(&LENGTHS, 6, fail).training(3));
        let steps = std::iter::from_fn(|| trainer.step(&mut batches, loss_of_numbers).transpose());
        let steps =
            steps.take(1000).inspect(|step| assert!(step.iter().all(|it| it.skipped.is_none())));
        assert_says(steps.collect::<CommResult<Vec<_>>>(), &["shard 3: no such file"]);
    });
}

#[test]
fn evaluation_has_each_sample_once() {
    for ranks in [1, 2, 7] {
        let all = on_threads(ranks, |group| {
            let batches = stream(&LENGTHS, 6).workers(1).evaluation(&group).unwrap();
            Vec::from_iter(batches.flat_map(Result::unwrap))
        });
        assert_eq!(sorted(&all), all_samples(1));
    }
}

#[test]
fn ranks_with_other_streams_are_told() {
    on_threads(3, |group| {
        let mut batches = stream(&LENGTHS[group.rank() / 2..], 6).training(3);
        let step = trainer(&group, Net::new(0), sgd()).step(&mut batches, loss_of_numbers);
        assert_says(step, &["the number of shards is 9 on rank 0 but 8 on rank 2"]);
    });
}
