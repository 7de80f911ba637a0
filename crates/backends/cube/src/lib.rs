//! What the GPU backends share: the way from Burn's tensors to CubeCL's and back.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.

mod layout;
mod raw;

use std::any::Any;
use std::fmt;

use burn::tensor::Device;

pub use burn_cubecl::tensor::CubeTensor;
pub use layout::{Layout, concatenated};
pub use raw::{from_raw, into_raw};

/// Whether `asked` is `device`, with or without autodiff.
pub fn is_device(asked: &dyn Any, device: &Device) -> bool {
    asked.downcast_ref::<Device>().is_some_and(|asked| asked.clone().without_autodiff() == *device)
}

/// Joins the lines of one of Burn's messages.
pub fn one_line(text: impl fmt::Display) -> String {
    text.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}
