//! How the members of a group find each other.

use std::sync::{Arc, RwLock};

use burn_std::DType;
use burnring_control::Resolved;
use burnring_core::{
    Backend, Bootstrap, Call, CommResult, ErrorKind, LinkCost, Rank, ReduceOp, Reduction,
};
use burnring_trace::Track;

use crate::ProcessGroup;
use crate::background::Lease;
use crate::call::{Member, Pair, Signature};
use crate::card::CardPath;
use crate::hash::hash;
use crate::libraries::Opener;
use crate::native::Native;
use crate::node::{Node, WHOLE_JOB};
use crate::scope::Scope;
use crate::site::Site;

impl ProcessGroup {
    #[track_caller]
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
        let (cost, card_path) = Self::compare_ranks(&scope, site)?;
        let native = match card_path {
            Some(_) => Native::repeating(scope.clone(), cost),
            None => Native::new(scope.clone(), cost),
        };
        let backend = match &scope.node.open_backend {
            Some(open) => Self::open_backend(open, &scope, &native)?,
            None => Box::new(native.clone()),
        };
        Ok(Self::of_member(Member::new(scope, native, backend, card_path), lease))
    }

    /// Returns once all members have theirs, so that none is left behind in its library's start-up.
    fn open_backend(
        open: &Opener<dyn Backend>,
        scope: &Arc<Scope>,
        native: &Native,
    ) -> CommResult<Box<dyn Backend>> {
        let Resolved { backend: name, connect_timeout, .. } = &scope.node.settings;
        let view = native.clone().serving(scope.view("backend"));
        let backend = open(view).map_err(|error| match error.kind() {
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
        let (call_queue, group_ids) = Default::default();
        Self { lease, member: Arc::new(member), call_queue, group_ids, is_newcomer: false }
    }

    /// Finds the dearest link, and whether all members have a card backend. Plans depend on the link,
    /// so they do that in a passing group whose plans do not.
    fn compare_ranks(scope: &Scope, site: Site) -> CommResult<(LinkCost, Option<CardPath>)> {
        let Scope { node, members, rank, .. } = scope;
        let routes = members.iter().filter_map(|member| node.routes[*member].as_ref());
        let dearest = routes.map(|route| route.cost).max().unwrap_or(LinkCost::MEMORY);
        let card_path = CardPath::new(scope);
        let mut flags =
            [dearest > LinkCost::MEMORY, dearest > LinkCost::SOCKET, card_path.is_none()]
                .map(u8::from);

        let passing = scope.child(hash(&(scope.id, "forming")), members.clone(), *rank);
        let (result, _) = Member::provisional(passing).call(site, |operation| {
            operation.timeout = Some(node.settings.connect_timeout);
            let any = Reduction::new(DType::U8, ReduceOp::Max)?;
            let signature = Signature::default().detail(format!("job ranks {members:?}"));
            operation.round(&signature, |backend, call| backend.all_reduce(call, &mut flags, any))
        });
        result?;
        let [any_has_socket, any_is_distant, any_lacks_cards] = flags.map(|flag| flag != 0);
        let cost = match (any_has_socket, any_is_distant) {
            (_, true) => LinkCost::DISTANT,
            (true, _) => LinkCost::SOCKET,
            _ => LinkCost::MEMORY,
        };
        Ok((cost, card_path.filter(|_| !any_lacks_cards)))
    }
}

impl Member {
    /// One whose plans suit any links.
    fn provisional(scope: Arc<Scope>) -> Self {
        let native = Native::provisional(scope.clone());
        Self::new(scope, native.clone(), Box::new(native), None)
    }

    /// Both ranks make it when they first need it, with no word to each other.
    pub(crate) fn pair(&self, sender: Rank, receiver: Rank) -> Arc<Pair> {
        let new = || {
            let scope = self.scope.pair([sender, receiver]);
            let (native, card_path) =
                (Native::new(scope.clone(), LinkCost::SOCKET), CardPath::new(&scope));
            let member = Arc::new(Self::new(scope, native.clone(), Box::new(native), card_path));
            // The message itself is recorded in this group.
            member.track.omit_messages();
            let (call_queue, offers) = Default::default();
            Arc::new(Pair { member, call_queue, offers })
        };
        self.pairs.lock().entry([sender, receiver]).or_insert_with(new).clone()
    }

    fn new(
        scope: Arc<Scope>,
        native: Native,
        backend: Box<dyn Backend>,
        card_path: Option<CardPath>,
    ) -> Self {
        let recorder = scope.node.monitor.recorder.clone();
        let track = Arc::new(Track::new(recorder, scope.id, scope.members.clone()));
        let backend = Arc::new(RwLock::new(backend));
        let (pairs, calls, next_sender) = Default::default();
        Self { scope, native, backend, card_path, pairs, track, calls, next_sender }
    }
}
