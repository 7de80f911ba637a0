//! How the members of a group find each other.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, RwLock};

use burn_std::DType;
use burnring_control::Resolved;
use burnring_core::{
    Backend, Bootstrap, Call, CommResult, ErrorKind, LinkCost, ReduceOp, Reduction,
};
use burnring_trace::Track;

use crate::ProcessGroup;
use crate::background::Lease;
use crate::call::{Member, Site, Terms};
use crate::hash::hash;
use crate::native::Native;
use crate::node::{Node, View, WHOLE_JOB};
use crate::registry::Opener;
use crate::scope::Scope;

impl ProcessGroup {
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
