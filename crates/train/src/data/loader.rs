//! Loads batches ahead of their use, in order.
//!
//! Burn's loader will not do: it cannot start in the middle of an epoch, and its workers yield
//! batches as they become ready, so that no position says which samples have been used.

use std::collections::VecDeque;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use burn::data::dataset::DatasetError;
use burn::tensor::Device;
use burnring_core::warn;

use super::deal::micro_batches;
use super::order::Order;
use crate::random::{seed_batcher, watch_draws};

/// Makes a batch of the samples with these indices.
pub(super) type Load<B> = Arc<dyn Fn(Vec<usize>) -> Result<B, DatasetError> + Send + Sync>;

/// The indices of the samples in each micro-batch of a batch.
type Samples = Vec<Vec<usize>>;

type Loaded<B> = Result<Vec<B>, DatasetError>;

pub(super) struct Loader<B> {
    load: Load<B>,
    pub(super) device: Device,
    workers: usize,
    /// Whether a batch has shown that the batcher leaves the device's generator alone.
    may_load_ahead: bool,
    ahead: VecDeque<(Samples, JoinHandle<Loaded<B>>)>,
}

impl<B: Send + 'static> Loader<B> {
    pub(super) fn new(load: Load<B>, device: Device, workers: usize) -> Self {
        Self { load, device, workers, may_load_ahead: false, ahead: VecDeque::new() }
    }

    /// Returns one batch of `order` as up to `count` micro-batches, and starts on those after it.
    pub(super) fn load(&mut self, order: &mut Order, batch: usize, count: usize) -> Loaded<B> {
        let samples_of = |order: &mut Order, batch| {
            Samples::from_iter(micro_batches(order.samples(order.numbers_in(batch)), count))
        };
        let samples = samples_of(order, batch);
        seed_batcher(&self.device);
        let first = (self.workers > 0 && !self.may_load_ahead).then(|| self.try_out(&samples));
        let first = first.flatten().transpose()?;
        let started = self.ahead.pop_front().filter(|(started, _)| *started == samples);
        if started.is_none() {
            self.ahead.clear();
        }
        order.release(order.numbers_in(batch));
        for later in (batch + 1..order.batches()).take(self.workers).skip(self.ahead.len()) {
            let samples = samples_of(order, later);
            let (load, own) = (self.load.clone(), samples.clone());
            let thread = thread::Builder::new().name("burnring-load".to_owned());
            // With no thread to be had, the batch is loaded when its turn comes.
            let Ok(thread) = thread.spawn(move || load_all(&load, own)) else { break };
            self.ahead.push_back((samples, thread));
        }
        match started {
            Some((_, thread)) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            None => first.map_or_else(|| load_all(&self.load, samples), Ok),
        }
    }

    /// Loads a batch with no worker running. If that draws random numbers, it gives up the batch and
    /// the workers, whose draws would fall among each other's and the model's in any order.
    fn try_out(&mut self, samples: &Samples) -> Option<Loaded<B>> {
        let (batch, has_drawn) =
            watch_draws(&self.device, || load_all(&self.load, samples.clone()));
        if has_drawn {
            warn(format_args!(
                "the batcher draws random numbers from the device, so it runs without workers"
            ));
            self.workers = 0;
            return None;
        }
        self.may_load_ahead = batch.is_ok();
        Some(batch)
    }
}

fn load_all<B>(load: &Load<B>, samples: Samples) -> Loaded<B> {
    samples.into_iter().map(&**load).collect()
}
