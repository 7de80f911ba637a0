//! Writes a checkpoint while training goes on.
//!
//! The thread makes no collective call, so ranks may come and go meanwhile. The rank that commits
//! learns from the folder that the others are done, and they compare outcomes at the next save.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind, Rank, warn};
use burnring_group::ProcessGroup;

use super::draft::{Draft, tidy};
use crate::outcome::verdict;
use crate::replica::UnderWay;
use crate::state_dict::snapshot::Shard;

const MIN_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Background {
    /// The job's numbers of the ranks that it needs.
    writers: Vec<Rank>,
    report: Receiver<CommResult<()>>,
    written: Option<CommResult<()>>,
    /// Tells the thread when to stop looking for shards.
    deadline: Sender<Instant>,
    /// How long a program that ends without waiting still looks for the shards of living ranks.
    patience_at_exit: Duration,
    thread: Option<JoinHandle<CommResult<()>>>,
}

impl Background {
    pub(super) fn start(
        group: &ProcessGroup,
        draft: Draft,
        shards: Vec<(usize, Shard)>,
        under_way: UnderWay,
    ) -> CommResult<Self> {
        let ((reporter, report), (deadline, deadlines)) = (mpsc::channel(), mpsc::channel());
        let (writers, patience_at_exit) = (group.job_ranks().to_vec(), group.timeout());
        // With this handle, a rank does not leave the job before its shard is written.
        let group = group.clone();
        let work = move || {
            let _under_way = under_way;
            let written = shards.into_iter().try_for_each(|(at, shard)| draft.write(at, &shard));
            if written.is_err() {
                // This also tells rank 0 not to wait.
                tidy(draft.marker.discard());
            }
            let _ = reporter.send(written.clone());
            // The next save may be hours away.
            let failed = |error: &_| warn(format_args!("a save in the background failed: {error}"));
            written.inspect_err(failed)?;
            if await_shards(&draft, &group, &deadlines) {
                draft.commit().inspect_err(failed)?;
            }
            Ok(())
        };
        let thread = std::thread::Builder::new().name("burnring-checkpoint".to_owned()).spawn(work);
        let thread = thread.map_err(|error| {
            CommError::new(ErrorKind::Limit, format!("cannot start a thread: {error}"))
        })?;
        let thread = Some(thread);
        Ok(Self { writers, report, written: None, deadline, patience_at_exit, thread })
    }

    /// Waits until the save that is under way has ended on all ranks, and returns how. A rank that
    /// has none takes part too, since it may have joined later. The outer error is the group's.
    pub(super) fn finish(
        own: &mut Option<Self>,
        group: &ProcessGroup,
    ) -> CommResult<CommResult<()>> {
        let written = verdict(group, own.as_mut().map_or(Ok(()), Self::written))?;
        let committed = own.take().map_or(Ok(()), |mut own| {
            let has_all = own.writers.iter().all(|rank| group.job_ranks().contains(rank));
            // An elastic job goes on without a lost rank's shard, and its next save is whole.
            own.end(Duration::ZERO).or_else(|error| if has_all { Err(error) } else { Ok(()) })
        });
        let outcome = written.and(verdict(group, committed)?);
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
        let _ = self.end(self.patience_at_exit);
    }
}

/// Waits for the other ranks' shards, and says whether to try to commit. The loss of a rank is no
/// error here, since the job's next call meets it.
fn await_shards(draft: &Draft, group: &ProcessGroup, deadlines: &Receiver<Instant>) -> bool {
    let (mut pause, mut deadline) = (MIN_PAUSE, None);
    loop {
        // In this order, or a rank could finish and leave between the two looks.
        let (gone, awaited) = (group.departed_ranks(), draft.awaited_shards());
        if let Some(rank) = gone.iter().find(|rank| awaited.contains(rank)) {
            warn(format_args!("a save in the background is dropped, since rank {rank} has gone"));
            return false;
        } else if awaited.is_empty() || deadline.is_some_and(|end| Instant::now() >= end) {
            return true;
        }
        match deadlines.recv_timeout(pause) {
            Ok(given) => deadline = Some(given),
            Err(RecvTimeoutError::Timeout) => pause = MAX_PAUSE.min(2 * pause),
            Err(RecvTimeoutError::Disconnected) => return true,
        }
    }
}

fn panicked<T>(_: T) -> CommResult<()> {
    Err(CommError::new(ErrorKind::Backend, "the thread that writes the checkpoint panicked"))
}
