//! The prices of the cost model.

use crate::LinkCost;

/// What work costs on a link, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Prices {
    /// Sending one message and receiving one.
    message: f64,
    /// Waiting for a message that was only just sent.
    hop: f64,
    byte: f64,
    /// The most ranks that exchange with each other in one round of the handshake.
    pub(super) radix: usize,
    /// Long enough that a message costs little beside it, and short enough to stay in the cache.
    pub(super) segment_len: usize,
    /// How many segments are under way together.
    pub(super) lanes: usize,
}

/// One segment is reduced while the next arrives.
pub(crate) const LANES: usize = 2;

pub(super) const MEMORY: Prices = Prices {
    message: 100.0,
    hop: 300.0,
    byte: 0.1,
    radix: 8,
    segment_len: 256 << 10,
    lanes: LANES,
};

const LOOPBACK: Prices =
    Prices { message: 3e3, hop: 10e3, byte: 0.4, radix: 4, segment_len: 512 << 10, lanes: LANES };

/// A link of 10 Gbit/s. On a slower one bytes count for more still, and the same plans are best.
const NETWORK: Prices = Prices { byte: 0.8, ..LOOPBACK };

/// A step of a ring waits for the one before, so a link carries only its lanes in each trip.
const DISTANT: Prices = Prices { lanes: 32, ..NETWORK };

impl Prices {
    pub(super) fn of(link: LinkCost, hosts: usize) -> Self {
        match link {
            LinkCost::MEMORY => MEMORY,
            LinkCost::DISTANT => DISTANT,
            _ if hosts == 1 => LOOPBACK,
            _ => NETWORK,
        }
    }

    pub(super) fn time(self, hops: f64, messages: f64, bytes: f64) -> f64 {
        hops * self.hop + messages * self.message + bytes * self.byte
    }
}
