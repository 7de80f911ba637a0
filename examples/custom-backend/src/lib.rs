//! The worked example of burnring's guide to writing a backend. Each part can be copied alone.
//!
//! | File | Has |
//! |---|---|
//! | `transport.rs` | The transport `unix`, over Unix sockets |
//! | `backend.rs` | The backend `fabric`, which reduces a card's memory where it lies |
//! | `memory.rs` | Device memory for a [`Card`] |
//! | `channel.rs` | The router's channel [`Inline`] |
//! | `sockets.rs` | The connections that the transport and the backend both start from |
//! | `card.rs` | A simulated accelerator, in the place of your device's driver |

mod backend;
mod card;
mod channel;
mod memory;
mod sockets;
mod transport;

use burnring::CommResult;
use burnring::extend::{register_backend, register_transport};

pub use card::{Array, Card};
pub use channel::{Inline, InlineClient, Slot};
pub use memory::open_card;

/// Lets the settings name the transport and the backend. Every rank calls it before it joins a job.
pub fn register() -> CommResult<()> {
    register_transport("unix", |job| Ok(Box::new(transport::UnixSockets { job })))?;
    register_backend("fabric", |group| Ok(Box::new(backend::Fabric::open(&*group)?)))
}
