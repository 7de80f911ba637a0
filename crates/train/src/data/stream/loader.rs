//! Makes batches of the readers that fill one rank's places.

use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::mpsc::sync_channel;
use std::thread;

use burn::tensor::Device;
use burnring_ir::TensorError;
use parking_lot::Mutex;

use super::ShardLengths;
use super::reader::{Reader, Sample, Shards};
use crate::data::data_order::StreamOrder;
use crate::data::deal::micro_batches;
use crate::random::seed_batcher;

/// How many batches' samples a worker has ready.
const READ_AHEAD: usize = 2;

pub(crate) type Batcher<B> = Arc<dyn Fn(Vec<Sample>) -> B + Send + Sync>;

/// What some readers have for each batch in turn, without end.
type Feed = Box<dyn Iterator<Item = Result<Vec<Sample>, TensorError>> + Send>;

pub(crate) struct StreamLoader<B> {
    shards: Shards,
    /// How many places of a global batch each reader fills.
    quota: usize,
    batcher: Batcher<B>,
    pub(crate) device: Device,
    workers: usize,
    /// The lock only keeps the loader `Sync`.
    reading: Mutex<Option<Reading>>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct StreamPart {
    pub(crate) places: Range<usize>,
    /// With none, nothing is shuffled.
    pub(crate) seed: Option<u64>,
    pub(crate) epochs: Option<u64>,
}

struct Reading {
    part: StreamPart,
    next_batch: u64,
    feeds: Vec<Feed>,
}

impl<B> StreamLoader<B> {
    pub(crate) fn new(
        shards: Shards,
        global_batch: usize,
        batcher: Batcher<B>,
        device: Device,
        workers: usize,
    ) -> Self {
        let quota = global_batch / shards.readers;
        Self { shards, quota, batcher, device, workers, reading: Mutex::default() }
    }

    pub(crate) fn order(&self, epochs: Option<u64>) -> StreamOrder {
        let Shards { readers, window, .. } = self.shards;
        StreamOrder { readers: readers as u64, shuffle_window: window as u64, epochs }
    }

    pub(crate) fn lengths(&self) -> ShardLengths {
        self.shards.lengths.clone()
    }

    /// Returns `part` of a global `batch` as up to `count` micro-batches, unless its readers have run out.
    pub(crate) fn load(
        &mut self,
        part: StreamPart,
        batch: u64,
        count: usize,
    ) -> Option<Result<Vec<B>, TensorError>> {
        let samples = match self.samples(part, batch) {
            Ok(samples) if samples.is_empty() => return None,
            samples => samples,
        };
        seed_batcher(&self.device);
        Some(samples.map(|samples| micro_batches(samples, count).map(&*self.batcher).collect()))
    }

    fn samples(&mut self, part: StreamPart, batch: u64) -> Result<Vec<Sample>, TensorError> {
        let reading = self.reading.get_mut().take();
        let mut reading = match reading.filter(|it| it.part == part && it.next_batch == batch) {
            Some(reading) => reading,
            None => Reading { feeds: self.feeds(&part, batch)?, part, next_batch: batch },
        };
        // Each feed moves on, also if another has failed.
        let all = Vec::from_iter(reading.feeds.iter_mut().filter_map(Iterator::next));
        *self.reading.get_mut() = Some(Reading { next_batch: batch + 1, ..reading });
        Ok(all.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
    }

    fn feeds(&self, part: &StreamPart, first_batch: u64) -> Result<Vec<Feed>, TensorError> {
        let (StreamPart { places, seed, epochs }, quota) = (part.clone(), self.quota);
        // A reader whose places lie on two ranks runs on both.
        let reader = |index: usize| {
            let own = |place: usize| {
                (place.clamp(index * quota, (index + 1) * quota) - index * quota) as u64
            };
            (
                Reader::new(self.shards.clone(), index, seed, epochs),
                own(places.start)..own(places.end),
            )
        };
        let readers = (places.start / quota..places.end.div_ceil(quota)).map(reader).collect();
        let feed = |mut readers: Vec<(Reader, Range<u64>)>| {
            let feed = Box::new((first_batch..).map(move |batch| {
                let samples = readers.iter_mut().flat_map(|(reader, own)| {
                    own.clone().map_while(move |place| reader.sample(batch * quota as u64 + place))
                });
                samples.collect()
            }));
            if self.workers == 0 { Ok(feed as Feed) } else { on_thread(feed) }
        };
        micro_batches(readers, self.workers.max(1)).map(feed).collect()
    }
}

/// The thread ends once the returned feed is dropped.
fn on_thread(mut feed: Feed) -> Result<Feed, TensorError> {
    let (sender, receiver) = sync_channel(READ_AHEAD);
    let work = move || feed.try_for_each(|samples| sender.send(samples).ok());
    let thread = thread::Builder::new().name("burnring-load".to_owned()).spawn(work);
    let mut thread =
        Some(thread.map_err(|it| TensorError::new(format!("cannot start a worker: {it}")))?);
    let panicked = move || thread.take()?.join().err().map(|panic| resume_unwind(panic));
    Ok(Box::new(receiver.into_iter().chain(std::iter::from_fn(panicked))))
}
