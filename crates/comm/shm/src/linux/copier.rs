//! Copies bytes into a ring, through the writer's cache or past it.
//!
//! A ring's lines were last in the reader's cache. If the two cores share no cache, as across
//! chiplets or sockets, fetching each line back costs more than sending the bytes through main memory.
//! If they do share one, it costs far less. Ranks move between cores, and a virtual machine does not
//! say where its cores are, so a link now and then times both ways. Both deliver the same bytes.

use std::time::Instant;

use burnring_core::copy;

use super::ring_len::MAX_RING_LEN;

/// For shorter copies, the latency of main memory outweighs any gain.
pub(super) const MIN_STREAMED_LEN: usize = 4 << 10;
const BYTES_BEFORE_TRIALS: usize = 2 * MAX_RING_LEN;
const BYTES_BETWEEN_TRIALS: usize = 8 << 20;
/// How often a trial times each way. The fastest counts, since interrupts only ever add time.
const SAMPLES: usize = 4;
/// Streaming must win clearly. The writer does not see that its bytes are dearer to read, and after it a
/// cached copy is slower than it would be from then on.
const MARGIN: f32 = 2.0;

pub(super) struct Copier {
    way: Way,
    bytes_until_trial: usize,
    /// Nanoseconds for each byte, in the trial that is under way.
    samples: Vec<f32>,
    /// The least that streaming has ever taken for each byte.
    best_streamed: Option<f32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Cached,
    Streamed,
}

impl Copier {
    pub(super) fn new() -> Self {
        let samples = Vec::with_capacity(2 * SAMPLES);
        Self {
            way: Way::Cached,
            bytes_until_trial: BYTES_BEFORE_TRIALS,
            samples,
            best_streamed: None,
        }
    }

    #[inline]
    pub(super) fn copy(&mut self, into: &mut [u8], from: &[u8]) {
        if from.len() < MIN_STREAMED_LEN || !copy::CAN_STREAM {
            copy::cached(into, from);
        } else if self.bytes_until_trial > 0 {
            self.count(from.len());
            self.way.copy(into, from);
        } else {
            let start = Instant::now();
            self.way_on_trial().copy(into, from);
            self.record(start.elapsed().as_nanos() as f32 / from.len() as f32);
        }
    }

    /// Whether to let the peer read bytes where they lie. Between distant cores that is no gain: the
    /// lender has to fetch the lines back when it next writes them. And a trial is fair only once the
    /// reader has been through the whole ring.
    pub(super) fn favours_loans(&self) -> bool {
        !copy::CAN_STREAM || (self.way == Way::Cached && self.bytes_until_trial > MAX_RING_LEN)
    }

    /// Counts bytes toward the next trial.
    pub(super) fn count(&mut self, len: usize) {
        self.bytes_until_trial = self.bytes_until_trial.saturating_sub(len);
    }

    fn way_on_trial(&self) -> Way {
        if self.samples.len() < SAMPLES { Way::Cached } else { Way::Streamed }
    }

    fn record(&mut self, sample: f32) {
        self.samples.push(sample);
        let fastest = |times: &[f32; SAMPLES]| times.iter().copied().fold(f32::MAX, f32::min);
        let wins = |streamed: f32, cached| streamed * MARGIN < fastest(cached);
        self.way = match self.samples.as_chunks() {
            // Streaming costs about the same wherever the cores are, and trying it in vain is dear.
            ([cached], []) if self.best_streamed.is_some_and(|best| !wins(best, cached)) => {
                Way::Cached
            }
            ([cached, streamed], []) => {
                let streamed = fastest(streamed);
                self.best_streamed = Some(streamed.min(self.best_streamed.unwrap_or(streamed)));
                if wins(streamed, cached) { Way::Streamed } else { Way::Cached }
            }
            _ => return,
        };
        self.bytes_until_trial = BYTES_BETWEEN_TRIALS;
        self.samples.clear();
    }
}

impl Way {
    fn copy(self, into: &mut [u8], from: &[u8]) {
        match self {
            Self::Cached => copy::cached(into, from),
            Self::Streamed => copy::streamed(into, from),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_streams_only_while_that_clearly_wins() {
        let mut copier = Copier::new();
        for (cached, streamed, expected) in [
            ([1.6, 1.6, 1.6, 1.6], &[1.0, 1.0, 1.0, 1.0][..], Way::Cached),
            ([3.0, 3.1, 2.9, 3.0], &[1.0, 90.0, 1.1, 1.0], Way::Streamed),
            ([3.0, 3.1, 2.9, 3.0], &[2.5, 2.5, 2.5, 2.5], Way::Cached),
            ([3.0, 3.1, 2.9, 3.0], &[1.0, 1.0, 1.0, 1.0], Way::Streamed),
            ([0.5, 90.0, 90.0, 0.5], &[], Way::Cached),
        ] {
            copier.count(BYTES_BETWEEN_TRIALS);
            for (way, samples) in [(Way::Cached, &cached[..]), (Way::Streamed, streamed)] {
                for &sample in samples {
                    assert_eq!(copier.way_on_trial(), way);
                    copier.record(sample);
                }
            }
            assert_eq!((copier.way, copier.samples.len()), (expected, 0));
        }
    }
}
