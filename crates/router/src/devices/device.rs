//! A device's name, and the queue that it stands for.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use burn_backend::{Device, DeviceId, DeviceOps, DeviceSettings};
use burn_ir::{TensorId, TensorIr, TensorStatus};
use burnring_core::Rank;
use burnring_ir::TensorError;
use dashmap::DashMap;

use crate::executor::{Executor, Job};
use crate::remote::RemoteDevice;
use crate::runner::Profile;
use crate::sync::{Promise, Window};
use crate::tensor_ir::byte_len;

/// A device of the [`Channel`](crate::Channel), in this process or in a worker.
///
/// It is only a name, so it is `Copy`. The device lasts until it is [closed](Self::close), and its
/// name is never given to another. The default is the first that the process registered.
///
/// # Queues
///
/// Each device has a thread that runs its commands in order. A caller waits only for a result, or
/// while 4,096 commands are queued. Uploads, moves and all-reduces also wait while 256 MiB are
/// queued. A device waits if more than 16 tensors that are still on their way to it have been
/// dropped unread. Operations are batched, so one that nobody waits for may start about 0.2 ms
/// late. A read, a sync or a flush starts it at once.
///
/// # Moves
///
/// `to_device` only queues a move, and the target goes on with its queue until a command reads the
/// new tensor. The data goes through host memory, directly from worker to worker, or through the
/// driver if the workers are in different jobs. A tensor keeps its dtype, quantized ones included.
/// A device that cannot store the tensor's kind of bool holds its own kind, and converts on
/// reading.
///
/// # All-reduce
///
/// Burn's `all_reduce` sums or averages floats on any set of devices. Call it once for each member,
/// from any threads. It only queues, and the k-th calls of the members of one set match. Each
/// process sums its own members, and the processes then use the group's all-reduce. Half floats are
/// summed as `f32`.
///
/// All outputs are errored if an input is, if the members differ in shape, dtype or reduction, if a
/// member is lost or closed, or if one does not call in time. A member that calls late gets the
/// same error, and is not matched with the next call. If one process's inputs are ready more than
/// `BURNRING_TIMEOUT` after another's, that call and all later ones on that set of devices fail.
///
/// # Failures
///
/// A read gives a `TensorError` with the root cause and where it arose. Burn's traits give the same
/// text as an `ExecutionError`.
///
/// - If a kernel panics, an allocation is refused or an input is on another device, the operation's
///   outputs and all that depends on them are errored. The device goes on.
/// - If the backend reports a failure only on reading, as GPUs do, the result of that read or move
///   is errored. The device goes on.
/// - If the device is lost or its worker is killed, all that it held and all later work are
///   errored.
/// - A worker that is frozen or cut off is lost after `BURNRING_HEARTBEAT_TIMEOUT`. Until then, a
///   device whose next command needs one of its tensors waits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouterDevice(u32);

static DEVICES: LazyLock<DashMap<RouterDevice, Client>> = LazyLock::new(DashMap::new);

impl RouterDevice {
    /// The default while no device is registered.
    const NONE: Self = Self(0);
    const FIRST: Self = Self(1);

    /// The name of its runner.
    pub fn name(&self) -> String {
        self.client().profile().name.clone()
    }

    /// The rank of the worker that it is in, or `None` if it is in this process.
    pub fn rank(&self) -> Option<Rank> {
        self.client().place().remote().map(|remote| remote.rank)
    }

    /// Limits how long a caller waits for a value, for room in the queue, or for the other members
    /// of an all-reduce. The default is `BURNRING_TIMEOUT`.
    ///
    /// A worker's device starts with its group's timeout. A local device reads the variable,
    /// whatever the group's `Settings` say. After the timeout:
    ///
    /// - a read or a sync fails, a second later;
    /// - the outputs of an all-reduce are errored, and name the missing devices;
    /// - a device whose full queue has finished no command takes no more work.
    pub fn set_timeout(&self, timeout: Duration) {
        self.client().window().set_timeout(timeout);
    }

