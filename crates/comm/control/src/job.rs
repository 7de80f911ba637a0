use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burnring_core::{
    Bootstrap, CommError, CommResult, ErrorKind, Link, Rank, Store, Transport, WorldSize,
};
use burnring_tcp::{Address, TcpTransport};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use crate::errors::{invalid, startup};
use crate::mesh::Mesh;
use crate::rendezvous::{self, Connected, InitMethod, Layout};
use crate::runtime::block_on;
use crate::system::{random_job_id, random_key};
use crate::{Observer, Place, Reception, Resolved, StoreHold, system};

/// How long leaving waits for peers to take what was sent on TCP links that are already dropped.
const LINK_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// This process's membership of a job. Dropping it says goodbye to the other ranks.
pub struct Job {
    settings: Resolved,
    formed: Formed,
    /// Dropping the sender tells the control thread to leave. A world of one has no thread.
    thread: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

struct Formed {
    layout: Layout,
    local_address: IpAddr,
    /// Where each rank listens. A world of one does not.
    addresses: Arc<[Address]>,
    mesh: Arc<Mesh>,
    transport: Option<TcpTransport>,
}

impl Job {
    /// Meets the other ranks at the master address, and blocks until all are connected.
    pub fn join(settings: &Resolved, observer: Arc<dyn Observer>) -> CommResult<Self> {
        Self::start(settings, InitMethod::Master, observer)
    }

    /// Like [`join`](Self::join), for ranks that have agreed on a `place`, and that allow each step
    /// only `patience`. Rank 0 brings the place's `reception`.
    pub fn meet_at(
        place: Place,
        reception: Option<Reception>,
        patience: Duration,
        settings: &Resolved,
        observer: Arc<dyn Observer>,
    ) -> CommResult<Self> {
        Self::start(settings, InitMethod::Agreed(place, reception, patience), observer)
    }

    /// Like [`join`](Self::join), for a job whose rank `i` listens at `addresses[i]`.
    pub fn from_addresses(
        addresses: &[String],
        settings: &Resolved,
        observer: Arc<dyn Observer>,
    ) -> CommResult<Self> {
        let (count, world_size) = (addresses.len(), settings.world_size);
        if count != world_size {
            return Err(invalid(format!("got {count} addresses for a world of {world_size}")));
        }
        let mut parsed = Vec::new();
        for (rank, text) in addresses.iter().enumerate() {
            let unusable = |why| invalid(format!("cannot use {text:?} for rank {rank}: {why}"));
            let (host, port) = Address::split(text).map_err(unusable)?;
            let address = Address { host, port: port.ok_or_else(|| unusable("it has no port"))? };
            if let Some(other) = parsed.iter().position(|other| *other == address) {
                return Err(invalid(format!(
                    "ranks {other} and {rank} both have address {address}"
                )));
            }
            parsed.push(address);
        }
        Self::start(settings, InitMethod::Fixed(parsed), observer)
    }

    /// A transport that connects ranks over TCP, through the job's own listeners.
    pub fn tcp_transport(&self) -> Box<dyn Transport> {
        match &self.formed.transport {
            Some(transport) => Box::new(transport.clone()),
            None => Box::new(NoPeers),
        }
    }

    /// Leaves the job's hosts where this rank's replacement will look, if its launcher has a place.
    pub fn note_hosts(&self) {
        crate::join::note_hosts(&self.settings, &self.formed.addresses);
    }

    /// Tells this rank's launcher that a group goes on with `size` members, and without `dropped`.
    pub fn note_shrink(&self, dropped: Vec<Rank>, size: usize) {
        self.formed.mesh.notes.shrunk(dropped, size);
    }

    /// Sends `notice` to the observers of `ranks`, without blocking. Notices arrive in order.
    ///
    /// This rank and those that have departed are passed over.
    pub fn notify(&self, ranks: &[Rank], notice: &[u8]) {
        self.formed.mesh.notify(ranks, notice);
    }

    /// Asks the observers of `ranks`, and returns as soon as each has answered or departed.
    ///
    /// `None` stands for this rank, and for one that departed or did not answer `within` the time.
    pub fn ask(&self, ranks: &[Rank], question: &[u8], within: Duration) -> Vec<Option<Vec<u8>>> {
        self.formed.mesh.ask(ranks, question, within)
    }

    /// Holds the `section` of the store, whose name has no slash. Do so before any rank writes there.
    pub fn hold_store(&self, section: String) -> StoreHold {
        StoreHold::new(&self.formed.mesh, section)
    }

    /// Gives up on `rank`, because a data link to it is broken. Each end sees the other depart.
    pub fn sever(&self, rank: Rank) {
        self.formed.mesh.sever(rank);
    }

    /// Cuts this rank off from `ranks`, in a way that they do not take for its exit.
    pub fn resign(&self, ranks: &[Rank]) {
        self.formed.mesh.resign(ranks);
    }

