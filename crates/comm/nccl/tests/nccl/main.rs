//! The NCCL backend on the double in `tests/double`, and on the real library as far as that goes
//! without a card.

#![cfg(target_os = "linux")]

mod buffers;
mod calls;
mod failures;
mod framework;
mod harness;
mod loading;
mod real;