    /// A number that no device has had.
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(RouterDevice::FIRST.0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub(crate) fn register(self, profile: Profile, window: Arc<Window>, place: Place) -> Self {
        DEVICES.insert(self, Client::new(self, profile, window, place));
        self
    }

    pub(crate) fn number(self) -> u32 {
        self.0
    }

    pub(crate) fn client(self) -> Client {
        DEVICES.get(&self).map(|client| client.clone()).unwrap_or_else(|| {
            let window = Window::new("no device", Duration::ZERO);
            window.end(TensorError::new(
                "there is no such device; make one with RouterDevice::local or Workers::connect",
            ));
            Client::new(self, Profile::absent(), Arc::new(window), Place::Nowhere)
        })
    }
}

impl Default for RouterDevice {
    fn default() -> Self {
        if DEVICES.contains_key(&Self::FIRST) { Self::FIRST } else { Self::NONE }
    }
}

impl Device for RouterDevice {
    fn from_id(id: DeviceId) -> Self {
        Self(u32::from(id.type_id) << 16 | u32::from(id.index_id))
    }

    fn to_id(&self) -> DeviceId {
        DeviceId::new((self.0 >> 16) as u16, self.0 as u16)
    }
}

impl DeviceOps for RouterDevice {
    fn defaults(&self) -> DeviceSettings {
        self.client().profile().settings
    }
}

impl fmt::Display for RouterDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())?;
        self.rank().map_or(Ok(()), |rank| write!(f, " of rank {rank}"))
    }
}

impl fmt::Debug for RouterDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RouterDevice({}: {self})", self.0)
    }
}

/// Queues the work of one [`RouterDevice`]. A call blocks only for a result, or while the queue is
/// full.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    device: RouterDevice,
    profile: Profile,
    window: Arc<Window>,
    place: Place,
}

/// Where a device's jobs go.
pub(crate) enum Place {
    Here(Executor),
    Worker(RemoteDevice),
    /// Its window admits none.
    Nowhere,
}

impl Place {
    pub(crate) fn remote(&self) -> Option<&RemoteDevice> {
        match self {
            Self::Worker(remote) => Some(remote),
            Self::Here(_) | Self::Nowhere => None,
        }
    }

    /// Queues the admitted job that makes `id` of whatever the promise is kept with.
    pub(crate) fn expect(&self, id: TensorId) -> Promise {
        match self {
            Self::Here(executor) => executor.expect(id),
            Self::Worker(remote) => remote.expect(id),
            Self::Nowhere => Promise::new(drop),
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.device).finish()
    }
}

impl Client {
    fn new(device: RouterDevice, profile: Profile, window: Arc<Window>, place: Place) -> Self {
        Self(Arc::new(Inner { device, profile, window, place }))
    }

    pub(super) fn id(&self) -> RouterDevice {
        self.0.device
    }

    pub(crate) fn place(&self) -> &Place {
        &self.0.place
    }

    pub(crate) fn window(&self) -> &Arc<Window> {
        &self.0.window
    }

    pub(super) fn profile(&self) -> &Profile {
        &self.0.profile
    }

    /// Queues the move of `tensor` to the device of `target`, as `id`.
    pub(super) fn transfer(&self, tensor: TensorIr, target: &Self, id: TensorId) {
        let bytes = byte_len(&tensor);
        if target.window().admit(bytes).is_err() {
            // The target's own error stands for the new tensor, and a last use must still free this.
            if tensor.status == TensorStatus::ReadWrite {
                self.submit(Job::Drop(tensor.id), 0);
            }
            return;
        }
        match (self.place().remote(), target.place().remote()) {
            (Some(from), Some(to)) if from.is_beside(to) => match self.window().admit(0) {
                Ok(()) => from.send_to(to, tensor, id),
                Err(end) => to.submit(Job::Upload(id, Err(end))),
            },
            _ => self.submit(Job::Export(tensor, target.place().expect(id)), 0),
        }
    }

    pub(crate) fn submit(&self, job: Job, bytes: usize) {
        match (self.window().admit(bytes), self.place()) {
            (Ok(()), Place::Here(executor)) => executor.submit(job),
            (Ok(()), Place::Worker(remote)) => remote.submit(job),
            (Ok(()), Place::Nowhere) => {}
            (Err(end), _) => job.refuse(end),
        }
    }
}
