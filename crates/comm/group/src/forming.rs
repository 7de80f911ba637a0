//! How a process joins a job, and how the members of a group find each other.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock, mpsc};
use std::time::Duration;

use burn_std::DType;
use burnring_control::{Door, Interest, Job, Resolved, Settings};
use burnring_core::{
    Backend, Bootstrap, Call, CommError, CommResult, ErrorKind, LinkCost, Rank, ReduceOp,
    Reduction, WorldSize,
};
use burnring_trace::Track;

use crate::background::Lease;
use crate::call::{Member, Site, Terms, hash};
use crate::native::Native;
use crate::node::{Node, View, WHOLE_JOB};
use crate::registry::Opener;
use crate::scope::Scope;
use crate::{BackendType, ProcessGroup};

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
        let _joining = Joining { interest: Some(settings.cancellable()), ended };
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
    pub fn from_env() -> CommResult<Self> {
        Self::with_settings(&Settings::new())
    }

    /// Joins a job, with the environment filling in what `settings` leave open.
    pub fn with_settings(settings: &Settings) -> CommResult<Self> {
        Self::join(Resolved::new(settings)?)
    }

    fn join(settings: Resolved) -> CommResult<Self> {
        if settings.join_running {
            return Self::join_running(&settings);
        }
        #[cfg(feature = "mpi")]
        let settings = introduced_by_mpi(settings)?;
        let node = Node::start(settings, Job::join)?;
        if node.settings.min_ranks.is_some() {
            let door = Door::open(&node.settings, node.job.local_address())?;
            node.keep_open(Arc::new(door));
        }
        Self::of_job(node)
    }

    pub(crate) fn of_job(node: Arc<Node>) -> CommResult<Self> {
        let (rank, size) = (node.job.rank(), node.job.world_size());
        Self::form(
            Scope::new(node, WHOLE_JOB, (0..size).collect(), rank),
            Arc::default(),
            Site::here("join"),
        )
    }

    /// Waits for the other members of `scope`, and opens its backend.
    pub(crate) fn form(scope: Arc<Scope>, lease: Arc<Lease>, site: Site) -> CommResult<Self> {
        let native = Native::new(scope.clone(), Self::dearest_link(&scope, site)?);
        let backend = match &scope.node.open_backend {
            Some(open) => Self::open_backend(open, &scope, &native)?,
            None => Box::new(native.clone()),
        };
        Ok(Self::of_member(Member::new(scope, native, backend), lease))
    }

    /// Returns once all members have theirs, so that none is left behind in its library's start-up.
    fn open_backend(
        open: &Opener<dyn Backend>,
        scope: &Arc<Scope>,
        native: &Native,
    ) -> CommResult<Box<dyn Backend>> {
        let Resolved { backend: name, connect_timeout, .. } = &scope.node.settings;
        let view = View { group: Some((scope.clone(), native.clone())), ..scope.view("backend") };
        let backend = open(Arc::new(view)).map_err(|error| match error.kind() {
            ErrorKind::RankLost => scope.fail(error),
            _ => scope.explain(
                error.context(format_args!("opening the {name} backend on rank {}", scope.rank)),
            ),
        })?;
        let mut call = Call::default();
        call.timeout = Some(*connect_timeout);
        native.barrier(&call).map(|()| backend)
    }

    /// A handle to a group that has failed before it formed. It can only be shrunk.
    pub(crate) fn broken(scope: Arc<Scope>, lease: Arc<Lease>) -> Self {
        Self::of_member(Member::provisional(scope), lease)
    }

    fn of_member(member: Member, lease: Arc<Lease>) -> Self {
        let (turnstile, offspring) = Default::default();
        Self { lease, member: Arc::new(member), turnstile, offspring, is_newcomer: false }
    }

    /// Plans depend on it, so the members find it in a passing group whose plans do not.
    fn dearest_link(scope: &Scope, site: Site) -> CommResult<LinkCost> {
        let Scope { node, members, rank, .. } = scope;
        let routes = members.iter().filter_map(|member| node.routes[*member].as_ref());
        let mut any_socket =
            [u8::from(routes.map(|route| route.cost).any(|cost| cost != LinkCost::MEMORY))];

        let passing =
            Scope::new(node.clone(), hash(&(scope.id, "forming")), members.clone(), *rank);
        let (result, _) = Member::provisional(passing).call(site, |operation| {
            operation.timeout = Some(node.settings.connect_timeout);
            let any = Reduction::new(DType::U8, ReduceOp::Max)?;
            let terms = Terms::default().detail(format!("job ranks {members:?}"));
            operation.round(&terms, |backend, call| backend.all_reduce(call, &mut any_socket, any))
        });
        result.map(|()| if any_socket == [0] { LinkCost::MEMORY } else { LinkCost::SOCKET })
    }
}

/// Otherwise MPI starts only after the ranks have met, since it would wait for one that wants no MPI.
#[cfg(feature = "mpi")]
fn introduced_by_mpi(mut settings: Resolved) -> CommResult<Resolved> {
    let Resolved { world_size, connect_timeout, .. } = settings;
    let library = crate::registry::library(&settings.backend);
    if library == Some(crate::DistributedBackend::MPI) && settings.lacks_master() {
        settings.find_master(|card| burnring_mpi::swap_cards(card, world_size, connect_timeout))?;
    }
    Ok(settings)
}

/// Stops the thread that joins a job, so that a retry finds the master port free.
struct Joining {
    interest: Option<Interest>,
    ended: mpsc::Receiver<()>,
}

impl Drop for Joining {
    fn drop(&mut self) {
        self.interest = None;
        // A thread that takes longer is past the rendezvous, and no longer holds the port.
        let _ = self.ended.recv_timeout(Duration::from_secs(1));
    }
}

impl Member {
    /// One whose plans suit any links.
    fn provisional(scope: Arc<Scope>) -> Self {
        let native = Native::new(scope.clone(), LinkCost::SOCKET);
        Self::new(scope, native.clone(), Box::new(native))
    }

    fn new(scope: Arc<Scope>, native: Native, backend: Box<dyn Backend>) -> Self {
        let recorder = scope.node.monitor.recorder.clone();
        let track = Arc::new(Track::new(recorder, scope.id, scope.members.clone()));
        let backend = Arc::new(RwLock::new(backend));
        Self { scope, native, backend, track, calls: AtomicU64::new(0), next_sender: 0.into() }
    }
}
