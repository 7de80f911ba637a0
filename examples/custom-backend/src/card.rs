//! A simulated accelerator. As on a GPU, commands are queued, and run in order some time later.
//!
//! This file stands for your device's driver, and implements none of burnring's traits.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use burnring::{DType, TensorData, TensorError};
use parking_lot::Mutex;

/// A device with memory of its own. Clones are the same card.
#[derive(Clone, Debug)]
pub struct Card(Arc<State>);

#[derive(Debug)]
struct State {
    queue: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    unplugged: AtomicBool,
    downloaded: AtomicUsize,
}

impl Card {
    pub(crate) fn start() -> Self {
        let (queue, commands) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        std::thread::spawn(move || commands.into_iter().for_each(|command| command()));
        Self(Arc::new(State { queue, unplugged: false.into(), downloaded: 0.into() }))
    }

    /// Copies `data` to the card.
    pub fn upload(&self, data: &TensorData) -> Array {
        let array = self.allocate(data.dtype(), data.as_bytes().len());
        array.write(0, data.as_bytes().to_vec());
        array
    }

    /// How many bytes have been copied from the card to the host.
    pub fn downloaded(&self) -> usize {
        self.0.downloaded.load(Ordering::Relaxed)
    }

    /// Makes the card fail for good.
    pub fn unplug(&self) {
        self.0.unplugged.store(true, Ordering::Relaxed);
    }

    pub(crate) fn failure(&self) -> Option<TensorError> {
        let unplugged = self.0.unplugged.load(Ordering::Relaxed);
        unplugged.then(|| TensorError::new("the card was unplugged"))
    }

    pub(crate) fn allocate(&self, dtype: DType, byte_len: usize) -> Array {
        let memory = Arc::new(Mutex::new(vec![0; byte_len]));
        Array { card: self.clone(), dtype, byte_len, memory }
    }

    /// An event for all commands so far.
    pub(crate) fn fence(&self) -> Event<()> {
        self.submit(|| ())
    }

    fn submit<T: Send + 'static>(&self, command: impl FnOnce() -> T + Send + 'static) -> Event<T> {
        let (done, outcome) = mpsc::channel();
        // If the card's thread has ended, waiting for the event says so.
        let _ = self.0.queue.send(Box::new(move || drop(done.send(command()))));
        Event { card: self.clone(), outcome }
    }
}

impl PartialEq for Card {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// The end of a command.
pub(crate) struct Event<T> {
    card: Card,
    outcome: mpsc::Receiver<T>,
}

impl<T> Event<T> {
    pub(crate) fn wait(self, timeout: Option<Duration>) -> Result<T, TensorError> {
        let outcome = self.outcome.recv_timeout(timeout.unwrap_or(Duration::MAX));
        self.card.failure().map_or(Ok(()), Err)?;
        outcome.map_err(|error| TensorError::new(format!("the card does not answer: {error}")))
    }
}

/// A flat tensor on a [`Card`]. Clones share its memory.
#[derive(Clone, Debug)]
pub struct Array {
    pub(crate) card: Card,
    pub(crate) dtype: DType,
    pub(crate) byte_len: usize,
    memory: Arc<Mutex<Vec<u8>>>,
}

impl Array {
    /// Waits for the card, and copies the array to the host.
    pub fn download(&self) -> Result<TensorData, TensorError> {
        let bytes = self.read(0..self.byte_len).wait(None)?;
        Ok(TensorData::from_bytes_vec(bytes, [self.byte_len / self.dtype.size()], self.dtype))
    }

    /// Queues a copy to the host.
    pub(crate) fn read(&self, range: Range<usize>) -> Event<Vec<u8>> {
        self.card.0.downloaded.fetch_add(range.len(), Ordering::Relaxed);
        let memory = self.memory.clone();
        self.card.submit(move || memory.lock()[range].to_vec())
    }

    /// Queues a copy from the host.
    pub(crate) fn write(&self, start: usize, bytes: Vec<u8>) {
        let memory = self.memory.clone();
        self.card.submit(move || memory.lock()[start..][..bytes.len()].copy_from_slice(&bytes));
    }

    /// Queues a copy from another array on the card.
    pub(crate) fn copy_from(&self, start: usize, source: &Self, range: Range<usize>) {
        let (to, from) = (self.memory.clone(), source.memory.clone());
        let len = range.len();
        self.card.submit(move || to.lock()[start..][..len].copy_from_slice(&from.lock()[range]));
    }

    /// The way in that only the fabric has. It does not wait for queued commands.
    pub(crate) fn in_place<T>(&self, work: impl FnOnce(&mut [u8]) -> T) -> T {
        work(&mut self.memory.lock())
    }
}
