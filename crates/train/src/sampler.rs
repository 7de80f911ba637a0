use std::collections::HashSet;
use std::fmt::{self, Debug};
use std::ops::Range;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::{Dataset, DatasetError};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::agreement::{Fact, agree};

/// Deals a dataset out to the ranks of a group, through Burn's data loader.
///
/// An epoch is a sequence of *global batches*, which is the same at any number of ranks. Each rank
/// gets an equal share of each; if the batch does not divide, the first ranks get one sample more.
pub struct DistributedSampler<I> {
    dataset: Arc<dyn Dataset<I>>,
    global_batch: usize,
    /// The places in each global batch that are this rank's.
    places: Range<usize>,
    purpose: Purpose,
}

#[derive(Clone, Copy, Debug)]
enum Purpose {
    Training { seed: u64 },
    Evaluation,
}

impl<I: Clone + Debug + Send + Sync + 'static> DistributedSampler<I> {
    /// Shuffles `dataset` anew in each epoch. The last batch is filled up with the epoch's first
    /// samples, so that every batch has `global_batch` of them. Every rank must call it.
    ///
    /// # Errors
    ///
    /// If the ranks differ in the dataset's length, `global_batch` or `seed`, if the dataset is
    /// empty, or if `global_batch` is 0.
    pub fn training(
        group: &ProcessGroup,
        dataset: impl Dataset<I> + 'static,
        global_batch: usize,
        seed: u64,
    ) -> CommResult<Self> {
        Self::new(group, Arc::new(dataset), global_batch, Purpose::Training { seed })
    }

    /// Deals out each sample of `dataset` exactly once, in order. The last batch may be short, and
    /// a rank may have fewer batches than another. Every rank must call it.
    ///
    /// # Errors
    ///
    /// If the ranks differ in the dataset's length or `global_batch`, or if `global_batch` is 0.
    pub fn evaluation(
        group: &ProcessGroup,
        dataset: impl Dataset<I> + 'static,
        global_batch: usize,
    ) -> CommResult<Self> {
        Self::new(group, Arc::new(dataset), global_batch, Purpose::Evaluation)
    }

    /// Builds the loader of this rank's batches in `epoch`. It involves no other rank.
    ///
    /// This sets the builder's batch size. Leave its `shuffle` off. With more than one worker,
    /// Burn yields batches as they become ready, so their order is not repeatable.
    pub fn loader<O: Clone + Debug + Send + 'static>(
        &self,
        builder: DataLoaderBuilder<I, O>,
        epoch: usize,
    ) -> Arc<dyn DataLoader<O>> {
        let share = Share {
            dataset: self.dataset.clone(),
            indices: self.indices(epoch),
            failed: Mutex::default(),
        };
        builder.batch_size(self.places.len().clamp(1, share.indices.len().max(1))).build(share)
    }

    /// How many global batches make an epoch.
    pub fn batches_per_epoch(&self) -> usize {
        self.dataset.len().div_ceil(self.global_batch)
    }

    fn new(
        group: &ProcessGroup,
        dataset: Arc<dyn Dataset<I>>,
        global_batch: usize,
        purpose: Purpose,
    ) -> CommResult<Self> {
        check(group, dataset.len(), global_batch, purpose)
            .map_err(|error| error.context("cannot divide the dataset"))?;
        let (each, extra) = (global_batch / group.world_size(), global_batch % group.world_size());
        let start = |rank: usize| rank * each + rank.min(extra);
        let places = start(group.rank())..start(group.rank() + 1);
        Ok(Self { dataset, global_batch, places, purpose })
    }

    /// This rank's samples in `epoch`, batch after batch.
    fn indices(&self, epoch: usize) -> Vec<usize> {
        let len = self.dataset.len();
        let starts = (0..self.batches_per_epoch()).map(|batch| batch * self.global_batch);
        let places = starts.map(|start| start + self.places.start..start + self.places.end);
        match self.purpose {
            Purpose::Training { seed } => {
                let order = shuffled(len, seed, epoch);
                places.flatten().map(|place| order[place % len]).collect()
            }
            Purpose::Evaluation => places.flat_map(|own| own.start..own.end.min(len)).collect(),
        }
    }
}

impl<I> Debug for DistributedSampler<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedSampler")
            .field("global_batch", &self.global_batch)
            .field("purpose", &self.purpose)
            .finish_non_exhaustive()
    }
}

fn check(group: &ProcessGroup, len: usize, batch: usize, purpose: Purpose) -> CommResult<()> {
    let mut facts =
        vec![Fact::new("the dataset's length", len), Fact::new("the global batch size", batch)];
    if let Purpose::Training { seed } = purpose {
        facts.push(Fact::new("the shuffling seed", seed));
    }
    agree(group, &facts)?;
    let problem = match purpose {
        _ if batch == 0 => "the global batch size is 0, but it must be at least 1",
        Purpose::Training { .. } if len == 0 => "it has no samples to train on",
        _ => return Ok(()),
    };
    Err(CommError::new(ErrorKind::InvalidCall, problem))
}

/// A Fisher-Yates shuffle of `0..len`. It draws from a hash because `rand` may change its output
/// in a new release, and a run must be repeatable after an upgrade.
fn shuffled(len: usize, seed: u64, epoch: usize) -> Vec<usize> {
    let key = xxh3_64_with_seed(&(epoch as u64).to_le_bytes(), seed);
    let mut order: Vec<usize> = (0..len).collect();
    for last in 1..len {
        let random = xxh3_64_with_seed(&(last as u64).to_le_bytes(), key);
        order.swap(last, (random % (last as u64 + 1)) as usize);
    }
    order
}

/// One rank's samples in one epoch.
struct Share<I> {
    dataset: Arc<dyn Dataset<I>>,
    indices: Vec<usize>,
    /// The batches that have just failed to load.
    failed: Mutex<HashSet<Vec<usize>>>,
}

impl<I> Dataset<I> for Share<I> {
    fn get(&self, index: usize) -> Result<I, DatasetError> {
        self.dataset.get(self.indices[index])
    }

    fn get_many(&self, batch: Vec<usize>) -> Result<Vec<I>, DatasetError> {
        // Burn's loader asks for a failed batch again, for ever. An empty answer moves it on to
        // the next, where the other ranks are.
        if self.failed.lock().remove(&batch) {
            return Ok(Vec::new());
        }
        let samples = self.dataset.get_many(batch.iter().map(|&at| self.indices[at]).collect());
        if samples.is_err() {
            self.failed.lock().insert(batch);
        }
        samples
    }

    fn len(&self) -> usize {
        self.indices.len()
    }
}
