//! The backends over MPI and Gloo, on real processes. Each needs this crate's feature of its name.
//!
//! ```text
//! cargo test -p burnring-testkit --features mpi,gloo --test libraries
//! ```
//!
//! This runs the conformance suite on 1 to 4 processes, and checks buffers over 4 GiB, killed and
//! frozen ranks, aborts, deadlines and three hosts, which are network namespaces. CI has Open MPI
//! and Gloo, and MPICH has been run outside it. `cargo xtask test` includes these tests, and prints
//! `SKIPPED` for a library that is not installed. A plain `cargo build --workspace` needs both
//! libraries.

#![cfg(unix)]

mod composed;
mod gloo;
mod job;
mod mpi;
mod promises;
