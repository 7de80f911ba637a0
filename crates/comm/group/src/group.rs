use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, RwLock};

use burnring_core::{Backend, Bootstrap, CommError, CommResult, ErrorKind, Rank, Store, WorldSize};
use burnring_trace::Flight;

use crate::BackendType;
use crate::background::{Lease, OwnedCallQueue};
use crate::call::{Member, Operation};
use crate::group_ids::GroupIds;
use crate::node::{Node, brief};
use crate::site::Site;

/// The ranks of a job, or some of them, and the collectives between them.
///
/// All members make the same collective calls in the same order. If they do not, each gets an error
/// that shows the calls, and the group stays usable. Threads that call independently of each other
/// need a group each: see [`duplicate`](Self::duplicate).
///
/// A clone is another handle to the same group. The process leaves the job when its last handle to
/// any of the job's groups is dropped.
///
/// # Errors
///
/// Every call can fail, and [`ErrorKind`] says which failures leave the group usable. After any other,
/// all its calls fail with the same cause, and the survivors can [`shrink`](Self::shrink) it.
///
/// Every wait has a deadline, except for [`on_main`](Self::on_main) and its kin, a newcomer's wait
/// to join, and a wait inside Burn for this rank's own stalled GPU. Calls that the trainer,
/// checkpoints and parallel layers make cite their caller's line in errors and traces.
///
/// No collective succeeds before it has heard from every member. So an invalid argument, or a lack
/// of memory for the result, fails the other ranks' call too, as a mismatch. A panic inside a
/// collective aborts the group. A backend's error is reported after 1 s, in case a lost rank turns
/// out to be the cause. A frame that is malformed or over 1 MiB ends the group with
/// [`ErrorKind::Protocol`].
///
/// # Lost ranks
///
/// Each rank has a control connection to every other, served by its own thread. So liveness depends
/// neither on rank 0 nor on the thread that trains, and a slow rank is never declared lost. A rank
/// that has done its part of a collective may exit, and the others still finish.
///
/// | A rank | Is reported |
/// |---|---|
/// | Exits or is killed | When its connections close. From another host, when that host refuses a new one |
/// | Is frozen or cut off | After the [heartbeat timeout](crate::Settings::heartbeat_timeout) |
/// | Sends heartbeats, but its data connection is cut | After a call has waited 1.25 times that timeout |
/// | Receives encrypted bytes that were changed | As soon as it reads them |
/// | Drops the group without making the call | After about 2 s |
///
/// After one crash or freeze, all survivors name the same rank. For a cut link, an error's
/// `ranks()` may have either end, and its text has both. When several ranks fail together,
/// survivors may name different ones.
///
/// # Deadlocks
///
/// A call that has made no progress for 2 s starts a search for ranks that wait for each other, on
/// any backend. The groups in which they wait then end. A rank that only waits for one of them is
/// not named, and keeps waiting. [`Pending::wait_for`](crate::Pending::wait_for) and the store's
/// `get` have their own limits, and do not count as waits.
///
/// A rank is not part of a deadlock while it computes or sleeps, while bytes are on their way to
/// it, or while another of its threads could still make a call:
///
/// - A thread that has made a call counts, unless it waits in a call too. On Linux it also does not
///   count if it is parked, as in `join`, with no thread left to wake it.
/// - On Linux, a thread that has made no call counts too, unless it belongs to a GPU's runtime,
///   waits in `epoll` with no timer, or is an idle worker of a pool while no device or loader
///   thread works. A sandbox that hides `/proc/self/task/*/syscall` leaves deadlocks to the
///   timeout.
/// - On other systems, a thread that has made no call does not count. If its first call may be
///   seconds away, start its work with a call such as [`duplicate`](Self::duplicate).
#[derive(Clone)]
pub struct ProcessGroup {
    // First, so that calls in the background finish while the handle still holds the node.
    pub(crate) lease: Arc<Lease>,
    pub(crate) member: Arc<Member>,
    pub(crate) call_queue: Arc<OwnedCallQueue>,
    pub(crate) group_ids: Arc<GroupIds>,
    pub(crate) is_newcomer: bool,
}

impl ProcessGroup {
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

    /// The number of the host that `rank` runs on, the same in every subgroup. Ranks on one host share a
    /// kernel and a network namespace.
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

    /// How long ranks wait for each other to arrive: see [`Settings::connect_timeout`](crate::Settings::connect_timeout).
    pub fn connect_timeout(&self) -> std::time::Duration {
        self.node().settings.connect_timeout
    }

    /// How long a call waits for a living rank: see [`Settings::timeout`](crate::Settings::timeout).
    pub fn timeout(&self) -> std::time::Duration {
        self.node().settings.timeout
    }

    /// The library through which this group's tensors have stayed on their cards, such as
    /// `NCCL 2.30.7`. It is `None` if they go through the host, and before the first call on one.
    pub fn card_backend(&self) -> Option<String> {
        self.member.card_path.as_ref()?.library()
    }

    /// Makes `device`, such as a `burn::Device`, the place of the results of calls that have no input,
    /// in all groups of the job. `device::pick` calls it.
    pub fn set_device(&self, device: impl Any + Send + Sync) {
        *self.node().device.lock() = Some(Arc::new(device));
    }

    /// Waits until this rank's card has finished the calls that the group has queued on it. With no
    /// card backend it returns at once.
    ///
    /// # Errors
    ///
    /// If that work was aborted, with the cause. Its results are then NaN.
    #[track_caller]
    pub fn synchronize(&self) -> CommResult<()> {
        let site = Site::here("synchronize");
        self.member.synchronize().map_err(|error| site.blame(error))
    }

    /// The ranks that this one knows to have left or been lost. It involves no other rank.
    #[doc(hidden)]
    pub fn departed_ranks(&self) -> Vec<Rank> {
        let gone = self.node().monitor.departures_among(self.job_ranks());
        let has_gone = |&rank: &Rank| gone.iter().any(|it| it.0 == self.job_ranks()[rank]);
        (0..self.world_size()).filter(has_gone).collect()
    }

    /// The group's own key-value store.
    ///
    /// Every rank has a copy, and frees an entry once both it and the writer have dropped the group
    /// and its stores. A key's limit of 1 KiB includes its scopes and 29 bytes for the group. One
    /// rank's entries may take 256 MiB ÷ the world size, counting 64 extra bytes for each.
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
        self.call_recorded(Site::here(name), false, body)
    }

    /// Like [`call`](Self::call), where `body` waits for nothing before its first round.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn call_at_once<T>(
        &self,
        name: &'static str,
        body: impl FnOnce(&mut Operation) -> CommResult<T>,
    ) -> CommResult<T> {
        self.call_recorded(Site::here(name), true, body)
    }

    #[inline(always)]
    pub(crate) fn call_recorded<T>(
        &self,
        site: Site,
        begins_at_once: bool,
        body: impl FnOnce(&mut Operation) -> CommResult<T>,
    ) -> CommResult<T> {
        let flight = Flight::deferred(&*self.member.track, site.name, site.location);
        if !begins_at_once {
            flight.submit();
        }
        let turn = self.call_queue.enter(|wait| {
            flight.submit();
            self.node().monitor.waits.enlist();
            self.node().pace.while_blocked(wait);
        });
        // A panic may be caught, and the next call must not then pass for this one.
        let (result, refusal) =
            catch_unwind(AssertUnwindSafe(|| self.member.run(flight, site, body))).unwrap_or_else(
                |panic| {
                    self.abort(format_args!("it panicked in {}", site.name));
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
