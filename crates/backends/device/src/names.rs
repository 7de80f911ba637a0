//! The choices that a user makes by name.

use std::fmt;
use std::str::FromStr;

use burnring_core::{CommError, CommResult, ErrorKind};
use serde::Serialize;

/// A kind of device. It parses from its name, and prints as that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// A GPU if there is one, else the CPU. It is never a software adapter.
    #[default]
    Auto,
    /// Burn's Flex backend.
    Cpu,
    /// A GPU that wgpu reaches, or a software adapter if there is no such GPU.
    Wgpu,
    /// An NVIDIA card, through CUDA. `Auto` takes only these if there are any.
    Cuda,
}

/// How packed tensors get between a GPU and the memory that a collective works on. It parses from its
/// name, and prints as that.
///
/// Pieces are reduced in a `SharedBuffer`, which the other ranks of the host read in place. Two
/// such buffers serve a bucket of any size, and are kept for the next. The staged route makes two
/// copies on the host, and the imported route none. Ranks on different routes can be in one call.
///
/// Importing needs a driver with `VK_EXT_external_memory_host` that accepts shared memory. AMD's
/// Linux driver has the extension but takes only anonymous memory, so each GPU is tested with a
/// real copy as it is opened. [`describe`](crate::describe()) tells which route it took, and why.
///
/// The trainer's `bf16_gradients` converts each piece on the host. That takes four buffers, and
/// `host_bytes_copied` does not count it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Route {
    /// Imported if the build and the driver allow it, else staged.
    #[default]
    Auto,
    /// Through buffers of the driver's, which the host copies from and to.
    Staged,
    /// The GPU copies straight to and from that memory. It needs the feature `vulkan`.
    Imported,
}

impl FromStr for Kind {
    type Err = CommError;

    fn from_str(name: &str) -> CommResult<Self> {
        named(name, "kind of device", &[Self::Auto, Self::Cpu, Self::Wgpu, Self::Cuda])
    }
}

impl FromStr for Route {
    type Err = CommError;

    fn from_str(name: &str) -> CommResult<Self> {
        named(name, "route", &[Self::Auto, Self::Staged, Self::Imported])
    }
}

fn named<T: Copy + fmt::Display>(name: &str, what: &str, all: &[T]) -> CommResult<T> {
    let names: Vec<String> = all.iter().map(T::to_string).collect();
    let place = names.iter().position(|known| known.eq_ignore_ascii_case(name.trim()));
    place.map(|place| all[place]).ok_or_else(|| {
        let message = format!("{name:?} is no {what}: use one of {}", names.join(", "));
        CommError::new(ErrorKind::InvalidSetting, message)
    })
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
