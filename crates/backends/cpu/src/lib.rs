//! The runner for CPUs.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.

pub use burn_flex::{Flex, FlexDevice};
use burnring_router::Runner;

/// A runner on this process's CPUs, with Burn's [`Flex`] backend.
///
/// Flex has one random generator for each process, and two CPU devices of one process draw from it
/// in whatever order their threads run. For a seed to give the same values, `sync` one device
/// before the other draws.
pub fn cpu() -> Runner {
    Runner::new::<Flex>(FlexDevice).named("cpu").in_host_memory()
}
