//! Operations as state machines over links.
//!
//! Nothing here blocks. The owner of an operation calls its `advance` until it is done, and between
//! calls may sleep on what [`Links::wakeups`] names. Any number of operations share the links.

mod blocks;
mod body;
mod context;
mod execution;
mod frame;
mod handshake;
mod inbox;
mod incoming;
mod links;
mod loopback;
mod message;
mod outbox;
mod parking;
mod queues;
#[cfg(test)]
mod tests;
mod window;

pub use blocks::Blocks;
pub use context::Start;
pub use execution::{Execution, Outcome};
pub use frame::Stream;
pub use links::{Altered, LinkError, Links};
pub use message::{EAGER_LEN, Receiving, Sending};
pub use queues::Line;
