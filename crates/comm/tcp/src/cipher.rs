//! The keys of one connection.

use std::{fmt, io};

use burnring_core::wire::Altered;
use snow::{HandshakeState, TransportState};

/// What sealing adds to a message.
pub(crate) const TAG: usize = 16;

/// The longest message that Noise seals.
pub(crate) const MAX_MESSAGE: usize = u16::MAX as usize - TAG;

/// The margin of AES-GCM shrinks with the bytes under one key. This keeps them within 64 GiB.
const MESSAGES_PER_KEY: u64 = if cfg!(test) { 5 } else { 1 << 20 };

/// Which data links are encrypted. Every other TCP connection always is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encryption {
    /// Those between hosts.
    #[default]
    On,
    /// Those on TCP within a host too.
    Always,
    /// None.
    Off,
}

impl fmt::Display for Encryption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::On => "on",
            Self::Always => "always",
            Self::Off => "off",
        })
    }
}

/// Seals what one end sends, and opens what it receives. Messages must be opened in order.
pub(crate) struct Cipher {
    noise: TransportState,
    id: u64,
}

impl Cipher {
    pub(crate) fn new(handshake: HandshakeState) -> Result<Self, snow::Error> {
        let id = u64::from_le_bytes(handshake.get_handshake_hash().as_chunks().0[0]);
        Ok(Self { noise: handshake.into_transport_mode()?, id })
    }

    /// What both ends know the connection by.
    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// `into` is longer than `message` by [`TAG`].
    pub(crate) fn seal(&mut self, message: &[u8], into: &mut [u8]) -> io::Result<()> {
        self.noise.write_message(message, into).map_err(io::Error::other)?;
        if self.noise.sending_nonce().is_multiple_of(MESSAGES_PER_KEY) {
            self.noise.rekey_outgoing();
        }
        Ok(())
    }

    /// `into` is shorter than `sealed` by [`TAG`].
    pub(crate) fn open(&mut self, sealed: &[u8], into: &mut [u8]) -> io::Result<()> {
        self.noise.read_message(sealed, into).map_err(|_| Altered)?;
        if self.noise.receiving_nonce().is_multiple_of(MESSAGES_PER_KEY) {
            self.noise.rekey_incoming();
        }
        Ok(())
    }
}
