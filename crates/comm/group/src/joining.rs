//! How a process joins a job.

use std::fmt;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use burnring_control::{CancelOnDrop, Job, JoinListener, Resolved, Settings};
use burnring_core::{Bootstrap, CommError, CommResult, ErrorKind, Rank, WorldSize, inform};

use crate::node::Node;
use crate::{BackendType, DistributedBackend, ProcessGroup};

impl ProcessGroup {
    /// Joins a job of `world_size` ranks, which meet at rank 0's `master_addr` and `master_port`.
    ///
    /// The other [`Settings`] come from the environment. Any executor can run the future, and
    /// dropping it gives up the wait and frees the port.
    pub async fn new(
        backend_type: BackendType,
        rank: Rank,
        world_size: WorldSize,
        master_addr: &str,
        master_port: u16,
    ) -> CommResult<Self> {
        let settings = Settings::new().rank(rank).world_size(world_size);
        let mut settings = settings.master_addr(master_addr).master_port(master_port);
        if backend_type != BackendType::Custom {
            settings = settings.backend(backend_type);
        } else if BackendType::named(&Resolved::new(&settings)?.backend) != backend_type {
            let message =
                "BackendType::Custom needs a registered backend's name in BURNRING_BACKEND";
            return Err(CommError::new(ErrorKind::InvalidSetting, message));
        }
        let (sender, receiver) = tokio::sync::oneshot::channel();
        let (mut settings, (running, ended)) = (Resolved::new(&settings)?, mpsc::channel());
        let _joining = Joining { cancel: Some(settings.cancellable()), ended };
        let join = move || {
            let outcome = Self::join(settings);
            drop(running);
            drop(sender.send(outcome));
        };
        let failed = |cause: &dyn fmt::Display| {
            CommError::new(
                ErrorKind::Startup,
                format!("the thread that joins the job failed: {cause}"),
            )
        };
        std::thread::Builder::new()
            .name("burnring-join".into())
            .spawn(join)
            .map_err(|error| failed(&error))?;
        receiver.await.map_err(|_| failed(&"it panicked"))?
    }

    /// Joins the job that a launcher describes in the environment. With no launcher, this process is
    /// a group of one. With `BURNRING_JOIN=1` it waits until a running job [grows](Self::grow).
    #[track_caller]
    pub fn from_env() -> CommResult<Self> {
        Self::with_settings(&Settings::new())
    }

    /// Joins a job, with the environment filling in what `settings` leave open.
    #[track_caller]
    pub fn with_settings(settings: &Settings) -> CommResult<Self> {
        Self::join(Resolved::new(settings)?)
    }

    #[track_caller]
    fn join(settings: Resolved) -> CommResult<Self> {
        crate::payload::readers::TIMEOUT.set(settings.timeout);
        if settings.join_running {
            return Self::join_running(&settings);
        }
        #[cfg(feature = "mpi")]
        let settings = introduced_by_mpi(settings)?;
        let node = Node::start(settings, Job::join)?;
        if node.settings.min_ranks.is_some() {
            let join_listener = JoinListener::open(&node.settings, node.job.local_address())?;
            node.keep_open(Arc::new(join_listener));
        }
        if let Some(library @ (DistributedBackend::MPI | DistributedBackend::Gloo)) =
            crate::registry::library(&node.settings.backend)
            && node.job.rank() == 0
            && let Some(caveat) = node.in_the_clear()
        {
            inform(format_args!("collectives go through {library}{caveat}"));
        }
        Self::of_job(node)
    }
}

/// Otherwise MPI starts only after the ranks have met, since it would wait for one that wants no MPI.
#[cfg(feature = "mpi")]
fn introduced_by_mpi(mut settings: Resolved) -> CommResult<Resolved> {
    let Resolved { world_size, connect_timeout, .. } = settings;
    let library = crate::registry::library(&settings.backend);
    if library == Some(DistributedBackend::MPI) && settings.lacks_master() {
        settings.find_master(|card| burnring_mpi::swap_cards(card, world_size, connect_timeout))?;
    }
    Ok(settings)
}

/// Stops the thread that joins a job, so that a retry finds the master port free.
struct Joining {
    cancel: Option<CancelOnDrop>,
    ended: mpsc::Receiver<()>,
}

impl Drop for Joining {
    fn drop(&mut self) {
        self.cancel = None;
        // A thread that takes longer is past the rendezvous, and no longer holds the port.
        let _ = self.ended.recv_timeout(Duration::from_secs(1));
    }
}
