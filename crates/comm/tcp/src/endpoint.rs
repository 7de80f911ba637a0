use std::collections::{HashMap, VecDeque};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use burnring_core::{CommError, CommResult, ErrorKind, Link, LinkCost, Rank};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::closer::Closer;
use crate::distance::is_distant;
use crate::keeper::{Heartbeat, Keeper};
use crate::link::TcpLink;
use crate::secured::Secured;
use crate::session::Session;
use crate::sessions::{Report, Sessions};
use crate::socket::{Socket, buffer_limit, tune};
use crate::{
    Acceptor, Address, Call, Channel, Credentials, Encryption, Listener, Patience, Purpose, dial,
    is_local,
};

/// How many connections of one peer, for one purpose, may wait for this rank to ask for them.
const UNCLAIMED_PER_PEER: usize = 16;

/// A rank's place in a job's network: it connects the rank to any of its peers.
///
/// Of two ranks the higher calls the lower. Their connections pair up in the order asked for.
pub struct Endpoint {
    credentials: Credentials,
    network: Network,
    peers: Arc<[Peer]>,
    closer: Arc<Closer>,
    _acceptor: Acceptor,
}

/// What an [`Endpoint`] needs to know of its job.
#[derive(Clone, Debug)]
pub struct Network {
    /// The number of each rank's host.
    pub hosts: Vec<usize>,
    /// Which links are encrypted. All ranks must have the same.
    pub encryption: Encryption,
    /// The pace of the control connections.
    pub heartbeat: Heartbeat,
}

#[derive(Default)]
struct Peer {
    unclaimed: Mutex<HashMap<Purpose, VecDeque<Secured>>>,
    lost: Mutex<Option<CommError>>,
    changed: Notify,
    sessions: Arc<Sessions>,
}

impl Endpoint {
    /// Starts to admit the job's ranks at `listener`. Call this inside a tokio runtime.
    pub fn open(
        listener: &Listener,
        credentials: Credentials,
        network: Network,
    ) -> io::Result<Arc<Self>> {
        let world_size = network.hosts.len();
        let peers: Arc<[Peer]> = (0..world_size).map(|_| Peer::default()).collect();
        let callers = Arc::clone(&peers);
        let admit = move |call: Call, stream| {
            let Some(peer) = callers.get(call.from) else { return };
            if call.purpose == Purpose::Resume {
                tokio::spawn(Arc::clone(&peer.sessions).hand_over(stream));
                return;
            }
            let mut unclaimed = peer.unclaimed.lock();
            let queue = unclaimed.entry(call.purpose).or_default();
            if queue.len() < UNCLAIMED_PER_PEER {
                queue.push_back(stream);
                peer.changed.notify_waiters();
            }
        };
        let _acceptor = listener.serve(credentials.clone(), world_size, admit)?;
        Ok(Arc::new(Self { credentials, network, peers, closer: Arc::default(), _acceptor }))
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.credentials.rank
    }

    /// Connects to each of `peers`, which listen at the given addresses, and adds it to `connected`.
    ///
    /// `timeout` bounds the calls that this rank makes. It is for the caller to bound the wait for
    /// the peers' calls, and a little more widely, since whoever calls knows better what went wrong.
    pub async fn connect(
        self: &Arc<Self>,
        peers: impl IntoIterator<Item = (Rank, Address)>,
        purpose: Purpose,
        timeout: Duration,
        connected: &mut HashMap<Rank, Secured>,
    ) -> CommResult<()> {
        let reach = |(rank, address)| {
            let this = Arc::clone(self);
            async move { Ok((rank, this.reach(rank, &address, purpose, timeout).await?)) }
        };
        gather(peers.into_iter().map(reach), connected).await
    }

    /// Like [`connect`](Self::connect), for data links.
    pub(crate) async fn link_to(
        self: &Arc<Self>,
        peers: impl IntoIterator<Item = (Rank, Address)>,
        timeout: Duration,
        linked: &mut HashMap<Rank, Box<dyn Link>>,
    ) -> CommResult<()> {
        let link = |(rank, address)| {
            let this = Arc::clone(self);
            async move {
                let connection = this.reach(rank, &address, Purpose::Data, timeout).await?;
                let link = tokio::select! {
                    biased;
                    link = this.link(rank, &address, connection) => link,
                    error = this.peers[rank].loss() => return Err(error),
                };
                let link = link.map_err(|error| {
                    let me = this.rank();
                    let message =
                        format!("rank {me} cannot use its connection to rank {rank}: {error}");
                    CommError::new(ErrorKind::Startup, message).about([rank])
                });
                Ok((rank, link?))
            }
        };
        gather(peers.into_iter().map(link), linked).await
    }

    /// Makes the control connection to `rank` of one that [`connect`](Self::connect) gave.
    ///
    /// Its user sends heartbeats on it, and carries the [reports](Self::next_report).
    pub fn control(&self, rank: Rank, address: &Address, connection: Secured) -> Channel {
        let Secured { stream, cipher } = connection;
        let session = Session::new(cipher.id(), Socket::Async(stream), None);
        self.keep(&session, rank, address, true);
        Channel::new(session, Some(cipher), self.buffer_limit())
    }

