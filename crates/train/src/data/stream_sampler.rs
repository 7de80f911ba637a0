use std::error::Error;
use std::fmt;
use std::sync::Arc;

use burn::data::dataloader::batcher::Batcher;
use burn::tensor::Device;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use burnring_ir::TensorError;

use super::batches::{Batches, Source};
use super::deal::Deal;
use super::stream::{self, Open, Sample, Samples, Shards, StreamLoader, StreamPart};
use crate::agreement::Fact;

/// Deals out data that can only be read in order, from shards of unknown length such as files of JSON lines.
///
/// The global batches are the same at any number of ranks and workers. So a checkpoint resumes at the next
/// sample on any number of them, and an elastic job loses none.
///
/// Several shards are read side by side. Each fills its own places in every global batch, and those
/// places are dealt out to the ranks and their workers. To resume, a rank reads its open shards
/// again up to the next sample, and reads no finished shard. A shard that has changed its length
/// ends training.
///
/// ```no_run
/// # use std::{fs::File, io::{BufRead, BufReader}};
/// # use burn::{data::dataloader::batcher::Batcher, tensor::Device};
/// # use burnring_train::StreamSampler;
/// # fn train(batcher: impl Batcher<String, ()> + 'static, device: Device) {
/// let open = |shard| Ok(BufReader::new(File::open(format!("text/{shard:04}.jsonl"))?).lines());
/// let batches = StreamSampler::new(512, open, batcher, &device, 64).workers(4).training(42);
/// # }
/// ```
#[doc(alias = "IterableDataset")]
pub struct StreamSampler<B> {
    open: Open,
    batcher: stream::Batcher<B>,
    device: Device,
    workers: usize,
    interleaved: usize,
    window: usize,
    /// Its length is the number of shards.
    deal: Deal,
}

impl<B: Send + 'static> StreamSampler<B> {
    /// Has `batcher` put this rank's share of every `global_batch` samples on `device`. It involves no other rank.
    ///
    /// `open` gets a number below `shards`, and must give the same samples in the same order every time and on
    /// every rank. An error of it ends training, and one among the samples skips a step.
    pub fn new<I, E, S>(
        shards: usize,
        open: impl Fn(usize) -> Result<S, E> + Send + Sync + 'static,
        batcher: impl Batcher<I, B> + 'static,
        device: &Device,
        global_batch: usize,
    ) -> Self
    where
        I: Send + 'static,
        E: Into<Box<dyn Error + Send + Sync>>,
        S: IntoIterator<Item = Result<I, E>, IntoIter: Send + 'static>,
    {
        let cause = |error: E| TensorError::from_error(&*error.into());
        let open = Arc::new(move |shard| {
            let samples = open(shard).map_err(cause)?.into_iter().fuse();
            Ok(Box::new(samples.map(move |it| Ok(Box::new(it.map_err(cause)?) as Sample)))
                as Samples)
        });
        let own = device.clone();
        let batcher = Arc::new(move |samples: Vec<Sample>| {
            let samples = samples.into_iter().map(|it| *it.downcast().expect("`open` made it"));
            batcher.batch(samples.collect(), &own)
        });
        let (device, deal) = (device.clone(), Deal::equal(shards, global_batch));
        Self { open, batcher, device, workers: 0, interleaved: 64, window: 1024, deal }
    }

    /// Reads up to `count` shards side by side, 64 by default. The number used is the largest that divides the
    /// global batch and is no more than the shards, and each has an equal part of every batch.
    ///
    /// They are dealt out to the ranks. With fewer of them than ranks, several ranks read the same shard.
    #[must_use]
    pub fn interleave(self, count: usize) -> Self {
        Self { interleaved: count, ..self }
    }

    /// Shuffles each run of this many `samples` of a shard, 1,024 by default. Every open shard has one such run
    /// in memory. The order of the shards is always shuffled.
    #[must_use]
    pub fn shuffle_window(self, samples: usize) -> Self {
        Self { window: samples.max(1), ..self }
    }

    /// Deals this rank's open shards out to `count` threads, which read ahead. By default a sample is read when
    /// it is needed. The batcher always runs on the caller's thread.
    #[must_use]
    pub fn workers(self, count: usize) -> Self {
        Self { workers: count, ..self }
    }

    /// Like [`DistributedSampler::share`](super::DistributedSampler::share).
    #[must_use]
    pub fn share(self, parts: u32) -> Self {
        Self { deal: Deal { share: parts, ..self.deal }, ..self }
    }

    /// The batches of a training run, which has each sample once in each of its [epochs](Batches::epochs). The
    /// last batches get smaller as the shards run out. With [`steps`](Batches::steps) all are full.
    ///
    /// For example, of 100 equal shards that are read 64 at a time, the last 36 fill only 56% of
    /// each batch. So have many shards, or [interleave](Self::interleave) fewer. With `steps`, the
    /// stream starts over as often as needed. A resumed run must have the same number of epochs.
    pub fn training(&self, seed: u64) -> Batches<B> {
        Batches::new(Source::Stream(self.loader()), self.deal, seed)
    }

    /// This rank's batches when `group` goes through each sample exactly once. Ranks may have unequal numbers of
    /// them, and end after an error. Every rank must call it.
    ///
    /// # Errors
    ///
    /// If the ranks differ in their settings, or if the global batch size or every rank's share is 0.
    #[track_caller]
    pub fn evaluation(
        &self,
        group: &ProcessGroup,
    ) -> CommResult<impl Iterator<Item = Result<B, TensorError>> + use<B>> {
        let _line = crate::user_line::here().enter();
        let facts = vec![
            Fact::new("the number of shards", self.deal.len),
            Fact::new("the global batch size", self.deal.global_batch),
            Fact::new("the number of interleaved shards", self.readers()),
        ];
        let part =
            StreamPart { places: self.deal.divide(group, facts)?, seed: None, epochs: Some(1) };
        let (mut loader, mut has_failed) = (self.loader(), false);
        Ok((0..).map_while(move |batch| {
            // A shard that cannot be opened would fail for ever.
            let loaded = (!has_failed).then(|| loader.load(part.clone(), batch, 1))??;
            has_failed = loaded.is_err();
            Some(loaded.map(|mut micro_batches| micro_batches.remove(0)))
        }))
    }

    fn readers(&self) -> usize {
        let Deal { len, global_batch, .. } = self.deal;
        let most = self.interleaved.min(len).min(global_batch);
        (1..=most).rfind(|&count| global_batch.is_multiple_of(count)).unwrap_or(1)
    }

    fn loader(&self) -> StreamLoader<B> {
        let (count, open, lengths) = (self.deal.len, self.open.clone(), Default::default());
        let shards = Shards { count, open, readers: self.readers(), window: self.window, lengths };
        StreamLoader::new(
            shards,
            self.deal.global_batch,
            self.batcher.clone(),
            self.device.clone(),
            self.workers,
        )
    }
}

impl<B> fmt::Debug for StreamSampler<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StreamSampler")
            .field("shards", &self.deal.len)
            .field("global_batch", &self.deal.global_batch)
            .finish_non_exhaustive()
    }
}
