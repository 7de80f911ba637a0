//! The card backend over NVIDIA's NCCL.
//!
//! NCCL is loaded at run time, so this builds with none installed. This crate is a part of `burnring`,
//! and only what that crate re-exports is stable.

mod arithmetic;
mod backend;
mod bindings;
mod communicator;
mod environment;
mod launch;
mod start;

use burnring_core::CommResult;

pub use burnring_cuda::{API, CudaBuffer, card_count, card_for, has_driver};
pub use start::open;

/// Loads NCCL and returns its version, such as `2.30.7`. That needs no driver and no card.
pub fn version() -> CommResult<String> {
    bindings::Nccl::get()?.version()
}

/// Fails if NCCL is certain not to start on this machine.
pub fn check_machine() -> CommResult<()> {
    environment::check().and_then(|()| card_count().map(drop))
}
