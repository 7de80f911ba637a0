//! Encrypted TCP connections and the TCP transport.
//!
//! A rank has one [`Listener`]. Whoever calls it must pass a handshake that proves knowledge of a
//! [`Key`], or on loopback with no token be the same user, and the two then have a [`Channel`]. An
//! [`Endpoint`] connects a rank to its peers that way, both for the control mesh and for the
//! [`TcpTransport`], whose links use the sockets directly, with no runtime in between.
//!
//! A channel has two layers. Its *records* are encrypted, and travel on a *session*, a stream of
//! bytes that between hosts outlives its socket.

mod address;
mod backlog;
mod channel;
mod cipher;
mod closer;
mod dial;
mod distance;
mod endpoint;
mod handshake;
mod interface;
mod keeper;
mod key;
mod link;
mod listener;
mod owner;
mod records;
mod same_user;
mod secured;
mod session;
mod sessions;
mod socket;
mod transport;

pub use address::Address;
pub use channel::Channel;
pub use cipher::Encryption;
pub use dial::{Miss, Patience, dial, dial_once};
pub use endpoint::{Endpoint, Network};
pub use handshake::{Call, Credentials, JobId, Purpose};
pub use interface::{Interface, interface_address, interfaces, is_local};
pub use keeper::Heartbeat;
pub use key::Key;
pub use listener::{Acceptor, Listener};
pub use owner::Owner;
pub use secured::Secured;
pub use sessions::Report;
pub use transport::TcpTransport;

/// One entry point for each decoder of bytes from the wire. None may panic.
#[doc(hidden)]
pub mod fuzz {
    pub use crate::handshake::fuzz::{hello, reply};
}
