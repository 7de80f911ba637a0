use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use burn_backend::{Device, DeviceId, DeviceOps, DeviceSettings};
use burnring_control::Settings;
use burnring_core::{Rank, warn};
use burnring_ir::TensorError;
use dashmap::DashMap;

use super::{Client, Executor, Place, Report};
use crate::runner::Profile;
use crate::sync::Window;
use crate::{Runner, RunnerClient, collective};

/// A device of the [`Channel`](crate::Channel), in this process or in a worker.
///
/// It is only a name, so it is `Copy`. The device lasts until it is [closed](Self::close), and its
/// name is never given to another. The default is the first that the process registered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RouterDevice(u32);

static DEVICES: LazyLock<DashMap<RouterDevice, Client>> = LazyLock::new(DashMap::new);

/// `BURNRING_TIMEOUT`, for devices that belong to no group.
static TIMEOUT: LazyLock<Duration> = LazyLock::new(|| {
    burnring_control::timeout(&Settings::new()).unwrap_or_else(|error| {
        warn(format_args!("routed devices time out after 1800s, since {error}"));
        Duration::from_secs(1800)
    })
});

impl RouterDevice {
    /// The default while no device is registered.
    const NONE: Self = Self(0);
    const FIRST: Self = Self(1);

    /// Makes a device of `runner`, with a thread and a queue of its own in this process.
    pub fn local(runner: Runner) -> Self {
        let profile = runner.profile().clone();
        let window = Arc::new(Window::new(&profile.name, *TIMEOUT));
        let (device, progress) = (Self::next(), window.clone());
        let started = Executor::start(runner, move |report| match report {
            Report::Done(jobs) => progress.release(jobs),
            Report::Lost(error) => device.lose(error),
        });
        let place = started.map(Place::Here).unwrap_or_else(|error| {
            window.end(error.on_device(&profile.name));
            Place::Nowhere
        });
        device.register(profile, window, place)
    }

    /// The name of its runner.
    pub fn name(&self) -> String {
        self.client().profile().name.clone()
    }

    /// The rank of the worker that it is in, or `None` if it is in this process.
    pub fn rank(&self) -> Option<Rank> {
        self.client().place().remote().map(|remote| remote.rank)
    }

    /// Waits for all its earlier work, and for the tensors that are on their way to it. It fails only
    /// if the device itself has: the failure of an operation is on that operation's outputs.
    pub fn sync(&self) -> Result<(), TensorError> {
        self.client().sync()
    }

    /// How many tensors it holds after all its earlier work, errored ones included.
    pub fn live_handles(&self) -> Result<usize, TensorError> {
        self.client().live_handles()
    }

    /// Limits how long a caller waits for a value, for room in the queue, or for the other members
    /// of an all-reduce. The default is `BURNRING_TIMEOUT`.
    pub fn set_timeout(&self, timeout: Duration) {
        self.client().window().set_timeout(timeout);
    }

    /// Waits for its work and takes no more, so that its tensors are errored from now on. A device
    /// in this process also frees them and ends its thread.
    pub fn close(&self) {
        self.client().close();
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

    /// Its caller may never come to another all-reduce, so none waits for it.
    pub(crate) fn lose(self, error: TensorError) {
        self.client().window().note_loss(error.clone());
        collective::abandon(self, &error);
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
