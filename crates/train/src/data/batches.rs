use std::fmt;
use std::ops::Range;

use burn::tensor::Device;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_ir::Handle;

use super::data_order::DataOrder;
use super::deal::{Deal, refusal};
use super::loader::Loader;
use super::order::Order;
use super::shuffle::Shuffle;
use super::stream::{ShardLengths, StreamLoader, StreamPart};
use crate::agreement::Fact;

const NO_SAMPLES: &str = "it has no samples to train on";

/// The batches of one training run, and how far it has come. [`Trainer::step`](crate::Trainer::step)
/// takes them, and divides each among the ranks that it has at that moment.
pub struct Batches<B> {
    deal: Deal,
    seed: u64,
    shuffle: Shuffle,
    length: Length,
    batches_per_step: usize,
    /// How many steps have had their batches.
    pub(crate) position: u64,
    /// The trainer's generation of ranks in which the ranks last compared their batches.
    pub(crate) compared_in: Option<u64>,
    /// This rank's places in each global batch, in that generation.
    pub(crate) places: Range<usize>,
    source: Source<B>,
}

pub(super) enum Source<B> {
    Dataset {
        /// An epoch and this rank's places in it, with the samples that lie there.
        order: Option<((u64, Range<usize>), Order)>,
        loader: Loader<B>,
    },
    Stream(StreamLoader<B>),
}

#[derive(Clone, Copy, Debug)]
enum Length {
    Epochs(u64),
    Steps(u64),
}

