//! Settings, rendezvous, the key-value store and liveness.
//!
//! [`Settings`] and the environment become [`Resolved`], with which a process joins a [`Job`]. The
//! ranks meet at rank 0 once. From then on each has a control connection to every other, served by
//! a thread of its own, and rank 0 is no longer special. An elastic job also keeps a [`JoinListener`]
//! open, at which new processes wait to be let in.
//!
//! # Limits
//!
//! These bound what a caller or a faulty peer can cost. No memory is reserved for the length that a
//! control message claims until its bytes arrive.
//!
//! | What | Limit | Beyond the limit |
//! |---|---|---|
//! | Handshakes under way at a join listener | 128 | The oldest is dropped |
//! | Newcomers that wait at one rank | 128 | They ask again |
//! | A control message | 1 MiB + 4 KiB | The sender counts as lost |
//! | A notice, such as the reason for an abort | 64 KiB | It is not sent, with a warning |
//! | Control messages queued for one peer | 160 MiB | The peer counts as frozen |

mod cancel;
mod environment;
mod errors;
mod frame;
mod job;
mod join;
mod launcher;
mod mesh;
mod rendezvous;
mod runtime;
mod settings;
mod system;

pub use cancel::CancelOnDrop;
pub use job::Job;
pub use join::{Invitation, JoinListener, JoinRequest, JoiningRank};
pub use launcher::notes::{Note, Notes};
#[cfg(unix)]
pub use launcher::signals::hang_up_is_ignored;
pub use mesh::{Departure, Liveness, MAX_NOTICE_BYTES, Observer, StoreHold};
pub use rendezvous::{DEFAULT_PORT, Place, QUIET_PORTS, Reception};
pub use settings::check_variable_names;
pub use settings::{MAX_WORLD_SIZE, Resolved, Settings, read_token_file, timeout, trace_dir};
pub use system::reserve_descriptors;

/// One entry point for each decoder of bytes from the wire. None may panic.
#[doc(hidden)]
pub mod fuzz {
    pub use crate::join::fuzz_join_stream as join_stream;
    pub use crate::mesh::fuzz_control_stream as control_stream;
    pub use crate::rendezvous::fuzz_rendezvous_stream as rendezvous_stream;
}
