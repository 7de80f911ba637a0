//! A backend with connections of its own, which can reach into a card as a GPU's fabric does.

use std::any::Any;
use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use burnring::extend::{
    Backend, Bootstrap, Call, DeviceBuffer, PIECE_LEN, Reduction, through_host,
};
use burnring::{CommError, CommResult, ErrorKind, Rank, WorldSize};

use crate::memory::Bucket;
use crate::sockets;

pub struct Fabric {
    rank: Rank,
    sockets: HashMap<Rank, UnixStream>,
    aborted: OnceLock<CommError>,
}

impl Fabric {
    pub fn open(group: &dyn Bootstrap) -> CommResult<Self> {
        let rank = group.rank();
        let peers: Vec<Rank> = (0..group.world_size()).filter(|&peer| peer != rank).collect();
        if let Some(peer) = peers.iter().find(|&&peer| group.host_of(peer) != group.host_of(rank)) {
            let message = format!("rank {peer} is on another host: use BURNRING_BACKEND=native");
            return Err(CommError::new(ErrorKind::Startup, message));
        }
        let sockets = sockets::connect(group, &peers)?;
        for socket in sockets.values() {
            socket.set_nonblocking(false).map_err(sockets::failed)?;
        }
        Ok(Self { rank, sockets, aborted: OnceLock::new() })
    }

    fn check_aborted(&self) -> CommResult<()> {
        self.aborted.get().cloned().map_or(Ok(()), Err)
    }

    fn send(&self, call: &Call, peer: Rank, bytes: &[u8]) -> CommResult<()> {
        let mut socket = &self.sockets[&peer];
        let sent = socket.set_write_timeout(call.timeout).and_then(|()| socket.write_all(bytes));
        sent.map_err(|error| self.explain(peer, &error))
    }

    fn receive(&self, call: &Call, peer: Rank, bytes: &mut [u8]) -> CommResult<()> {
        let mut socket = &self.sockets[&peer];
        let read = socket.set_read_timeout(call.timeout).and_then(|()| socket.read_exact(bytes));
        read.map_err(|error| self.explain(peer, &error))
    }

    fn explain(&self, peer: Rank, error: &io::Error) -> CommError {
        let (kind, message) = match error.kind() {
            io::ErrorKind::WouldBlock => (ErrorKind::Timeout, format!("rank {peer} is too late")),
            _ => (ErrorKind::Backend, format!("the socket to rank {peer} failed: {error}")),
        };
        self.check_aborted().err().unwrap_or_else(|| CommError::new(kind, message).about([peer]))
    }
}

impl Backend for Fabric {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn world_size(&self) -> WorldSize {
        self.sockets.len() + 1
    }

    fn abort(&self, cause: &CommError) {
        self.aborted.get_or_init(|| cause.clone());
        for socket in self.sockets.values() {
            // This wakes a thread that is blocked on the socket. It fails only if the peer has gone.
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Rank 0 does all the arithmetic, so every rank gets the same bits.
    fn all_reduce(&self, call: &Call, data: &mut [u8], reduction: Reduction) -> CommResult<()> {
        self.check_aborted()?;
        if self.rank != 0 {
            self.send(call, 0, data)?;
            return self.receive(call, 0, data);
        }
        let mut other = vec![0; data.len()];
        for peer in 1..self.world_size() {
            self.receive(call, peer, &mut other)?;
            reduction.apply(data, &other);
        }
        (1..self.world_size()).try_for_each(|peer| self.send(call, peer, data))
    }

    /// Pairs meet in order of rank, and the lower one sends first, so full sockets cannot deadlock.
    fn all_to_all(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> CommResult<()> {
        self.check_aborted()?;
        for (peer, (input, output)) in inputs.iter().zip(outputs).enumerate() {
            if peer == self.rank {
                output.copy_from_slice(input);
            } else if peer > self.rank {
                self.send(call, peer, input)?;
                self.receive(call, peer, output)?;
            } else {
                self.receive(call, peer, output)?;
                self.send(call, peer, input)?;
            }
        }
        Ok(())
    }

    fn all_reduce_device(
        &self,
        call: &Call,
        buffer: &mut dyn DeviceBuffer,
        reduction: Reduction,
    ) -> CommResult<()> {
        let reduce = |piece: &mut [u8]| self.all_reduce(call, piece, reduction);
        let Some(bucket) = (buffer as &mut dyn Any).downcast_mut::<Bucket>() else {
            return through_host(call, buffer, reduce);
        };
        // These are the pieces of a rank that goes through the host, so the two can be in one call.
        bucket.whole.in_place(|bytes| bytes.chunks_mut(PIECE_LEN).try_for_each(reduce))?;
        // A failed card is reported last, when no other rank is waiting for this one.
        Ok(bucket.wait(call.timeout)?)
    }
}
