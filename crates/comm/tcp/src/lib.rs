//! Encrypted TCP connections and the TCP transport.
//!
//! A rank has one [`Listener`]. Whoever calls it must pass a handshake that proves knowledge of a
//! [`Key`], or on loopback with no token be the same user, and the two then have a [`Channel`]. An
//! [`Endpoint`] connects a rank to its peers that way, both for the control mesh and for the
//! [`TcpTransport`], whose links use the sockets directly, with no runtime in between.
//!
//! A channel has two layers. Its *records* are encrypted, and travel on a *session*, a stream of
//! bytes that between hosts outlives its socket.
//!
//! # Cryptography
//!
//! - A rank that calls rank 0, or a newcomer that calls a join listener, runs SPAKE2 on the token
//!   (crate `spake2`), which gives both ends a strong key.
//! - Rank 0 sends every rank the job's key. It is 256 random bits, drawn anew for each job and each
//!   time that the job grows. The token is not used again.
//! - Every connection opens with `Noise_NNpsk0_25519_AESGCM_SHA256` (crate `snow`), with one of
//!   those two as its pre-shared key. The handshake covers the protocol version, the job, both
//!   ranks and the connection's purpose.
//! - Bytes travel in records of up to 64 KiB under AES-256-GCM, whose lengths are authenticated
//!   too. Keys change at least every 64 GiB.
//!
//! # Limits
//!
//! These bound what a caller or a faulty peer can cost. A caller that is not burnring, such as an
//! HTTP client, is dropped at its first wrong byte, with no reply.
//!
//! | What | Limit | Beyond the limit |
//! |---|---|---|
//! | Bytes read before a caller has proved itself | 116 | No more are read |
//! | Time for a handshake | 10 s | The caller is dropped |
//! | Handshakes under way on one listener | The world size + 128 | The oldest is dropped, first of those that have not named the job. A rank calls again |
//! | Connections in the kernel's queue | 4,096 | That is a matter for a firewall |
//! | Unclaimed connections from one rank | 16 for each purpose | They are closed |
//! | A link's receive buffer | 256 KiB, and 8 MiB for a link to every rank, with up to two records more between hosts | The rest waits in the socket |
//! | Sent bytes kept for resuming | 128 MiB | The oldest are let go, and a connection that needs them is not resumed |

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
