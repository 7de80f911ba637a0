use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock, mpsc};
use std::time::Duration;

use burnring_control::{Door, Interest, Job, Resolved, Settings};
use burnring_core::{
    Backend, Bootstrap, CommError, CommResult, ErrorKind, LinkCost, Rank, Store, WorldSize,
};
use burnring_trace::{Flight, Track};

use crate::BackendType;
use crate::api::Offspring;
use crate::background::{Lease, Pending, Turnstile, catching};
use crate::call::{Member, Operation, Site, Terms, brief, hash};
use crate::native::Native;
use crate::node::{Node, WHOLE_JOB};
use crate::scope::Scope;

/// The ranks of a job, or some of them, and the collectives between them.
///
/// All members make the same collective calls in the same order. If they do not, each gets an error
/// that shows the calls, and the group stays usable. Threads that call independently of each other
/// need a group each: see [`duplicate`](Self::duplicate).
///
/// A clone is another handle to the same group. The process leaves the job when its last handle to
/// any of the job's groups is dropped.
#[derive(Clone)]
pub struct ProcessGroup {
    // First, so that calls in the background finish while the handle still holds the node.
    pub(crate) lease: Arc<Lease>,
    pub(crate) member: Arc<Member>,
    pub(crate) turnstile: Arc<Turnstile>,
    pub(crate) offspring: Arc<Offspring>,
    pub(crate) is_newcomer: bool,
}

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
            Some(open) => open(Arc::new(scope.view("backend"))).map_err(|error| {
                let (name, rank) = (&scope.node.settings.backend, scope.rank);
                scope.fail(error.context(format_args!("opening the {name} backend on rank {rank}")))
            })?,
            None => Box::new(native.clone()),
        };
        let member = Arc::new(Member::new(scope, native, backend));
        Ok(Self {
            lease,
            member,
            turnstile: Arc::default(),
            offspring: Arc::default(),
            is_newcomer: false,
        })
    }

    /// A handle to a group that has failed before it formed. It can only be shrunk.
    pub(crate) fn broken(scope: Arc<Scope>, lease: Arc<Lease>) -> Self {
        let native = Native::new(scope.clone(), LinkCost::SOCKET);
        let member = Arc::new(Member::new(scope, native.clone(), Box::new(native)));
        Self {
            lease,
            member,
            turnstile: Arc::default(),
            offspring: Arc::default(),
            is_newcomer: false,
        }
    }

    /// Plans depend on it, so the members find it in a passing group whose plans do not.
    fn dearest_link(scope: &Scope, site: Site) -> CommResult<LinkCost> {
        let Scope { node, members, rank, .. } = scope;
        let routes = members.iter().filter_map(|member| node.routes[*member].as_ref());
        let mut any_socket =
            [u8::from(routes.map(|route| route.cost).any(|cost| cost != LinkCost::MEMORY))];

        let passing =
            Scope::new(node.clone(), hash(&(scope.id, "forming")), members.clone(), *rank);
        let native = Native::new(passing.clone(), LinkCost::SOCKET);
        let (result, _) =
            Member::new(passing, native.clone(), Box::new(native)).call(site, |operation| {
                operation.timeout = Some(node.settings.connect_timeout);
                let any = burnring_core::Reduction::new(
                    burn_std::DType::U8,
                    burnring_core::ReduceOp::Max,
                )?;
                let terms = Terms::default().detail(format!("job ranks {members:?}"));
                operation
                    .round(&terms, |backend, call| backend.all_reduce(call, &mut any_socket, any))
            });
        result.map(|()| if any_socket == [0] { LinkCost::MEMORY } else { LinkCost::SOCKET })
    }

    /// This process's number in the group, from 0.
    pub fn rank(&self) -> Rank {
        self.member.scope.rank
    }

    /// The number of ranks in the group.
    pub fn world_size(&self) -> WorldSize {
        self.member.scope.members.len()
    }

    /// This process's number among the job's ranks on its host, the same in every subgroup. Use it to
    /// pick a GPU.
    pub fn local_rank(&self) -> usize {
        self.node().local_rank
    }

    /// The number of the job's ranks on this host.
    pub fn local_world_size(&self) -> usize {
        self.node().neighbours().count()
    }

    /// For each rank of the group, its rank in the whole job.
    pub fn job_ranks(&self) -> &[Rank] {
        &self.member.scope.members
    }

    /// The number of the host that `rank` runs on.
    ///
    /// # Panics
    ///
    /// If `rank` is not in the group.
    pub fn host_of(&self, rank: Rank) -> usize {
        self.node().job.host_of(self.job_ranks()[rank])
    }

    /// The name of the transport that connects this rank to `rank`, if that is another member.
    pub fn transport_to(&self, rank: Rank) -> Option<&str> {
        self.node().routes[*self.job_ranks().get(rank)?].as_ref().map(|route| &*route.transport)
    }

    /// What runs the collectives.
    pub fn backend_type(&self) -> BackendType {
        BackendType::named(self.backend_name())
    }

    /// The backend's name in the settings.
    pub fn backend_name(&self) -> &str {
        &self.node().settings.backend
    }

    /// The backend itself. Calls made on it directly are not checked, and keep no promise.
    pub fn backend(&self) -> &Arc<RwLock<Box<dyn Backend>>> {
        &self.member.backend
    }

    /// How long ranks wait for each other to arrive: see [`Settings::connect_timeout`].
    pub fn connect_timeout(&self) -> std::time::Duration {
        self.node().settings.connect_timeout
    }

    /// The group's own key-value store.
    pub fn store(&self) -> Store {
        self.member.scope.view("store").store()
    }

    /// Ends the group on all its ranks. Calls that are under way, and all later ones, fail with
    /// `reason`. Other groups go on.
    pub fn abort(&self, reason: impl fmt::Display) {
        let message = format!("rank {} aborted the group: {}", self.rank(), brief(reason));
        self.member.scope.fail(CommError::new(ErrorKind::Aborted, message).about([self.rank()]));
    }

    pub(crate) fn node(&self) -> &Arc<Node> {
        &self.member.scope.node
    }

    /// Runs a collective on this thread, after all that were made before it.
    #[track_caller]
    pub(crate) fn call<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Operation) -> CommResult<T>,
    ) -> CommResult<T> {
        let site = Site::here(name);
        let flight = Flight::collective(&*self.member.track, name, site.location);
        let turn = self.turnstile.enter(|wait| self.node().pace.while_blocked(wait));
        // A panic may be caught, and the next call must not then pass for this one.
        let (result, refusal) =
            catch_unwind(AssertUnwindSafe(|| self.member.run(flight, site, body))).unwrap_or_else(
                |panic| {
                    self.abort(format_args!("it panicked in {name}"));
                    resume_unwind(panic)
                },
            );
        if let Some(refusal) = refusal {
            let (member, in_flight) = (self.member.clone(), self.lease.begin());
            turn.hand_over(Box::new(move || {
                member.settle(refusal);
                drop((member, in_flight));
            }));
        }
        result
    }

    /// Queues a collective behind all that were made before it.
    #[track_caller]
    pub(crate) fn call_async<T: Send + 'static>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Operation) -> CommResult<T> + Send + 'static,
    ) -> Pending<T> {
        let (site, member, in_flight) = (Site::here(name), self.member.clone(), self.lease.begin());
        let flight = Flight::collective(member.track.clone(), name, site.location);
        Pending::new(self, |promise| {
            let job = move || {
                let call = catching(|| member.run(flight, site, body));
                let (result, refusal) =
                    call.unwrap_or_else(|panic| (Err(member.scope.fail(panic)), None));
                promise.fulfil(result);
                refusal.into_iter().for_each(|refusal| member.settle(refusal));
                drop((member, in_flight));
            };
            Some(self.turnstile.submit(Box::new(job)))
        })
    }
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
    fn new(scope: Arc<Scope>, native: Native, backend: Box<dyn Backend>) -> Self {
        let recorder = scope.node.monitor.recorder.clone();
        let track = Arc::new(Track::new(recorder, scope.id, scope.members.clone()));
        let backend = Arc::new(RwLock::new(backend));
        Self { scope, native, backend, track, calls: AtomicU64::new(0), next_sender: 0.into() }
    }
}

impl fmt::Debug for ProcessGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessGroup")
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .field("backend", &self.backend_name())
            .finish_non_exhaustive()
    }
}
