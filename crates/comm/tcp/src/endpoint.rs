use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use burnring_core::{CommError, CommResult, Rank};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::closer::Closer;
use crate::{Acceptor, Address, Call, Credentials, Listener, Patience, Purpose, dial};

/// How many connections of one peer, for one purpose, may wait for this rank to ask for them.
const UNCLAIMED_PER_PEER: usize = 16;

/// A rank's place in a job's network: it connects the rank to any of its peers.
///
/// Of two ranks the higher calls the lower. Their connections pair up in the order asked for.
pub struct Endpoint {
    credentials: Credentials,
    peers: Arc<[Peer]>,
    pub(crate) closer: Arc<Closer>,
    _acceptor: Acceptor,
}

#[derive(Default)]
struct Peer {
    unclaimed: Mutex<HashMap<Purpose, VecDeque<TcpStream>>>,
    lost: Mutex<Option<CommError>>,
    changed: Notify,
}

impl Endpoint {
    /// Starts to admit the job's ranks at `listener`. Call this inside a tokio runtime.
    pub fn open(
        listener: &Listener,
        credentials: Credentials,
        world_size: usize,
    ) -> io::Result<Arc<Self>> {
        let peers: Arc<[Peer]> = (0..world_size).map(|_| Peer::default()).collect();
        let callers = Arc::clone(&peers);
        let admit = move |call: Call, stream| {
            let Some(peer) = callers.get(call.from) else { return };
            let mut unclaimed = peer.unclaimed.lock();
            let queue = unclaimed.entry(call.purpose).or_default();
            if queue.len() < UNCLAIMED_PER_PEER {
                queue.push_back(stream);
                peer.changed.notify_waiters();
            }
        };
        let _acceptor = listener.serve(credentials.clone(), world_size, admit)?;
        Ok(Arc::new(Self { credentials, peers, closer: Arc::default(), _acceptor }))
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
        connected: &mut HashMap<Rank, TcpStream>,
    ) -> CommResult<()> {
        let mut tasks = JoinSet::new();
        for (rank, address) in peers {
            let this = Arc::clone(self);
            tasks.spawn(async move { (rank, this.reach(rank, &address, purpose, timeout).await) });
        }
        while let Some(outcome) = tasks.join_next().await {
            let (rank, stream) = outcome.expect("connecting does not panic");
            connected.insert(rank, stream?);
        }
        Ok(())
    }

    /// Ends every wait for `rank`, now and later, with `error`.
    pub fn give_up_on(&self, rank: Rank, error: CommError) {
        *self.peers[rank].lost.lock() = Some(error);
        self.peers[rank].changed.notify_waiters();
    }

    /// Blocks until the peers have what was sent on links since dropped, for at most `timeout`.
    pub fn flush(&self, timeout: Duration) {
        self.closer.wait(timeout);
    }

    async fn reach(
        &self,
        rank: Rank,
        address: &Address,
        purpose: Purpose,
        timeout: Duration,
    ) -> CommResult<TcpStream> {
        let peer = &self.peers[rank];
        if rank > self.rank() {
            return peer.until(|| peer.unclaimed.lock().get_mut(&purpose)?.pop_front()).await;
        }
        let patience = Patience { timeout, peer_is_up: true };
        let lost = async {
            let lost = peer.until(|| None).await;
            // A peer may take the call and leave at once. Its answer is then already on the way.
            tokio::time::sleep(Duration::from_millis(100)).await;
            lost
        };
        tokio::select! {
            biased;
            stream = dial(&self.credentials, rank, address, purpose, patience) => {
                stream.map_err(|error| peer.lost.lock().clone().unwrap_or(error))
            }
            lost = lost => lost,
        }
    }
}

impl Peer {
    /// Waits until `claim` yields a connection or the peer is lost.
    async fn until(&self, claim: impl Fn() -> Option<TcpStream>) -> CommResult<TcpStream> {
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
