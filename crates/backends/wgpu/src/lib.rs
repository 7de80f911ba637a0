//! Device memory and a runner for GPUs, through wgpu.
//!
//! A [`Gpu`] is an opened [`Adapter`], which Burn computes on. Its tensors are packed as a `bucket`,
//! whose pieces reach the host through the `slot`s of its `staging`. All of our calls on the device go
//! through its `queue`, which turns every kind of failure into an error.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.

mod adapter;
mod bucket;
mod gpu;
mod queue;
#[cfg(feature = "router")]
mod runner;
mod staging;
mod validation;
// On Apple's systems wgpu has Metal and no Vulkan.
#[cfg(all(feature = "vulkan", not(target_vendor = "apple")))]
mod vulkan;
#[cfg(not(all(feature = "vulkan", not(target_vendor = "apple"))))]
#[path = "no_vulkan.rs"]
mod vulkan;

pub use adapter::{Adapter, adapters};
pub use burnring_cube as cube;
pub use gpu::{Gpu, Request};
#[cfg(feature = "router")]
pub use runner::runner;
pub use validation::Message;
pub use wgpu;
