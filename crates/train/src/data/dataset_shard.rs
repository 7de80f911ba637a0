use std::fmt::{self, Debug};
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::{Dataset, DatasetError};
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use parking_lot::Mutex;

use super::deal::Deal;
use super::failed_batches::{Errors, WithErrors};
use super::order::Order;
use super::shuffle::Shuffle;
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
    #[track_caller]
    pub fn training(
        group: &ProcessGroup,
        dataset: impl Dataset<I> + 'static,
        global_batch: usize,
        seed: u64,
        epoch: u64,
    ) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        let deal = Deal::equal(dataset.len(), global_batch);
        let mut facts = deal.facts();
        facts.extend([Fact::new("the shuffling seed", seed), Fact::new("the epoch", epoch)]);
        let (places, shuffle) = (deal.divide(group, facts)?, Shuffle::for_len(deal.len));
        Ok(Self::new(dataset, Order::training(deal, places, shuffle, seed, epoch)))
    }

    /// Like [`training`](Self::training), but the ranks go through each sample exactly once, in order.
    #[track_caller]
    pub fn evaluation(
        group: &ProcessGroup,
        dataset: impl Dataset<I> + 'static,
        global_batch: usize,
    ) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        let deal = Deal::equal(dataset.len(), global_batch);
        let places = deal.divide(group, deal.facts())?;
        Ok(Self::new(dataset, Order::evaluation(deal, places)))
    }

    /// Builds the loader. Leave `batch_size` and `shuffle` of `builder` unset. With more than one
    /// worker, Burn yields batches as they become ready, so runs are not repeatable.
    ///
    /// A batch that fails to load is yielded as one error, and the batches after it follow.
    pub fn loader<B>(self, builder: DataLoaderBuilder<I, B>) -> Arc<dyn DataLoader<B>>
    where
        B: Clone + Debug + Send + 'static,
    {
        let (size, errors) = (self.batch_size.min(self.samples.len()), self.samples.errors.clone());
        Arc::new(WithErrors { loader: builder.batch_size(size.max(1)).build(self.samples), errors })
    }

    fn new(dataset: impl Dataset<I> + 'static, order: Order) -> Self {
        let (dataset, batch_size) = (Box::new(dataset), order.batch_size());
        let samples = Samples { dataset, order: Mutex::new(order), errors: Errors::default() };
        Self { samples, batch_size }
    }
}

impl<I> Debug for DatasetShard<I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatasetShard")
            .field("len", &self.samples.len())
            .field("batch_size", &self.batch_size)
            .finish_non_exhaustive()
    }
}

struct Samples<I> {
    dataset: Box<dyn Dataset<I>>,
    order: Mutex<Order>,
    errors: Errors,
}

impl<I> Samples<I> {
    fn indices(&self, numbers: &[usize]) -> Vec<usize> {
        let mut order = self.order.lock();
        let indices = order.samples(numbers.iter().copied());
        order.release(numbers.iter().copied());
        indices
    }
}

impl<I> Dataset<I> for Samples<I> {
    fn get(&self, number: usize) -> Result<I, DatasetError> {
        self.dataset.get(self.indices(&[number])[0])
    }

    fn get_many(&self, numbers: Vec<usize>) -> Result<Vec<I>, DatasetError> {
        let samples = self.dataset.get_many(self.indices(&numbers));
        Ok(samples.map_err(|error| self.errors.lock().push_back(error)).unwrap_or_default())
    }

    fn len(&self) -> usize {
        self.order.lock().len()
    }
}
