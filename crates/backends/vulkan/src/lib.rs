//! An inventory of GPUs, and host memory imported into them, through Vulkan.
//!
//! The Vulkan loader is opened at run time, so a program that has this crate starts without it. This
//! is a part of `burnring`, and only what that crate re-exports is stable.
//!
//! Errors are lines of text, since all that a caller can do is to show one and go on without Vulkan.
#![allow(unsafe_code)]

mod import;
mod inventory;
mod validation;

pub use ash;
pub use import::{ImportedBuffer, Importer};
pub use inventory::{GpuKind, VulkanGpu, describe, inventory};
pub use validation::watch_validation;

/// The version that has UUIDs and external memory with no extension.
const VERSION: u32 = ash::vk::API_VERSION_1_1;
