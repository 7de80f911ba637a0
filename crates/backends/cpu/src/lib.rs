//! The runner for CPUs.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.

pub use burn_flex::{Flex, FlexDevice};
use burnring_router::Runner;

/// A runner on this process's CPUs, with Burn's [`Flex`] backend.
pub fn cpu() -> Runner {
    Runner::new::<Flex>(FlexDevice).named("cpu").in_host_memory()
}
