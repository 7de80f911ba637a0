//! The parts of `cargo xtask` that tests use too: several "hosts" on one Linux machine, and the
//! benchmark.

#[cfg(target_os = "linux")]
pub mod bench;
mod namespaces;
#[cfg(target_os = "linux")]
mod relay;

pub use namespaces::Hosts;
