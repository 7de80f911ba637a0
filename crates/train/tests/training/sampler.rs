//! The sampler, through Burn's data loader.

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::tensor::Device;
use burnring_group::ProcessGroup;
use burnring_testkit::on_threads;
use burnring_train::DistributedSampler;

type Sampler = DistributedSampler<usize>;
type Batches = Vec<Vec<usize>>;

/// The numbers below a length, of which [`UNREADABLE`] fails to load.
struct Numbers(usize);

const UNREADABLE: usize = 25;

impl Dataset<usize> for Numbers {
    fn get(&self, index: usize) -> Result<usize, DatasetError> {
        assert!(index < self.0);
        let unreadable = || DatasetError::new(std::io::Error::other("unreadable"));
        (index != UNREADABLE).then_some(index).ok_or_else(unreadable)
    }

    fn len(&self) -> usize {
        self.0
    }
}

struct AsIs;

impl Batcher<usize, Vec<usize>> for AsIs {
    fn batch(&self, items: Vec<usize>, _: &Device) -> Vec<usize> {
        items
    }
}

/// Each rank's batches in `epoch`.
fn deal(ranks: usize, epoch: usize, sampler: fn(&ProcessGroup) -> Sampler) -> Vec<Batches> {
    on_threads(ranks, move |group| {
        let loader = sampler(&group).loader(DataLoaderBuilder::new(AsIs), epoch);
        loader.iter().map(Result::unwrap).collect()
    })
}

fn global_batches(dealt: &[Batches]) -> Batches {
    let batch = |step| dealt.iter().filter_map(|own| own.get(step)).flat_map(Vec::clone).collect();
    (0..dealt.iter().map(Vec::len).max().unwrap()).map(batch).collect()
}

fn counts(dealt: &[Batches]) -> Vec<usize> {
    dealt.iter().map(|own| own.concat().len()).collect()
}

fn distinct(dealt: &[Batches]) -> usize {
    dealt.concat().concat().iter().collect::<std::collections::HashSet<_>>().len()
}

#[test]
fn training_gives_equal_counts_and_leaves_no_sample_out() {
    let dealt = deal(2, 0, |group| Sampler::training(group, Numbers(21), 4, 1).unwrap());
    assert_eq!((counts(&dealt), distinct(&dealt)), (vec![12; 2], 21));

    let dealt = deal(7, 0, |group| Sampler::training(group, Numbers(3), 7, 1).unwrap());
    assert_eq!((counts(&dealt), distinct(&dealt)), (vec![1; 7], 3));
}

#[test]
fn evaluation_counts_each_sample_once() {
    let dealt = deal(2, 0, |group| Sampler::evaluation(group, Numbers(21), 4).unwrap());
    assert_eq!(global_batches(&dealt).concat(), Vec::from_iter(0..21));

    let dealt = deal(7, 0, |group| Sampler::evaluation(group, Numbers(3), 7).unwrap());
    assert_eq!(global_batches(&dealt), [[0, 1, 2]]);
    assert_eq!(counts(&dealt), [1, 1, 1, 0, 0, 0, 0]);

    let dealt = deal(3, 0, |group| Sampler::evaluation(group, Numbers(0), 7).unwrap());
    assert_eq!(counts(&dealt), [0; 3]);
}

#[test]
fn global_batches_depend_on_seed_and_epoch_but_not_on_the_ranks() {
    let sampler = |group: &_| Sampler::training(group, Numbers(21), 5, 1).unwrap();
    let expected = global_batches(&deal(1, 3, sampler));

    assert_eq!(expected.iter().map(Vec::len).collect::<Vec<_>>(), [5; 5]);
    for ranks in [2, 3, 5, 7] {
        assert_eq!(global_batches(&deal(ranks, 3, sampler)), expected, "on {ranks} ranks");
    }
    assert_ne!(global_batches(&deal(1, 4, sampler)), expected);
    let other_seed = |group: &_| Sampler::training(group, Numbers(21), 5, 2).unwrap();
    assert_ne!(global_batches(&deal(1, 3, other_seed)), expected);
}

#[test]
fn a_batch_that_fails_to_load_is_reported_once_and_the_rest_follow() {
    let dealt = on_threads(3, |group| {
        let sampler = Sampler::evaluation(&group, Numbers(40), 12).unwrap();
        let loader = sampler.loader(DataLoaderBuilder::new(AsIs), 0);
        let firsts = || loader.iter().take(9).map(|batch| Some(batch.ok()?[0])).collect::<Vec<_>>();
        assert_eq!(firsts(), firsts());
        firsts()
    });

    assert_eq!(dealt[0], [Some(0), Some(12), None, Some(36)]);
    assert_eq!(dealt[1], [Some(4), Some(16), Some(28)]);
}

#[test]
fn ranks_that_differ_and_sizes_that_cannot_work_are_refused() {
    on_threads(3, |group| {
        let odd = usize::from(group.rank() == 2);
        for (len, batch, seed, expected) in [
            (20 + odd, 4, 0, "the dataset's length is 20 on rank 0 but 21 on rank 2"),
            (20, 4 * odd, 0, "the global batch size is 0 on rank 0 but 4 on rank 2"),
            (20, 4, odd, "the shuffling seed is 0 on rank 0 but 1 on rank 2"),
            (20, 0, 0, "it must be at least 1"),
            (0, 4, 0, "it has no samples"),
        ] {
            let error = Sampler::training(&group, Numbers(len), batch, seed as u64).unwrap_err();
            assert!(error.to_string().contains(expected), "{error}");
        }
    });
}
