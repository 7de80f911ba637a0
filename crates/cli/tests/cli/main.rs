//! Tests of the `burnring` program, on real processes.

#![cfg(target_os = "linux")]

mod cleanup;
mod output;
mod start;
mod support;
