//! Collective plans, their executor, and the traits for transports and backends.
//!
//! This crate opens no socket and reads no clock. It is a part of `burnring`, and only what that
//! crate re-exports is stable.

mod any_tensor;
mod backend;
mod blocks;
mod bootstrap;
mod call;
mod card;
pub mod cbor;
#[doc(hidden)]
pub mod copy;
mod counters;
mod device;
mod error;
mod kernels;
mod library;
pub mod plan;
mod rank_list;
mod reduce_op;
mod reduction;
mod store;
mod transport;
mod warning;
pub mod wire;

pub use any_tensor::{AnyTensor, downcast_tensor};
pub use backend::Backend;
pub use bootstrap::Bootstrap;
pub use call::Call;
pub use card::{CardBackend, CardBuffer, CardId, CardStream, Event, Work};
pub use counters::Counters;
pub use device::{
    DeviceBuffer, DeviceMemory, PIECE_LEN, device_memory_for, register_device_memory, through_host,
};
pub use error::{CommError, CommResult, ErrorKind};
pub use library::{Composed, Library, wait_for};
pub use rank_list::RankList;
pub use reduce_op::ReduceOp;
pub use reduction::{Reduction, dtype_name};
pub use store::{Store, StoreEntries};
pub use transport::{Interest, Lender, Link, LinkCost, RawSocket, Transport, Wakeup};
pub use warning::{inform, one_line, warn};

/// A process's number within a group, from 0.
pub type Rank = usize;

/// The number of processes in a group.
pub type WorldSize = usize;
