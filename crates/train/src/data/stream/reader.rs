//! One reader's way through its shards. Saved positions rest on it, so it may never change.

use std::any::Any;
use std::sync::Arc;

use burnring_ir::TensorError;

use super::ShardLengths;
use crate::data::shuffle::{Shuffle, hash};

/// The operation of an error that is about a whole shard. No reader gets past such a shard.
pub(crate) const READING_A_SHARD: &str = "reading a stream";

/// Only the program's own closures know its type.
pub(crate) type Sample = Box<dyn Any + Send>;
pub(crate) type Samples = Box<dyn Iterator<Item = Result<Sample, TensorError>> + Send>;
pub(crate) type Open = Arc<dyn Fn(usize) -> Result<Samples, TensorError> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Shards {
    pub(crate) count: usize,
    pub(crate) open: Open,
    pub(crate) readers: usize,
    /// How many samples that follow each other are shuffled together. It is at least 1.
    pub(crate) window: usize,
    pub(crate) lengths: ShardLengths,
}

pub(super) struct Reader {
    shards: Shards,
    /// With none, nothing is shuffled.
    seed: Option<u64>,
    epochs: Option<u64>,
    /// The place of its shard in the lists of all epochs, end to end.
    turn: u64,
    /// How many samples its earlier shards had.
    passed: u64,
    open: Option<OpenShard>,
}

struct OpenShard {
    rest: Samples,
    /// How many samples have been taken from `rest`. The last of them are in `window`.
    read: u64,
    window: Vec<Option<Result<Sample, TensorError>>>,
}

impl Reader {
    pub(super) fn new(
        shards: Shards,
        index: usize,
        seed: Option<u64>,
        epochs: Option<u64>,
    ) -> Self {
        Self { shards, seed, epochs, turn: index as u64, passed: 0, open: None }
    }

    /// This reader's sample of this `number`, unless it has fewer. The numbers must rise from call to call.
    pub(super) fn sample(&mut self, number: u64) -> Option<Result<Sample, TensorError>> {
        loop {
            let (shard, offset) = (self.shard()?, number - self.passed);
            if let Some(len) = self.shards.lengths.get(shard).filter(|&len| len <= offset) {
                if len == 0 && self.shards.lengths.are_all_zero(self.shards.count) {
                    return None;
                }
                (self.passed, self.open) = (self.passed + len, None);
                self.turn += self.shards.readers as u64;
            } else {
                let named = |cause| TensorError::new(format!("shard {shard}: {cause}"));
                match self.read(shard, offset) {
                    Ok(None) => {}
                    Ok(Some(sample)) => return Some(sample.map_err(named)),
                    Err(cause) => return Some(Err(named(cause).in_operation(READING_A_SHARD))),
                }
            }
        }
    }

    fn shard(&self) -> Option<usize> {
        let count = self.shards.count;
        let epoch = self.turn.checked_div(count as u64)?;
        let mut shard = [(self.turn % count as u64) as usize];
        self.seed.inspect(|&seed| Shuffle::Feistel.look_up(count, hash(epoch, seed), &mut shard));
        self.epochs.is_none_or(|epochs| epoch < epochs).then_some(shard[0])
    }

    /// Returns `None` if `shard` ends before `offset`, and then its length is known. The outer error is the shard's.
    fn read(
        &mut self,
        shard: usize,
        offset: u64,
    ) -> Result<Option<Result<Sample, TensorError>>, TensorError> {
        let mut open = match self.open.take() {
            Some(open) => open,
            None => OpenShard { rest: (self.shards.open)(shard)?, read: 0, window: Vec::new() },
        };
        let size = if self.seed.is_some() { self.shards.window } else { 1 };
        let start = offset - offset % size as u64;
        if open.read <= start {
            open.read += open.rest.by_ref().take((start - open.read) as usize).count() as u64;
            let name = |(sample, at): (Result<_, _>, u64)| {
                Some(sample.map_err(|cause| TensorError::new(format!("sample {at}: {cause}"))))
            };
            open.window = open.rest.by_ref().take(size).zip(start..).map(name).collect();
            open.read += open.window.len() as u64;
            if open.window.len() < size {
                let (len, known) = (open.read, self.shards.lengths.note(shard, open.read));
                if len != known {
                    return Err(TensorError::new(format!(
                        "it had {known} samples, and now has {len}"
                    )));
                }
            }
            let key = hash(start, hash(self.turn, self.seed.unwrap_or(0)));
            for last in 1..open.window.len() {
                open.window.swap(last, (hash(last as u64, key) % (last as u64 + 1)) as usize);
            }
        }
        let sample = self.open.insert(open).window.get_mut((offset - start) as usize);
        Ok(sample.map(|it| it.take().expect("no number is asked for twice")))
    }
}
