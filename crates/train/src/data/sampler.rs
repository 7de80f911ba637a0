use std::fmt;
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::tensor::Device;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use super::batches::{Batches, Source};
use super::deal::Deal;
use super::loader::{Load, Loader};
use super::order::Order;

/// Deals a dataset out to the ranks of a group, as batches of type `B`.
///
/// An epoch is a sequence of *global batches*, which is the same at any number of ranks. By
/// default each rank gets an equal [share](Self::share) of each; if the batch does not divide, the
/// first ranks get one sample more.
///
/// If the batch is smaller than the group, the last ranks get none. In training, ranks that differ
/// in the dataset's length, the batch size, the seed, or the length or position of the run get an
/// error.
pub struct DistributedSampler<B> {
    load: Load<B>,
    device: Device,
    workers: usize,
    deal: Deal,
}

impl<B: Send + 'static> DistributedSampler<B> {
    /// Has `batcher` put this rank's share of every `global_batch` samples on `device`. It involves
    /// no other rank.
    pub fn new<I>(
        dataset: impl Dataset<I> + 'static,
        batcher: impl Batcher<I, B> + 'static,
        device: &Device,
        global_batch: usize,
    ) -> Self {
        let (len, own) = (dataset.len(), device.clone());
        let load = Arc::new(move |samples| Ok(batcher.batch(dataset.get_many(samples)?, &own)));
        Self { load, device: device.clone(), workers: 0, deal: Deal::equal(len, global_batch) }
    }

    /// Loads the next `count` batches of the epoch ahead, each on a thread. They keep their order.
    /// By default a batch is loaded when it is needed.
    ///
    /// All threads share the device's generator. So if the first batch draws random numbers from it,
    /// no workers are used.
    #[must_use]
    pub fn workers(self, count: usize) -> Self {
        Self { workers: count, ..self }
    }

    /// Gives this rank `parts` of each global batch, where the batch has as many parts as all ranks
    /// ask for together. The default is 1, so a rank that is three times as fast as the others asks
    /// for 3. With 0 it gets no samples.
    ///
    /// Gradients are weighted by their samples, so shares change the result by rounding only.
    ///
    /// Ranks with 1 and 3 take 16 and 48 of 64 samples. A share stays with its process when ranks
    /// come and go.
    #[must_use]
    pub fn share(self, parts: u32) -> Self {
        Self { deal: Deal { share: parts, ..self.deal }, ..self }
    }

    /// The batches of a training run, shuffled anew in each epoch. An epoch's last batch is filled
    /// up with its first samples, so that every batch has the full size.
    ///
    /// The shuffled order is computed a part at a time, in at most about 50 MB on each rank. For up
    /// to 2³² samples, a part has at most 2²⁰ of the rank's samples, and takes one pass of hashing
    /// over the dataset's length: 15 s of one x86-64 core for 10⁹ samples. In a larger dataset each
    /// sample is found in constant time.
    pub fn training(&self, seed: u64) -> Batches<B> {
        Batches::new(Source::Dataset { order: None, loader: self.loader() }, self.deal, seed)
    }

    /// This rank's batches when `group` goes through each sample exactly once, in order. The last
    /// may be short, and a rank may have fewer than another. Every rank must call it.
    ///
    /// # Errors
    ///
    /// If the ranks differ in the dataset's length or the global batch size, or if that or every
    /// rank's share is 0.
    #[track_caller]
    pub fn evaluation(
        &self,
        group: &ProcessGroup,
    ) -> CommResult<impl Iterator<Item = Result<B, DatasetError>> + use<B>> {
        let _line = crate::user_line::here().enter();
        let mut order = Order::evaluation(self.deal, self.deal.divide(group, self.deal.facts())?);
        let (mut loader, end) = (self.loader(), order.batches());
        Ok((0..end).map(move |batch| Ok(loader.load(&mut order, batch, 1)?.remove(0))))
    }

    /// How many global batches make an epoch.
    pub fn batches_per_epoch(&self) -> usize {
        self.deal.batches_per_epoch()
    }

    fn loader(&self) -> Loader<B> {
        Loader::new(self.load.clone(), self.device.clone(), self.workers)
    }
}

impl<B> fmt::Debug for DistributedSampler<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedSampler")
            .field("len", &self.deal.len)
            .field("global_batch", &self.deal.global_batch)
            .finish_non_exhaustive()
    }
}
