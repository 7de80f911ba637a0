//! The runner for CPUs.
