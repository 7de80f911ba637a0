//! The shared-memory transport.
//!
//! Each pair of ranks on a host shares one anonymous file with a queue for each direction.
//! The file is handed over on a Unix socket that has no path either, so nothing outlives a crash and
//! the size of `/dev/shm` does not matter. The socket stays open, to wake a rank that sleeps, to
//! tell it when its peer has gone, and to hand over the files of [`SharedBuffer`]s.
//!
//! The file is a sealed, preallocated memfd, so no access to it can raise SIGBUS. A header and up
//! to 24 bytes of payload travel in the one cache line that the reader waits on. Longer payloads go
//! through a ring of 1 MiB. Rings are shorter from 4 ranks on a host, so that a rank maps at most
//! 22 MiB up to 512 ranks.
//!
//! In a call that is too long to be eager, a frame of 8 KiB or more that lies in a [`SharedBuffer`] is
//! *lent*: the peer maps the buffer for reading, and the queue carries only the frame's place. A block that the call goes on to
//! overwrite is copied instead, which is also faster. A call ends once its loans are back, and
//! recalls them if it fails. A late reader sees the recall after reading, and waits for the notice
//! of the failure.
//!
//! Loom runs the queue, the wake-ups and the recall, and each test fails when its orderings are
//! weakened.

mod alignment;
mod buffer;
#[cfg(target_os = "linux")]
mod linux;

use std::sync::Arc;

use burnring_core::{Bootstrap, Transport};

pub use buffer::SharedBuffer;

/// Opens the transport, or returns `None` on a system that does not have it.
pub fn open(bootstrap: Arc<dyn Bootstrap>) -> Option<Box<dyn Transport>> {
    cfg_select! {
        target_os = "linux" => Some(Box::new(linux::SharedMemory::new(bootstrap))),
        _ => {
            drop(bootstrap);
            None
        }
    }
}

/// Checks that this process can make shared memory.
pub fn probe() -> std::io::Result<()> {
    cfg_select! {
        target_os = "linux" => linux::probe(),
        _ => Err(std::io::Error::other("only Linux has this transport")),
    }
}
