use burn_std::TensorData;
use burnring_control::{Job, Resolved, Settings};
use burnring_core::CommResult;

use crate::node::Node;
use crate::site::Site;
use crate::{BackendType, ProcessGroup};

/// Ranks in a ring, each of which sends to the next and receives from the previous.
///
/// A tensor's dtype and shape travel with it. [`TcpComm`] and any [`ProcessGroup`] are one.
pub trait Communicator: Send + Sync {
    /// This process's place in the ring, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks in the ring.
    fn world_size(&self) -> usize;

    /// Sends `data` to the next rank. It may block until it is received.
    #[track_caller]
    fn send(&self, data: &TensorData) -> CommResult<()>;

    /// Receives from the previous rank.
    #[track_caller]
    fn recv(&self) -> CommResult<TensorData>;

    /// Sends and receives at once, so all ranks can call it together with data of any size.
    #[track_caller]
    fn send_recv(&self, send_data: &TensorData) -> CommResult<TensorData>;

    /// Returns once every rank has called it.
    #[track_caller]
    fn barrier(&self) -> CommResult<()>;

    /// The group that this ring is, through which tensors can stay on their devices.
    #[doc(hidden)]
    fn as_group(&self) -> Option<&ProcessGroup> {
        None
    }
}

/// The ring's messages are apart from those of any tag.
impl Communicator for ProcessGroup {
    fn rank(&self) -> usize {
        self.rank()
    }

    fn world_size(&self) -> usize {
        self.world_size()
    }

    fn send(&self, data: &TensorData) -> CommResult<()> {
        self.send_to_next(Site::here("send"), data)
    }

    fn recv(&self) -> CommResult<TensorData> {
        self.recv_from_previous(Site::here("recv"), None)
    }

    fn send_recv(&self, send_data: &TensorData) -> CommResult<TensorData> {
        self.recv_from_previous(Site::here("send_recv"), Some(send_data))
    }

    fn barrier(&self) -> CommResult<()> {
        self.barrier()
    }

    fn as_group(&self) -> Option<&ProcessGroup> {
        Some(self)
    }
}

/// A ring over TCP, made from a list of addresses with no master and no launcher.
///
/// It ignores the settings `master_addr`, `job_id`, `advertise_addr` and `port_range`, and is never
/// elastic. If any address is on another host, a rank chooses where to listen as a master port
/// does: see [`Settings::ifname`](crate::Settings::ifname).
#[derive(Clone, Debug)]
pub struct TcpComm(ProcessGroup);

impl TcpComm {
    /// Listens on `addresses[rank]`, a `host:port`, and connects to the others, which may start in any
    /// order. The token and the timeouts come from the environment.
    pub fn connect(addresses: Vec<String>, rank: usize) -> CommResult<Self> {
        Self::with_settings(addresses, rank, &Settings::new())
    }

    /// Like [`connect`](Self::connect), with the environment filling in what `settings` leave open.
    pub fn with_settings(
        addresses: Vec<String>,
        rank: usize,
        settings: &Settings,
    ) -> CommResult<Self> {
        let settings = settings.clone().rank(rank).world_size(addresses.len());
        // A ring keeps no join listener, so what an elastic job around it has set must not count.
        let settings = settings.min_ranks(1).join_running(false);
        let settings = Resolved::new(&settings.backend(BackendType::Native).transport("tcp"))?;
        let node = Node::start(settings, |settings, observer| {
            Job::from_addresses(&addresses, settings, observer)
        })?;
        ProcessGroup::of_job(node).map(Self)
    }

    /// The same ranks as a group, with all its collectives.
    pub fn group(&self) -> &ProcessGroup {
        &self.0
    }
}

impl Communicator for TcpComm {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn world_size(&self) -> usize {
        self.0.world_size()
    }

    fn send(&self, data: &TensorData) -> CommResult<()> {
        self.0.send(data)
    }

    fn recv(&self) -> CommResult<TensorData> {
        self.0.recv()
    }

    fn send_recv(&self, send_data: &TensorData) -> CommResult<TensorData> {
        self.0.send_recv(send_data)
    }

    fn barrier(&self) -> CommResult<()> {
        self.0.barrier()
    }
}
