//! Routed devices as ordinary Burn devices.
//!
//! `burn::Tensor` reaches a backend from outside Burn only as a remote device. So a [`GatewayServer`]
//! speaks Burn's remote protocol, and a [`Gateway`] is one on loopback together with its clients.
//!
//! It hands each operation to the router as it arrives. Burn's own server would first run it through
//! an interpreter, which panics on some, such as a cast of integers, and then loses every tensor of
//! the device.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.
//!
//! Burn's own backend tests, which are not published as a crate, run against `burnring serve
//! --no-token` with `BURN_DEVICE=remote`, which cannot present a token. Of the `tensor` and
//! `autodiff` tests of Burn 0.22.0-pre.2, in f32 and with no quantization or checkpointing, 27
//! files do not compile against 0.22.1. Of the rest, 1,537 tests pass on one CPU device, and two of
//! `roll` fail, as they do on Flex directly.

mod gateway;
mod host;
mod options;
mod protocol;
mod reminders;
mod server;
mod session;

pub use gateway::Gateway;
pub use options::GatewayOptions;
pub use server::GatewayServer;