impl<B: Send + 'static> Batches<B> {
    pub(super) fn new(source: Source<B>, deal: Deal, seed: u64) -> Self {
        Self {
            source,
            shuffle: Shuffle::for_len(deal.len),
            deal,
            seed,
            length: Length::Epochs(1),
            batches_per_step: 1,
            position: 0,
            compared_in: None,
            places: 0..0,
        }
    }

    /// Ends after `count` epochs. The default is one.
    #[must_use]
    pub fn epochs(self, count: u64) -> Self {
        Self { length: Length::Epochs(count), compared_in: None, ..self }
    }

    /// Ends after step `count`, however many epochs that takes.
    #[must_use]
    pub fn steps(self, count: u64) -> Self {
        Self { length: Length::Steps(count), compared_in: None, ..self }
    }

    /// Accumulates the gradients of `count` batches in each step, which communicates once. The last
    /// step of an epoch may have fewer.
    #[must_use]
    pub fn accumulate(self, count: usize) -> Self {
        Self { batches_per_step: count, compared_in: None, ..self }
    }

    /// Goes on from the [`position`](Self::position) at which an earlier run stopped.
    #[must_use]
    pub fn resume_at(self, position: u64) -> Self {
        Self { position, compared_in: None, ..self }
    }

    /// The [number](crate::Step::number) of the last step that was taken or skipped.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// How many steps make an epoch. That is not known of a stream, which has `u64::MAX`.
    pub fn steps_per_epoch(&self) -> u64 {
        match self.source {
            Source::Dataset { .. } => {
                self.deal.batches_per_epoch().div_ceil(self.batches_per_step.max(1)) as u64
            }
            Source::Stream(_) => u64::MAX,
        }
    }

    pub(crate) fn data_order(&self) -> DataOrder {
        DataOrder {
            samples: self.deal.len as u64,
            global_batch: self.deal.global_batch as u64,
            batches_per_step: self.batches_per_step as u64,
            seed: self.seed,
            shuffle: self.shuffle,
            stream: self.stream().map(|stream| stream.order(self.epoch_limit())),
        }
    }

    pub(crate) fn shard_lengths(&self) -> ShardLengths {
        self.stream().map(StreamLoader::lengths).unwrap_or_default()
    }

    /// Goes on from a checkpoint of these batches.
    pub(crate) fn resume(&mut self, position: u64, known: &ShardLengths) {
        (self.position, self.compared_in) = (position, None);
        self.shard_lengths().extend(known.all());
    }

    /// Takes over the shuffle of a run that was resumed or joined, if that had these batches.
    pub(crate) fn follow(&mut self, run: Option<DataOrder>) {
        if let Some(run) = run.filter(|run| run.shuffle != self.shuffle)
            && run == (DataOrder { shuffle: run.shuffle, ..self.data_order() })
            && let Source::Dataset { order, .. } = &mut self.source
        {
            (self.shuffle, *order) = (run.shuffle, None);
        }
    }

    pub(crate) fn device(&self) -> &Device {
        match &self.source {
            Source::Dataset { loader, .. } => &loader.device,
            Source::Stream(stream) => &stream.device,
        }
    }

    /// For when no rank has found a batch, which is how a stream turns out to be empty.
    pub(crate) fn check_end(&self) -> CommResult<()> {
        match self.position == 0 && !self.is_exhausted() {
            true => Err(refusal(NO_SAMPLES)),
            false => Ok(()),
        }
    }

    /// Whether the last step is known before it comes.
    pub(crate) fn has_known_end(&self) -> bool {
        self.stream().is_none() || self.epoch_limit().is_none()
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.position >= self.end()
    }

    /// Checks that all ranks have the same batches, and finds this rank's part of each.
    pub(crate) fn divide(&mut self, group: &ProcessGroup) -> CommResult<()> {
        let order =
            self.data_order().facts().into_iter().map(|(subject, it)| Fact::new(subject, it));
        let extent = [
            Fact::new("the number of steps", self.end()),
            Fact::new("the position in the data", self.position),
        ];
        self.places = self.deal.divide(group, order.chain(extent).collect())?;
        self.stream().map_or(Ok(()), |stream| stream.lengths().share(group))?;
        match (self.deal.len, self.batches_per_step) {
            (0, _) => Err(refusal(NO_SAMPLES)),
            (_, 0) => Err(refusal("a step accumulates 0 batches, but it needs at least 1")),
            _ => Ok(()),
        }
    }

    /// This rank's part of the next step, with each batch as up to `micro_batches`. It does not move the
    /// position on.
    pub(crate) fn own_part(
        &mut self,
        micro_batches: usize,
    ) -> impl Iterator<Item = Handle<Vec<B>>> + use<'_, B> {
        let (places, steps_per_epoch) = (self.places.clone(), self.steps_per_epoch());
        let (epoch, step) = (self.position / steps_per_epoch, self.position % steps_per_epoch);
        let (first, epochs) = (step as usize * self.batches_per_step, self.epoch_limit());
        let end = if self.stream().is_some() { usize::MAX } else { self.deal.batches_per_epoch() };
        let is_idle = places.is_empty() || self.is_exhausted();
        let count = if is_idle { 0 } else { self.batches_per_step.min(end - first) };

        let Self { deal, ref mut source, seed, shuffle, .. } = *self;
        (first..first + count).filter_map(move |batch| match source {
            Source::Dataset { order, loader } => {
                let part = (epoch, places.clone());
                order.take_if(|(known, _)| *known != part);
                let new = || (part, Order::training(deal, places.clone(), shuffle, seed, epoch));
                Some(loader.load(&mut order.get_or_insert_with(new).1, batch, micro_batches).into())
            }
            Source::Stream(stream) => {
                let part = StreamPart { places: places.clone(), seed: Some(seed), epochs };
                stream.load(part, batch as u64, micro_batches).map(Handle::from)
            }
        })
    }

    fn stream(&self) -> Option<&StreamLoader<B>> {
        if let Source::Stream(stream) = &self.source { Some(stream) } else { None }
    }

    fn epoch_limit(&self) -> Option<u64> {
        if let Length::Epochs(count) = self.length { Some(count) } else { None }
    }

    fn end(&self) -> u64 {
        match self.length {
            Length::Epochs(count) => count.saturating_mul(self.steps_per_epoch()),
            Length::Steps(count) => count,
        }
    }
}

impl<B> fmt::Debug for Batches<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batches")
            .field("length", &self.length)
            .field("position", &self.position)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use burn::data::dataloader::batcher::Batcher;
    use burn::data::dataset::{Dataset, DatasetError};
    use burn::tensor::Device;

    use super::*;
    use crate::DistributedSampler;

    struct Huge;

    impl Dataset<()> for Huge {
        fn get(&self, _: usize) -> Result<(), DatasetError> {
            Ok(())
        }

        fn len(&self) -> usize {
            1 << 33
        }
    }

    impl Batcher<(), ()> for Huge {
        fn batch(&self, _: Vec<()>, _: &Device) {}
    }

    #[test]
    fn a_run_whose_checkpoint_names_no_shuffle_keeps_the_one_that_it_had() {
        let saved =
            r#"{"samples": 8589934592, "global_batch": 4, "batches_per_step": 1, "seed": 7}"#;
        let shuffle_of = |seed| {
            let mut batches =
                DistributedSampler::new(Huge, Huge, &Device::flex(), 4).training(seed);
            batches.follow(serde_json::from_str(saved).unwrap());
            batches.data_order().shuffle
        };
        assert_eq!([7, 8].map(shuffle_of), [Shuffle::FisherYates, Shuffle::Feistel]);
    }
}
