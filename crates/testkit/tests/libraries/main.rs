//! The backends over MPI and Gloo, on real processes. Each needs this crate's feature of its name.

#![cfg(unix)]

mod composed;
mod gloo;
mod job;
mod mpi;
mod promises;
