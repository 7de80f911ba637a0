//! Devices in other processes. Rank 0 of a group drives, and every other rank serves its runners.
//!
//! Each pair of ranks has a `link` on a subgroup of its own, since a group ends with any of its
//! members: a lost worker thus ends only its own links. The threads that read links never wait for
//! a device, so a busy device holds up neither its neighbours nor the tensors that it is waiting for.
//!
//! Commands travel in versioned postcard batches, with tensors beside them as the group's own
//! messages. Ranks of different versions refuse each other at the start.

mod device;
mod lanes;
mod link;
mod mesh;
mod sums;
mod wording;
mod worker;

pub(crate) use device::RemoteDevice;
pub(crate) use link::violation;
pub(crate) use mesh::{Mesh, Reader};
pub use worker::serve;
