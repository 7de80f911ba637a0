//! The secrets that a handshake proves.

use std::{fmt, io};

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use spake2::{Ed25519Group, Identity, Password, Spake2};

/// The length of a message of SPAKE2.
pub(crate) const SHARE: usize = 33;

/// A secret that a job's ranks share: its token, or the key that rank 0 draws for it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Key {
    bytes: [u8; 32],
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Origin {
    NoToken,
    Token,
    Random,
}

#[derive(Clone, Copy)]
pub(crate) enum Role {
    Caller,
    Listener,
}

impl Key {
    /// Makes the key of `token`. A job with no token uses the empty one.
    pub fn new(token: &str) -> Self {
        let bytes = Sha256::new_with_prefix("burnring token").chain_update(token).finalize().into();
        Self { bytes, origin: if token.is_empty() { Origin::NoToken } else { Origin::Token } }
    }

    /// Draws a key that cannot be guessed.
    pub fn random() -> io::Result<Self> {
        Ok(Self { bytes: random()?, origin: Origin::Random })
    }

    pub(crate) fn is_secret(&self) -> bool {
        self.origin != Origin::NoToken
    }

    /// Derives a secret that differs for each list of `parts`.
    pub fn derive(&self, parts: &[&[u8]]) -> [u8; 32] {
        let mac = Hmac::<Sha256>::new_from_slice(&self.bytes).expect("HMAC takes any key");
        let add = |mac: Hmac<Sha256>, part: &&[u8]| {
            mac.chain_update((part.len() as u64).to_le_bytes()).chain_update(part)
        };
        parts.iter().fold(mac, add).finalize().into_bytes().into()
    }

    pub(crate) fn exchange(&self, role: Role) -> io::Result<Exchange> {
        let secret = self.derive(&[b"handshake"]);
        if self.origin == Origin::Random {
            return Ok(Exchange { share: random()?, secret: Secret::Strong(secret) });
        }
        let (password, caller, listener) =
            (Password::new(secret), Identity::new(b"caller"), Identity::new(b"listener"));
        let (state, share) = match role {
            Role::Caller => Spake2::start_a(&password, &caller, &listener),
            Role::Listener => Spake2::start_b(&password, &caller, &listener),
        };
        let share = share.try_into().expect("a message of SPAKE2 has one length");
        Ok(Exchange { share, secret: Secret::Weak(state) })
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// One end's part in agreeing on the pre-shared key of a connection.
///
/// Noise needs one that cannot be guessed, and a token may be a single word. So the ends run SPAKE2
/// on a token, which lets a stranger test one guess for each connection and none offline. A random
/// key is used as it is, and the shares are then only nonces.
pub(crate) struct Exchange {
    /// What to send to the other end.
    pub(crate) share: [u8; SHARE],
    secret: Secret,
}

enum Secret {
    Weak(Spake2<Ed25519Group>),
    Strong([u8; 32]),
}

impl Exchange {
    /// `None` if `their_share` is malformed. Ends with different tokens get different keys.
    pub(crate) fn finish(self, their_share: &[u8]) -> Option<[u8; 32]> {
        match self.secret {
            Secret::Weak(state) => state.finish(their_share).ok()?.try_into().ok(),
            Secret::Strong(key) => Some(key),
        }
    }
}

fn random<const LEN: usize>() -> io::Result<[u8; LEN]> {
    let mut bytes = [0; LEN];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}
