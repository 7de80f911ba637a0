use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, OwnedFd};

use burnring_core::{Interest, Link, LinkCost, Wakeup};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::ring::Rings;

/// The most that is written before the reader may start on it. The two copies then overlap.
const PIECE_LEN: usize = 16 << 10;

pub(super) struct SharedLink {
    rings: Rings,
    doorbell: OwnedFd,
    peer_gone: bool,
}

impl SharedLink {
    pub(super) fn new(rings: Rings, doorbell: OwnedFd) -> Self {
        Self { rings, doorbell, peer_gone: false }
    }

    fn wake_peer(&self) {
        if self.rings.take_sleeper() {
            // If the socket is full the peer will wake anyway, and if it has gone nobody need.
            let _ = net::send(&self.doorbell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }
}

impl Link for SharedLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.peer_gone {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let mut sent = 0;
        for part in parts {
            let wanted = part.len().min(PIECE_LEN);
            let vacant = self.rings.vacant(wanted)?;
            let count = wanted.min(vacant.len());
            vacant[..count].copy_from_slice(&part[..count]);
            self.rings.fill(count);
            sent += count;
            if count < part.len() {
                break;
            }
        }
        if sent == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.rings.publish();
        self.wake_peer();
        Ok(sent)
    }

    fn peek(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        match self.rings.arrived()? {
            [] if self.peer_gone => Err(io::ErrorKind::UnexpectedEof.into()),
            [] => Err(io::ErrorKind::WouldBlock.into()),
            bytes => Ok(bytes),
        }
    }

    fn consume(&mut self, count: usize) {
        if self.rings.release(count) {
            self.wake_peer();
        }
    }

    fn before_sleep(&mut self, interest: Interest) -> Wakeup {
        self.rings.announce_sleep();
        let readable = interest.read && !matches!(self.rings.arrived(), Ok([]));
        let writable = interest.write && !matches!(self.rings.vacant(1), Ok([]));
        if readable || writable || self.peer_gone {
            return Wakeup::Now;
        }
        Wakeup::Socket(self.doorbell.as_raw_fd(), Interest { read: true, write: false })
    }

    fn after_wakeup(&mut self) {
        match net::recv(&self.doorbell, &mut [0; 256], RecvFlags::DONTWAIT) {
            Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR) => {}
            Ok((0, _)) | Err(_) => self.peer_gone = true,
        }
    }

    fn cost(&self) -> LinkCost {
        LinkCost::MEMORY
    }
}
