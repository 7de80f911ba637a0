//! Tests of the `burnring` program, on real processes.

#![cfg(target_os = "linux")]

mod bench;
mod cleanup;
mod doctor;
mod elastic;
mod finetune;
mod freezes;
mod hosts;
mod launchers;
mod logs;
mod output;
mod saving;
mod serve;
mod start;
mod support;
mod trace_files;
mod trace_jobs;
mod variables;
