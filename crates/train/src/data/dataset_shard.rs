use std::collections::HashSet;
use std::fmt::{self, Debug};
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::{Dataset, DatasetError};
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use parking_lot::Mutex;

use super::deal::Deal;
use crate::agreement::Fact;

/// This rank's samples of one epoch, for Burn's own data loader and
/// [`Trainer::step_on`](crate::Trainer::step_on).
///
/// They are the samples that a [`DistributedSampler`](crate::DistributedSampler) gives this rank. An
/// elastic job needs that one, since Burn's loader cannot start in the middle of an epoch.
pub struct DatasetShard<I> {
    samples: Samples<I>,
    batch_size: usize,
}

impl<I: Clone + Debug + Send + Sync + 'static> DatasetShard<I> {
    /// Shuffles by `seed` and `epoch`, and takes this rank's share of every `global_batch` samples.
    /// The last batch is filled up with the epoch's first samples. Every rank must call it.
    ///
    /// # Errors
    ///
    /// If the ranks differ in the dataset's length or another argument, or if the batch size is 0.
    pub fn training(
        group: &ProcessGroup,
        dataset: impl Dataset<I> + 'static,
        global_batch: usize,
        seed: u64,
        epoch: u64,
    ) -> CommResult<Self> {
        let deal = Deal::equal(dataset.len(), global_batch);
        let facts = vec![Fact::new("the shuffling seed", seed), Fact::new("the epoch", epoch)];
        let (places, order) = (deal.divide(group, facts)?, deal.shuffled(seed, epoch));
        let batches = (0..deal.batches_per_epoch())
            .map(|batch| deal.for_training(&order, batch, places.clone()));
        Ok(Self::new(dataset, batches, places.len()))
    }

    /// Like [`training`](Self::training), but the ranks go through each sample exactly once, in order.
    pub fn evaluation(
        group: &ProcessGroup,
        dataset: impl Dataset<I> + 'static,
        global_batch: usize,
    ) -> CommResult<Self> {
        let deal = Deal::equal(dataset.len(), global_batch);
        let places = deal.divide(group, Vec::new())?;
        Ok(Self::new(dataset, deal.for_evaluation(places.clone()), places.len()))
    }

    /// Builds the loader. Leave `batch_size` and `shuffle` of `builder` unset. With more than one
    /// worker, Burn yields batches as they become ready, so runs are not repeatable.
    pub fn loader<B>(self, builder: DataLoaderBuilder<I, B>) -> Arc<dyn DataLoader<B>>
    where
        B: Clone + Debug + Send + 'static,
    {
        builder.batch_size(self.batch_size.min(self.samples.len()).max(1)).build(self.samples)
    }

    fn new(
        dataset: impl Dataset<I> + 'static,
        batches: impl Iterator<Item = Vec<usize>>,
        batch_size: usize,
    ) -> Self {
        let (dataset, indices) = (Box::new(dataset), batches.flatten().collect());
        Self { samples: Samples { dataset, indices, failed: Mutex::default() }, batch_size }
    }
}

impl<I> Debug for DatasetShard<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatasetShard")
            .field("len", &self.samples.indices.len())
            .field("batch_size", &self.batch_size)
            .finish_non_exhaustive()
    }
}

struct Samples<I> {
    dataset: Box<dyn Dataset<I>>,
    indices: Vec<usize>,
    /// The batches that have just failed to load.
    failed: Mutex<HashSet<Vec<usize>>>,
}

impl<I> Dataset<I> for Samples<I> {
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
