//! Writes a checkpoint while training goes on.
//!
//! The thread makes no collective call, so ranks may come and go meanwhile. The rank that commits
//! learns from the folder that the others are done, and they compare outcomes at the next save.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind, Rank, warn};
use burnring_group::ProcessGroup;

use super::draft::Draft;
use super::lock::Lock;
use super::snapshot::Shard;
use crate::verdict::verdict;

const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// How long a program that ends without waiting still looks for the other ranks' shards.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(30);

pub(super) struct Background {
    draft: Arc<Draft>,
    /// The job's numbers of the ranks that it needs.
    writers: Vec<Rank>,
    report: Receiver<CommResult<()>>,
    written: Option<CommResult<()>>,
    /// Tells the thread when to stop looking for shards.
    deadline: Sender<Instant>,
    thread: Option<JoinHandle<CommResult<()>>>,
}

impl Background {
    pub(super) fn start(
        group: &ProcessGroup,
        draft: Draft,
        shards: Vec<(Rank, Shard)>,
        lock: Option<Lock>,
    ) -> CommResult<Self> {
        let ((reporter, report), (deadline, deadlines)) = (mpsc::channel(), mpsc::channel());
        let draft = Arc::new(draft);
        let own = draft.clone();
        let work = move || {
            let _until_committed = lock;
            let written = shards.into_iter().try_for_each(|(rank, shard)| own.write(rank, &shard));
            let _ = reporter.send(written.clone());
            // The next save may be hours away.
            let failed = |error: &_| warn(format_args!("a save in the background failed: {error}"));
            written.inspect_err(failed)?;
            await_shards(&own, &deadlines);
            own.commit().inspect_err(failed)
        };
        let thread = std::thread::Builder::new().name("burnring-checkpoint".to_owned()).spawn(work);
        let thread = thread.map_err(|error| {
            CommError::new(ErrorKind::Limit, format!("cannot start a thread: {error}"))
        })?;
        let writers = group.job_ranks().to_vec();
        Ok(Self { draft, writers, report, written: None, deadline, thread: Some(thread) })
    }

    /// Waits until the save that is under way has ended on all ranks, and returns how. A rank that
    /// has none takes part too, since it may have joined later. The outer error is the group's.
    pub(super) fn finish(
        own: &mut Option<Self>,
        group: &ProcessGroup,
    ) -> CommResult<CommResult<()>> {
        let written = verdict(group, own.as_mut().map_or(Ok(()), Self::written))?;
        let mut own = own.take();
        let committed = own.as_mut().map_or(Ok(()), |own| {
            let has_all = own.writers.iter().all(|rank| group.job_ranks().contains(rank));
            // An elastic job goes on without a lost rank's shard, and its next save is whole.
            own.end(Duration::ZERO).or_else(|error| if has_all { Err(error) } else { Ok(()) })
        });
        let outcome = written.and(verdict(group, committed)?);
        if let (Some(own), Err(_)) = (own, &outcome) {
            own.draft.discard();
        }
        group.barrier()?;
        Ok(outcome.map_err(|error| error.context("the last save, in the background, failed")))
    }

    fn written(&mut self) -> CommResult<()> {
        self.written.get_or_insert_with(|| self.report.recv().unwrap_or_else(panicked)).clone()
    }

    fn end(&mut self, patience: Duration) -> CommResult<()> {
        let _ = self.written();
        let _ = self.deadline.send(Instant::now() + patience);
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(panicked))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // The thread has warned of any failure.
        let _ = self.end(PATIENCE_AT_EXIT);
    }
}

fn await_shards(draft: &Draft, deadlines: &Receiver<Instant>) {
    let (mut pause, mut deadline) = (MIN_PAUSE, None);
    while draft.lacks_shards() && deadline.is_none_or(|deadline| Instant::now() < deadline) {
        match deadlines.recv_timeout(pause) {
            Ok(given) => deadline = Some(given),
            Err(RecvTimeoutError::Timeout) => pause = MAX_PAUSE.min(2 * pause),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn panicked<T>(_: T) -> CommResult<()> {
    Err(CommError::new(ErrorKind::Backend, "the thread that writes the checkpoint panicked"))
}
