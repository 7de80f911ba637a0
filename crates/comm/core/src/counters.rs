use std::cell::Cell;

use serde::{Deserialize, Serialize};

/// What burnring has caused on behalf of one thread. A call in the background counts for the thread
/// that waits for it.
///
/// ```
/// # use burnring_core::Counters;
/// let ((), counted) = Counters::during(|| { /* Calls of a group, or a step. */ });
/// assert_eq!(counted.host_bytes, 0);
/// ```
///
/// Only GPUs that burnring opened are counted. A wait for a `Pending` that needs the GPU is one
/// blocking read. A group's first call on a CUDA card takes extra rounds.
///
/// # What a training step counts
///
/// These figures are from the simulated card, which stands in for NCCL, and from wgpu on lavapipe.
/// In data-parallel training, all that the host needs is read at once, just before the update:
///
/// | | On NCCL | On wgpu |
/// |---|---|---|
/// | `host_bytes` | 4 for each batch, 4 for the NaN check, and on rank 0 4 for the norm | Those, and the gradients once each way |
/// | `blocking_reads` | 1 | At most 2: that read, and the last bucket |
/// | `rounds` | 1 for each bucket, and 3 | Those, and 1 for each piece of a bucket |
///
/// A step that compares the ranks' copies of the weights adds 4 bytes, and on wgpu one read.
/// Running statistics in half floats add reads too.
///
/// On the simulated card, a step under any other strategy moves at most 64 bytes through the host
/// and blocks at most twice, with 2 layers as with 9. On wgpu the host carries every tensor, so a
/// model of 2 layers blocks more often:
///
/// | Strategy | Blocking reads | For |
/// |---|--:|---|
/// | ZeRO | 3 | The gradients, the step's read, and the updated rows |
/// | FSDP | 4 or 5 | Up to three for each block, and the step's read |
/// | Tensor parallelism | 9 | The collectives of each layer |
/// | Ring attention | 5 to 7 | The same |
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counters {
    /// Bytes that were copied between the host and a GPU, in either direction.
    pub host_bytes: u64,
    /// How often the thread stopped until a GPU had caught up.
    pub blocking_reads: u64,
    /// Collectives of the native backend, those that only check a call included.
    pub rounds: u64,
    /// Bytes of weights that came from other ranks, for sharded blocks or after a ZeRO update.
    pub gathered_bytes: u64,
}

thread_local!(static COUNTED: Cell<Counters> = const { Cell::new(Counters::ZERO) });

impl Counters {
    const ZERO: Self = Self { host_bytes: 0, blocking_reads: 0, rounds: 0, gathered_bytes: 0 };

    /// Runs `work`, and returns what it caused.
    pub fn during<T>(work: impl FnOnce() -> T) -> (T, Self) {
        let (result, counted) = Self::apart(work);
        counted.add();
        (result, counted)
    }

    /// For device memory: counts a copy between the host and the device.
    pub fn count_copy(bytes: usize) {
        Self { host_bytes: bytes as u64, ..Self::ZERO }.add();
    }

    /// For device memory: counts a wait for the device.
    pub fn count_blocking_read() {
        Self { blocking_reads: 1, ..Self::ZERO }.add();
    }

    #[doc(hidden)]
    #[inline]
    pub fn count_round() {
        Self { rounds: 1, ..Self::ZERO }.add();
    }

    #[doc(hidden)]
    pub fn count_gathered(bytes: usize) {
        Self { gathered_bytes: bytes as u64, ..Self::ZERO }.add();
    }

    /// Like [`during`](Self::during), for work that is not this thread's own.
    #[doc(hidden)]
    pub fn apart<T>(work: impl FnOnce() -> T) -> (T, Self) {
        let before = COUNTED.take();
        let result = work();
        (result, COUNTED.replace(before))
    }

    /// Counts these for this thread.
    #[doc(hidden)]
    #[inline]
    pub fn add(self) {
        let so_far = COUNTED.get();
        COUNTED.set(Self {
            host_bytes: so_far.host_bytes + self.host_bytes,
            blocking_reads: so_far.blocking_reads + self.blocking_reads,
            rounds: so_far.rounds + self.rounds,
            gathered_bytes: so_far.gathered_bytes + self.gathered_bytes,
        });
    }
}
