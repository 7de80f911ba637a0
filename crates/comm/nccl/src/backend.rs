//! NCCL as a group's card backend.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use burn_std::DType;
use burnring_core::{
    Call, CardBackend, CommError, CommResult, ErrorKind, Event, Rank, ReduceOp, Work, WorldSize,
};
use burnring_cuda::{Allocation, Context, Pinned, Stream, poll};
use parking_lot::Mutex;

use crate::arithmetic::Arithmetic;
use crate::communicator::Communicator;
use crate::launch::{Launcher, SCRATCH_LEN};

/// An aborted kernel runs on without waiting for data, and hands its peers garbage. So the peers get
/// this long to hear of the failure first. At an orderly end, it lets the last bytes out.
const GRACE: Duration = Duration::from_millis(100);
/// How long a drop waits for the abort, which on a wedged card never ends.
const ABORT_LIMIT: Duration = Duration::from_secs(10);

/// The pinned word in which the stream counts the marks that it has passed.
const PASSED: usize = 0;
/// The pinned word that tells the stream to spoil its results.
const SPOILED: usize = 1;

pub(crate) struct NcclBackend {
    pub(crate) shared: Arc<Shared>,
    aborted_at: OnceLock<Instant>,
}

/// The thread that aborts holds this too, so nothing is freed under work that has not stopped.
pub(crate) struct Shared {
    pub(crate) communicator: Communicator,
    pub(crate) stream: Stream,
    pub(crate) scratch: Allocation,
    words: Pinned,
    rank: Rank,
    size: WorldSize,
    /// Held while work is put on the stream.
    queueing: Mutex<()>,
    recorded: AtomicU64,
    has_stopped: AtomicBool,
}

impl NcclBackend {
    /// One that is not connected yet.
    pub(crate) fn new(context: &'static Context, rank: Rank, size: WorldSize) -> CommResult<Self> {
        let shared = Shared {
            communicator: Communicator::new(context)?,
            stream: Stream::new(context)?,
            scratch: Allocation::new(context, SCRATCH_LEN)?,
            words: Pinned::new(context, 2 * size_of::<u32>())?,
            rank,
            size,
            queueing: Mutex::default(),
            recorded: 0.into(),
            has_stopped: false.into(),
        };
        Ok(Self { shared: Arc::new(shared), aborted_at: OnceLock::new() })
    }
}

impl Shared {
    pub(crate) fn launcher<'a>(&'a self, check: &'a dyn Fn() -> CommResult<()>) -> Launcher<'a> {
        let Self { communicator, stream, scratch, rank, size, .. } = self;
        Launcher { communicator, stream, scratch, rank: *rank, size: *size, check }
    }

    /// Nothing is put on a stream that an abort has seen stop.
    fn queue<T>(&self, work: impl FnOnce() -> CommResult<T>) -> CommResult<T> {
        let _queueing = self.queueing.lock();
        self.communicator.check_ended().and_then(|()| work())
    }

    fn stop(&self) {
        std::thread::sleep(GRACE);
        self.communicator.abort();
        drop(self.queueing.lock());
        // After an error the card runs nothing any more.
        let _ = self.stream.wait();
        self.has_stopped.store(true, Ordering::SeqCst);
    }
}

impl CardBackend for NcclBackend {
    fn name(&self) -> String {
        format!("NCCL {}", crate::version().unwrap_or_default())
    }

    fn reduces(&self, dtype: DType, op: ReduceOp) -> bool {
        Arithmetic::new(dtype, op).is_some()
    }

    fn wait_event(&self, event: &dyn Event) -> CommResult<()> {
        self.shared.queue(|| self.shared.stream.wait_event(event))
    }

    fn enqueue(&self, _: &Call, work: &Work) -> CommResult<()> {
        let shared = &*self.shared;
        let mut written: Vec<Range<u64>> = Vec::new();
        for output in work.buffers(shared.rank)[1].iter().filter(|it| it.byte_len() > 0) {
            let end = output.address() + output.byte_len() as u64;
            match written.last_mut().filter(|last| last.end == output.address()) {
                Some(last) => last.end = end,
                None => written.push(output.address()..end),
            }
        }
        // SAFETY: Only the group has this backend. It lays out the work, and holds the buffers until the
        // stream has passed them. The word lives as long as the stream has work.
        shared.queue(|| unsafe {
            // The group's watchdog ends a launch that takes too long.
            shared.launcher(&|| Ok(())).enqueue(work)?;
            written
                .into_iter()
                .try_for_each(|it| shared.stream.spoil_if(shared.words.word(SPOILED), it))
        })
    }

    fn record(&self) -> CommResult<Arc<dyn Event>> {
        let Shared { stream, words, recorded, .. } = &*self.shared;
        self.shared.queue(|| {
            let count = recorded.fetch_add(1, Ordering::SeqCst) + 1;
            // SAFETY: The word lives as long as the stream has work.
            unsafe { stream.write(words.word(PASSED), count as u32) }?;
            stream.record()
        })
    }

    fn finished(&self) -> u64 {
        let Shared { words, recorded, has_stopped, .. } = &*self.shared;
        if has_stopped.load(Ordering::SeqCst) {
            return u64::MAX;
        }
        // The word has only the low half of the count.
        let (passed, recorded) =
            (words.word(PASSED).load(Ordering::SeqCst), recorded.load(Ordering::SeqCst));
        recorded - u64::from((recorded as u32).wrapping_sub(passed))
    }

    fn check(&self) -> CommResult<()> {
        self.shared.communicator.is_ready("NCCL's work").map(drop)
    }

    fn abort(&self, cause: &CommError) {
        self.aborted_at.get_or_init(|| {
            let shared = self.shared.clone();
            shared.words.word(SPOILED).store(1, Ordering::SeqCst);
            shared.communicator.ended.get_or_init(|| cause.clone());
            let thread = std::thread::Builder::new().name("burnring-abort".into());
            if thread.spawn(move || shared.stop()).is_err() {
                // The work goes on, so nothing of it may be freed.
                std::mem::forget(self.shared.clone());
            }
            Instant::now()
        });
    }
}

/// `ncclCommDestroy` would wait for the other ranks of the host to call it too.
impl Drop for NcclBackend {
    fn drop(&mut self) {
        self.abort(&CommError::new(ErrorKind::Aborted, "the group has been dropped"));
        let left = self.aborted_at.get().map(|start| ABORT_LIMIT.saturating_sub(start.elapsed()));
        // The group has warned of a card that does not stop.
        let _ = poll("the abort", left, || Ok(Arc::strong_count(&self.shared) == 1));
    }
}
