//! A transport over Unix sockets, between the ranks of one host.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, IoSlice, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use burnring::extend::{Bootstrap, Interest, Link, Transport, Wakeup};
use burnring::{CommResult, Rank};

use crate::sockets;

const BUFFER_LEN: usize = 64 << 10;

pub struct UnixSockets {
    pub job: Arc<dyn Bootstrap>,
}

impl Transport for UnixSockets {
    fn reaches(&self, peer: Rank) -> bool {
        self.job.host_of(peer) == self.job.host_of(self.job.rank())
    }

    fn connect(&mut self, peers: &[Rank]) -> CommResult<HashMap<Rank, Box<dyn Link>>> {
        let mut links: HashMap<Rank, Box<dyn Link>> = HashMap::new();
        for (peer, socket) in sockets::connect(&*self.job, peers)? {
            socket.set_nonblocking(true).map_err(sockets::failed)?;
            links.insert(peer, Box::new(UnixLink(BufReader::with_capacity(BUFFER_LEN, socket))));
        }
        Ok(links)
    }
}

/// Only reads are buffered, since what `send` takes must arrive with no further call.
struct UnixLink(BufReader<UnixStream>);

impl Link for UnixLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.get_mut().write_vectored(parts)
    }

    fn peek(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        self.0.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        self.0.consume(count);
    }

    fn recv(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }

    fn before_sleep(&mut self, interest: Interest) -> Wakeup {
        // The socket knows nothing of the bytes that are already in the buffer.
        if interest.read && !self.0.buffer().is_empty() {
            return Wakeup::Now;
        }
        Wakeup::Socket(self.0.get_ref().as_raw_fd(), interest)
    }
}
