//! Collective plans, their executor, and the traits for transports and backends.
//!
//! This crate opens no socket and reads no clock.

mod bootstrap;
mod device;
mod error;
mod transport;

pub use bootstrap::{Bootstrap, Store, StoreEntries};
pub use device::{
    AnyTensor, CopyEvent, DeviceBuffer, DeviceMemory, device_memory_for, register_device_memory,
};
pub use error::{CommError, CommResult, ErrorKind, RankList, warn};
pub use transport::{Interest, Link, LinkCost, RawSocket, Transport, Wakeup};

/// A process's number within a group, from 0.
pub type Rank = usize;

/// The number of processes in a group.
pub type WorldSize = usize;
