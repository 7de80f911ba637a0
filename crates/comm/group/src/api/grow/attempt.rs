use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use burnring_control::{CancelOnDrop, Invitation, Job, Reception, Resolved};
use burnring_core::{CommError, CommResult, ErrorKind};

use crate::ProcessGroup;
use crate::node::Node;

/// What a newcomer that freezes at the worst moment costs, with `PATIENCE_PER_RANK` on top.
const PATIENCE: Duration = Duration::from_secs(5);
const PATIENCE_PER_RANK: Duration = Duration::from_millis(50);

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// One process's part in forming a generation.
///
/// It runs on a thread of its own, so that it can be given up at once whatever it is waiting for.
/// The thread then ends, at the latest by its own timeouts, and drops what it has made.
pub(super) struct Attempt {
    outcome: Receiver<CommResult<ProcessGroup>>,
    patience: Duration,
    _cancel: CancelOnDrop,
}

impl Attempt {
    pub(super) fn begin(
        mut settings: Resolved,
        Invitation { place, rank, world_size, min_ranks }: Invitation,
        reception: Option<Reception>,
    ) -> CommResult<Self> {
        (settings.rank, settings.world_size, settings.min_ranks) = (rank, world_size, min_ranks);
        let meeting = PATIENCE + PATIENCE_PER_RANK * world_size as u32;
        // Nothing is known of how long another library takes to start.
        let patience =
            if settings.backend == "native" { meeting } else { settings.connect_timeout };
        let _cancel = settings.cancellable();
        let (report, outcome) = mpsc::channel();
        let form = move || {
            let node = Node::start(settings, |settings, observer| {
                Job::meet_at(place, reception, meeting, settings, observer)
            });
            drop(report.send(node.and_then(ProcessGroup::of_job)));
        };
        match std::thread::Builder::new().name("burnring-grow".to_owned()).spawn(form) {
            Ok(_) => Ok(Self { outcome, patience, _cancel }),
            Err(error) => Err(failed(format!("cannot start a thread: {error}"))),
        }
    }

    /// Waits for the new group, for as long as `check` passes.
    pub(super) fn finish(self, check: impl Fn() -> CommResult<()>) -> CommResult<ProcessGroup> {
        let (start, patience) = (Instant::now(), self.patience);
        while start.elapsed() < patience {
            match self.outcome.recv_timeout(POLL_INTERVAL) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => check()?,
                Err(RecvTimeoutError::Disconnected) => return Err(failed("connecting panicked")),
            }
        }
        Err(failed(format!(
            "members and newcomers did not connect within {patience:?}; look for a stopped process \
             or a firewall between the hosts"
        )))
    }
}

pub(super) fn failed(message: impl std::fmt::Display) -> CommError {
    CommError::new(ErrorKind::Startup, message)
}
