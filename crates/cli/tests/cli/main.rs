//! Tests of the `burnring` program, on real processes.

#![cfg(target_os = "linux")]

mod bench;
mod cleanup;
mod doctor;
mod elastic;
mod hosts;
mod launchers;
mod output;
mod serve;
mod start;
mod support;
mod trace_files;
mod trace_jobs;
