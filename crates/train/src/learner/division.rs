//! Divides a data loader among the ranks.

use std::ops::Range;
use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderIterator};
use burn::data::dataset::DatasetError;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

/// One rank's run of a loader's batches.
///
/// The cuts fall between batches, so the ranks together see the batches that one process would. That
/// matters to metrics, such as Burn's loss, that weigh every batch alike.
pub(super) struct Part<B> {
    /// Absent if there are no batches for this rank.
    loader: Option<Arc<dyn DataLoader<B>>>,
    /// The number of samples on all ranks together.
    pub(super) total: usize,
}

/// A batch, and where it lies in its rank's epoch.
pub(super) struct Drawn<B> {
    pub(super) batch: B,
    pub(super) samples: usize,
    pub(super) is_last: bool,
}

impl<B> Part<B> {
    pub(super) fn of(group: &ProcessGroup, whole: Arc<dyn DataLoader<B>>) -> CommResult<Self> {
        let total = whole.num_items();
        // A slice would shuffle differently from plain Burn.
        if group.world_size() == 1 {
            return Ok(Self { loader: Some(whole), total });
        }
        let batch_size = (group.rank() == 0).then(|| batch_size(&*whole));
        let batch_size = group.broadcast_object(batch_size.as_ref(), 0)?;
        let own = run_of(group.rank(), group.world_size(), total, batch_size);
        Ok(Self { loader: (!own.is_empty()).then(|| whole.slice(own.start, own.end)), total })
    }

    pub(super) fn epoch(&self) -> impl Iterator<Item = Result<Drawn<B>, DatasetError>> {
        let mut batches = self.loader.as_ref().map(|loader| loader.iter());
        std::iter::from_fn(move || draw(&mut **batches.as_mut()?)).fuse()
    }
}

fn draw<B>(batches: &mut dyn DataLoaderIterator<B>) -> Option<Result<Drawn<B>, DatasetError>> {
    let before = batches.progress().items_processed;
    let batch = batches.next()?;
    let progress = batches.progress();
    // The batches of a loader that does not count its samples weigh alike.
    let samples = progress.items_processed.saturating_sub(before).max(1);
    Some(batch.map(|batch| Drawn { batch, samples, is_last: progress.is_completed() }))
}

/// A loader tells its batch size only by giving batches, and with workers the one short batch may come
/// first. If they fail, so will the first epoch.
fn batch_size<B>(loader: &dyn DataLoader<B>) -> usize {
    let mut batches = loader.iter();
    (0..2).filter_map(|_| Some(draw(&mut *batches)?.ok()?.samples)).max().unwrap_or(1)
}

/// The samples of `rank`. The first ranks take one batch more if the batches do not divide.
fn run_of(rank: usize, ranks: usize, total: usize, batch_size: usize) -> Range<usize> {
    let batches = total.div_ceil(batch_size);
    let first_batch = |rank: usize| rank * (batches / ranks) + rank.min(batches % ranks);
    let [start, end] = [rank, rank + 1].map(|rank| total.min(first_batch(rank) * batch_size));
    start..end
}
