//! The backend over NVIDIA's NCCL.
//!
//! NCCL and the CUDA driver are loaded at run time, so this builds with neither installed. This crate
//! is a part of `burnring`, and only what that crate re-exports is stable.

mod backend;
mod bindings;
mod buffer;
mod card;
mod communicator;
mod environment;
mod staged;
mod step;
mod turns;
mod watch;

use burnring_core::CommResult;

pub use backend::open;
pub use buffer::{CudaBuffer, Producer};
pub use card::{card_count, card_for};

/// Loads NCCL and returns its version, such as `2.30.7`. That needs no driver and no card.
pub fn version() -> CommResult<String> {
    bindings::Nccl::get()?.version()
}
