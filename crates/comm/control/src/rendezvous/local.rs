//! Moves the control connections within a host from TCP to Unix sockets.
//!
//! A firewall can reset a TCP connection even on loopback. A Unix socket ends only when its process
//! lets go of it, and loses nothing that was sent before, so its end is proof of an exit.
//!
//! Each rank calls its lower neighbours and sends a secret of the job, without waiting for an answer.
//! The ranks then tell each other who succeeded, so a listener knows which calls are waiting for it.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::unix::net::UnixListener;

use burnring_core::Rank;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use super::Layout;
use crate::mesh::Connection;

/// As much as a TCP connection holds for a peer that is not reading, if the system allows it.
const SEND_BUFFER: usize = 4 << 20;

pub(super) struct LocalSockets<'a> {
    layout: &'a Layout,
    rank: Rank,
    listener: Option<UnixListener>,
    called: Vec<(Rank, UnixStream)>,
}

impl<'a> LocalSockets<'a> {
    pub(super) fn listen(layout: &'a Layout, rank: Rank) -> Self {
        let mut this = Self { layout, rank, listener: None, called: Vec::new() };
        if this.neighbours().next().is_some() {
            let listener = tokio::net::UnixListener::bind(this.path(rank));
            this.listener = listener.and_then(|listener| listener.into_std()).ok();
        }
        this
    }

    /// Call this once all ranks listen. Returns whether this rank is ready to do without TCP.
    pub(super) async fn call(&mut self) -> bool {
        for peer in Vec::from_iter(self.neighbours().filter(|peer| *peer < self.rank)) {
            let Ok(mut stream) = UnixStream::connect(self.path(peer)).await else { return false };
            if stream.write_all(&self.secret(self.rank, peer)).await.is_err() {
                return false;
            }
            self.called.push((peer, stream));
        }
        self.listener.is_some()
    }

    /// Replaces the connection to each neighbour, if both ranks are `ready`.
    pub(super) fn replace(
        mut self,
        ready: &[bool],
        mut connections: HashMap<Rank, Connection>,
    ) -> io::Result<HashMap<Rank, Connection>> {
        let Some(listener) = self.listener.as_ref().filter(|_| ready[self.rank]) else {
            return Ok(connections);
        };
        let mut adopt = |peer, stream: UnixStream| {
            let _ = rustix::net::sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER);
            connections.insert(peer, Connection::Unix(stream));
        };
        let callers = self.neighbours().filter(|peer| *peer > self.rank && ready[*peer]);
        let mut expected: HashMap<_, _> =
            callers.map(|peer| (self.secret(peer, self.rank), peer)).collect();
        while !expected.is_empty() {
            let (mut stream, mut secret) = (listener.accept()?.0, [0; 32]);
            stream.set_nonblocking(true)?;
            // Anyone else is dropped, and is sent nothing.
            if stream.read_exact(&mut secret).is_ok()
                && let Some(peer) = expected.remove(&secret)
            {
                adopt(peer, UnixStream::from_std(stream)?);
            }
        }
        for (peer, stream) in self.called.drain(..).filter(|(peer, _)| ready[*peer]) {
            adopt(peer, stream);
        }
        Ok(connections)
    }

    fn neighbours(&self) -> impl Iterator<Item = Rank> {
        let hosts = &self.layout.hosts;
        (0..hosts.len()).filter(|peer| *peer != self.rank && hosts[*peer] == hosts[self.rank])
    }

    /// Only the job's ranks can work it out, so no stranger takes it first.
    fn path(&self, rank: Rank) -> String {
        let digest = self.derive(&format!("socket of {rank}"));
        let folder = if IS_ABSTRACT { "\0" } else { "/tmp/" };
        format!("{folder}burnring-{:032x}", u128::from_le_bytes(digest.as_chunks().0[0]))
    }

    fn secret(&self, caller: Rank, listener: Rank) -> [u8; 32] {
        self.derive(&format!("{caller} calls {listener}"))
    }

    fn derive(&self, purpose: &str) -> [u8; 32] {
        self.layout.key.derive(&[b"control", &self.layout.job, purpose.as_bytes()])
    }
}

/// Linux has names that are no files, and that reach as far as loopback does.
const IS_ABSTRACT: bool = cfg!(target_os = "linux");

impl Drop for LocalSockets<'_> {
    fn drop(&mut self) {
        if !IS_ABSTRACT && self.listener.is_some() {
            let _ = std::fs::remove_file(self.path(self.rank));
        }
    }
}
