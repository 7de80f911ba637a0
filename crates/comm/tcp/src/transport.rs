use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use burnring_core::{CommError, CommResult, ErrorKind, Link, Rank, RankList, Transport};
use tokio::runtime::Handle;

use crate::{Address, Endpoint};

/// How much longer a rank waits for a call than the caller keeps trying.
const CALLERS_HEAD_START: Duration = Duration::from_secs(1);

/// The transport that reaches every rank: one authenticated TCP connection for each pair.
#[derive(Clone)]
pub struct TcpTransport {
    endpoint: Arc<Endpoint>,
    addresses: Arc<[Address]>,
    runtime: Handle,
    timeout: Duration,
}

impl TcpTransport {
    /// Creates the transport of a job whose rank `i` listens at `addresses[i]`.
    ///
    /// Call this inside the runtime that serves `endpoint`. Handshakes run there, and links only
    /// while they resume.
    pub fn new(endpoint: Arc<Endpoint>, addresses: Arc<[Address]>, timeout: Duration) -> Self {
        Self { endpoint, addresses, runtime: Handle::current(), timeout }
    }

    async fn link_to(self, peers: Vec<Rank>) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
        let Self { endpoint, addresses, timeout, .. } = self;
        let me = endpoint.rank();
        let mut links = HashMap::new();
        let wanted = Vec::from_iter(peers.iter().map(|&peer| (peer, addresses[peer].clone())));
        let connecting = endpoint.link_to(wanted, timeout, &mut links);
        let Ok(outcome) = tokio::time::timeout(timeout + CALLERS_HEAD_START, connecting).await
        else {
            let missing: Vec<_> = peers.into_iter().filter(|it| !links.contains_key(it)).collect();
            let (list, address) = (RankList(&missing), &addresses[me]);
            let message =
                format!("{list} did not connect to rank {me} at {address} in {timeout:?}");
            return Err(CommError::new(ErrorKind::Startup, message).about(missing));
        };
        outcome.map(|()| links)
    }
}

impl Transport for TcpTransport {
    fn connect(&mut self, peers: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
        let me = self.endpoint.rank();
        if let Some(peer) = peers.iter().find(|&&peer| peer == me || peer >= self.addresses.len()) {
            let message = format!("rank {peer} is not a peer of rank {me}");
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        let (sender, receiver) = mpsc::channel();
        let linking = self.clone().link_to(peers.to_vec());
        self.runtime.spawn(async move { sender.send(linking.await).ok() });
        receiver.recv().unwrap_or_else(|_| {
            Err(CommError::new(ErrorKind::Aborted, format!("rank {me} has left the job")))
        })
    }
}
