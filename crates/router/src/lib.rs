//! One Burn program on devices in any process.
//!
//! From the top down: `backend` makes a Burn backend of any [`RunnerChannel`]. `devices` is the
//! built-in channel, which gives each [`Runner`] a thread and a queue. `remote` carries those queues
//! to other processes, and `collective` reduces across them.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.

mod backend;
mod channel;
mod collective;
mod devices;
mod remote;
mod runner;
mod sync;
mod tensor;

pub use backend::Router;
pub use channel::{
    HostBridge, MultiBackendBridge, RunnerChannel, RunnerClient, TensorHandle, client,
};
pub use devices::{Bridge, Channel, Client, MovingTensor, RouterDevice};
pub use remote::{Workers, serve};
pub use runner::{DeviceLoss, Runner, failing_op};
pub use tensor::{RouterTensor, new_id};

/// The parts of Burn that the router's traits speak of.
pub mod burn {
    pub use burn_backend as backend;
    pub use burn_ir as ir;
    pub use burn_std::future::DynFut;
}