    fn start(
        settings: &Resolved,
        method: InitMethod,
        observer: Arc<dyn Observer>,
    ) -> CommResult<Self> {
        let settings = settings.clone();
        if settings.world_size == 1 {
            return Ok(Self {
                formed: Formed::alone(&settings, observer)?,
                settings,
                thread: None,
            });
        }
        system::reserve_descriptors(settings.world_size)?;
        let (stay, leave) = oneshot::channel();
        let (report, outcome) = mpsc::channel();
        let serving = serve(settings.clone(), method, observer, report.clone(), leave);
        let run = move || {
            if let Err(error) = block_on(serving) {
                drop(report.send(Err(error)));
            }
        };
        let thread = thread::Builder::new().name("burnring-control".to_owned());
        let thread = thread.spawn(run).map_err(no_thread)?;
        match outcome.recv().unwrap_or_else(|_| Err(no_thread("it panicked"))) {
            Ok(formed) => Ok(Self { settings, formed, thread: Some((stay, thread)) }),
            Err(error) => {
                // Its ports are free again once it has ended.
                let _ = thread.join();
                Err(error)
            }
        }
    }
}

/// All that the control thread does.
async fn serve(
    settings: Resolved,
    method: InitMethod,
    observer: Arc<dyn Observer>,
    report: mpsc::Sender<CommResult<Formed>>,
    leave: oneshot::Receiver<()>,
) -> CommResult<()> {
    let Connected { layout, endpoint, addresses, routes, local_address, connections } =
        settings.unless_cancelled(rendezvous::connect(&settings, method)).await?;
    let mesh = Mesh::new(
        &settings,
        layout.job,
        layout.heartbeat_timeout,
        Some(endpoint.clone()),
        observer,
    );
    let mut connections = mesh.attach(connections);
    let transport = Some(TcpTransport::new(endpoint.clone(), routes, settings.connect_timeout));
    let _ = report.send(Ok(Formed {
        layout,
        local_address,
        addresses,
        mesh: Arc::clone(&mesh),
        transport,
    }));
    let leaving = async {
        let _ = leave.await;
        let deadline = Instant::now() + LINK_FLUSH_TIMEOUT;
        // Before the goodbye, after which no peer resumes a link.
        let _ = timeout_at(deadline, endpoint.settle()).await;
        deadline
    };
    let deadline = tokio::select! {
        () = mesh.watch() => Instant::now(),
        deadline = leaving => deadline,
    };
    mesh.leave();
    while connections.join_next().await.is_some() {}
    endpoint.flush(deadline.saturating_duration_since(Instant::now()));
    Ok(())
}

fn no_thread(cause: impl fmt::Display) -> CommError {
    startup(format!("cannot run the control thread: {cause}"))
}

impl Formed {
    fn alone(settings: &Resolved, observer: Arc<dyn Observer>) -> CommResult<Self> {
        let heartbeat_timeout = settings.heartbeat_timeout;
        let job = random_job_id()?;
        Ok(Self {
            layout: Layout {
                job,
                key: random_key()?,
                hosts: vec![0],
                master_ip: None,
                heartbeat_timeout,
            },
            local_address: Ipv4Addr::LOCALHOST.into(),
            addresses: Arc::default(),
            mesh: Mesh::new(settings, job, heartbeat_timeout, None, observer),
            transport: None,
        })
    }
}

impl Bootstrap for Job {
    fn rank(&self) -> Rank {
        self.settings.rank
    }

    fn world_size(&self) -> WorldSize {
        self.settings.world_size
    }

    fn host_of(&self, rank: Rank) -> usize {
        self.formed.layout.hosts[rank]
    }

    fn local_address(&self) -> IpAddr {
        self.formed.local_address
    }

    fn store(&self) -> Store {
        Store::new(self.formed.mesh.clone())
    }

    fn secret(&self, purpose: &str) -> [u8; 32] {
        self.formed.layout.key.derive(&[b"secret", &self.formed.layout.job, purpose.as_bytes()])
    }

    fn connect_timeout(&self) -> Duration {
        self.settings.connect_timeout
    }

    fn timeout(&self) -> Duration {
        self.settings.timeout
    }

    fn interface_name(&self) -> Option<String> {
        let mut all = burnring_tcp::interfaces().ok()?.into_iter();
        all.find(|interface| interface.address == self.local_address()).map(|found| found.name)
    }

    fn leave(&self) {
        self.formed.mesh.leave();
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let Some((stay, thread)) = self.thread.take() else { return };
        drop(stay);
        // An observer may hold the last reference to the job, and a thread cannot wait for itself.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.world_size())
    }
}

/// The transport of a world of one.
struct NoPeers;

impl Transport for NoPeers {
    fn connect(&mut self, peers: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
        let error = || CommError::new(ErrorKind::InvalidCall, "a world of one has no peers");
        peers.is_empty().then(HashMap::new).ok_or_else(error)
    }
}
