//! Run a test on several ranks inside `cargo test`, and check a transport or a backend.
//!
//! ```
//! # use burnring_core::ReduceOp;
//! let sums = burnring_testkit::on_threads(3, |group| {
//!     group.all_reduce(vec![group.rank() as u32], ReduceOp::Sum).unwrap()
//! });
//! assert_eq!(sums, [[3], [3], [3]]);
//! ```

pub mod card;
pub mod conformance;
mod processes;
mod ranks;
#[cfg(feature = "runners")]
pub mod runners;
#[cfg(test)]
mod simulator;
mod skip;
mod threads;

pub use ranks::{Ranks, on_processes, on_threads};
#[doc(hidden)]
pub use skip::{find_or_skip, has_memory_or_skip, skip, skip_unavailable};