    /// Makes a data link to `rank`, which listens at `address`.
    async fn link(
        &self,
        rank: Rank,
        address: &Address,
        mut connection: Secured,
    ) -> io::Result<Box<dyn Link>> {
        let is_encrypted = match self.network.encryption {
            Encryption::Off => false,
            Encryption::On if !self.is_remote(rank) => {
                !self.stays_on_host(rank, address, &mut connection).await?
            }
            Encryption::On | Encryption::Always => true,
        };
        let Secured { stream, cipher } = connection;
        let (stream, closer) = (stream.into_std()?, Arc::clone(&self.closer));
        tune(&stream);
        if !is_encrypted && !self.is_remote(rank) {
            return Ok(Box::new(TcpLink::new(stream, closer, self.buffer_limit())));
        }
        let is_distant = self.is_remote(rank) && is_distant(&stream);
        let cost = if is_distant { LinkCost::DISTANT } else { LinkCost::SOCKET };
        let session = Session::new(cipher.id(), Socket::Direct(stream), Some(closer));
        self.keep(&session, rank, address, false);
        let channel = Channel::new(session, is_encrypted.then_some(cipher), self.buffer_limit());
        Ok(Box::new(channel.with_cost(cost)))
    }

    /// Whether the `connection` to a rank that seems to share this host has no way out of it. Cloned machines seem
    /// to be one, and only the caller knows whether the address that it called is its own, so it tells the other.
    async fn stays_on_host(
        &self,
        rank: Rank,
        address: &Address,
        connection: &mut Secured,
    ) -> io::Result<bool> {
        if rank > self.rank() {
            return Ok(connection.receive_number().await? != 0);
        }
        let is_own = address.is_loopback() || address.ip().is_some_and(is_local);
        connection.send_number(is_own.into()).await.map(|()| is_own)
    }

    /// Waits until there is something to tell `rank` about the connections to it.
    pub async fn next_report(&self, rank: Rank) -> Report {
        if !self.is_remote(rank) {
            std::future::pending::<()>().await;
        }
        self.peers[rank].sessions.next_report(self.network.heartbeat.interval).await
    }

    /// Takes what [`next_report`](Self::next_report) gave on `rank`.
    pub fn take_report(&self, rank: Rank, report: &Report) {
        self.peers[rank].sessions.take_report(report);
    }

    /// Ends every wait for `rank`, now and later, with `error`. No connection to it is resumed.
    pub fn give_up_on(&self, rank: Rank, error: CommError) {
        *self.peers[rank].lost.lock() = Some(error);
        self.peers[rank].changed.notify_waiters();
        self.peers[rank].sessions.release();
    }

    /// Waits until no link that has been dropped could still need to be resumed.
    pub async fn settle(&self) {
        for peer in self.peers.iter() {
            peer.sessions.settle().await;
        }
    }

    /// Blocks until the peers have what was sent on links since dropped, for at most `timeout`.
    pub fn flush(&self, timeout: Duration) {
        self.closer.wait(timeout);
    }

    fn is_remote(&self, rank: Rank) -> bool {
        self.network.hosts[rank] != self.network.hosts[self.rank()]
    }

    fn buffer_limit(&self) -> usize {
        buffer_limit(self.peers.len())
    }

    /// Has a connection to another host resumed whenever it drops.
    fn keep(&self, session: &Arc<Session>, peer: Rank, address: &Address, has_heartbeats: bool) {
        if self.is_remote(peer) && self.peers[peer].lost.lock().is_none() {
            let calls = self.peers[peer].sessions.add(session);
            let keeper = Keeper {
                session: Arc::clone(session),
                credentials: self.credentials.clone(),
                peer,
                address: address.clone(),
                heartbeat: self.network.heartbeat,
                has_heartbeats,
            };
            tokio::spawn(keeper.run(calls));
        }
    }

    async fn reach(
        &self,
        rank: Rank,
        address: &Address,
        purpose: Purpose,
        timeout: Duration,
    ) -> CommResult<Secured> {
        let peer = &self.peers[rank];
        if rank > self.rank() {
            return peer.until(|| peer.unclaimed.lock().get_mut(&purpose)?.pop_front()).await;
        }
        let patience = Patience { timeout, peer_is_up: true };
        tokio::select! {
            biased;
            stream = dial(&self.credentials, rank, address, purpose, patience) => {
                stream.map_err(|error| peer.lost.lock().clone().unwrap_or(error))
            }
            error = peer.loss() => Err(error),
        }
    }
}

/// Runs `attempts` side by side until one fails, and adds what each gives to `found`.
async fn gather<T: Send + 'static>(
    attempts: impl Iterator<Item: Future<Output = CommResult<(Rank, T)>> + Send + 'static>,
    found: &mut HashMap<Rank, T>,
) -> CommResult<()> {
    let mut tasks = JoinSet::from_iter(attempts);
    while let Some(outcome) = tasks.join_next().await {
        found.extend([outcome.expect("connecting does not panic")?]);
    }
    Ok(())
}

impl Peer {
    /// Waits until the peer is lost. It may have answered and left at once, so its answer gets time to arrive.
    async fn loss(&self) -> CommError {
        let Err(error) = self.until(|| None::<Infallible>).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
        error
    }

    /// Waits until `claim` yields a connection or the peer is lost.
    async fn until<T>(&self, claim: impl Fn() -> Option<T>) -> CommResult<T> {
        loop {
            let changed = self.changed.notified();
            if let Some(stream) = claim() {
                return Ok(stream);
            }
            if let Some(error) = self.lost.lock().clone() {
                return Err(error);
            }
            changed.await;
        }
    }
}
