//! Picks each rank's device: a GPU if there is one, else the CPU.
//!
//! ```
//! # use burnring_device as device;
//! # use burnring_group::ProcessGroup;
//! let group = ProcessGroup::from_env()?;
//! let device = device::pick(&group)?;
//! println!("rank {} computes on {}", group.rank(), device::describe(&device));
//! # Ok::<(), burnring_core::CommError>(())
//! ```
//!
//! Collectives take tensors of any Burn device. Those of a GPU that is opened here are also packed on
//! the GPU, and cross to the host in pieces while earlier pieces are reduced.
//!
//! This module needs no Vulkan, and exists in a build with no GPU feature, where it gives the CPU.
//!
//! # Collectives on wgpu
//!
//! A collective or a message on a tensor reads the whole tensor and writes the whole result. An
//! `_async` call does both on another thread.
//!
//! `pack` submits the kernels that write its tensors and does not wait for them, though Burn may
//! pause there when it is 512 kernels ahead of the GPU. A bucket crosses in pieces of 4 MiB, by a
//! [`Route`], and each wait is for one submission and not for the whole device. The results
//! overwrite the inputs, so a bucket takes no more GPU memory. There are two exceptions, each of
//! which costs a copy on the GPU: a tensor of which you keep a clone, and a bucket of 16-bit
//! tensors with odd lengths.
//!
//! A GPU that you open through Burn works too, but its tensors are packed in host memory, with one
//! read for each.
//!
//! # Failures on wgpu
//!
//! If a rank's GPU fails before a collective, or during a packed one, every rank gets the same root
//! cause. A `Handle` comes back `Errored`, and any other value as an error of the kind
//! `ErroredInput`. The group stays usable.
//!
//! | Root cause | What is lost |
//! |---|---|
//! | `the GPU is out of memory: …` | The tensor that needed it, and what is computed from that |
//! | `the device was lost: wgpu refused a call: …` | The device, since wgpu drops a whole submission |
//! | `the device was lost: …` | The device |
//!
//! - After a loss, [`pick`] and [`Options::open`] give a new device on the same adapter.
//! - burnring's own copies and reads fail when the device is lost, or after `BURNRING_TIMEOUT`.
//!   Burn's reads and syncs, such as your `into_data`, may never return if the driver loses the
//!   device while they wait. On a routed GPU, the router's timeout ends such a wait.
//! - If the upload of an unpacked collective's result fails, only that rank's tensor has the error.
//! - Loss has been tested only by destroying the device through wgpu, never by a driver's reset.
//!
//! # Burn's features
//!
//! Burn's `fusion` may be on or off, and burnring needs no feature to match. Burn 0.22 itself can
//! give 0 for a tensor of one element if it fuses that tensor's operation with one on an empty
//! tensor.
//!
//! Burn's `vulkan` and `metal` shader compilers need a device that Burn opens itself, so the route
//! is then the staged one and there are no validation layers. That has not been run.

mod adapter;
#[cfg(feature = "cuda")]
mod cuda;
mod describe;
mod description;
mod host;
mod listing;
mod names;
mod options;
mod visibility;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use adapter::Adapter;
pub use describe::describe;
pub use description::{Description, ValidationMessage};
pub use listing::adapters;
pub use names::{Kind, Route};
pub use options::{Options, pick};
