//! Flow control for one operation, which bounds what its receivers may have to park.
//!
//! A sender asks for a receipt each time it has sent [`RECEIPT_EVERY`] bytes to a peer, and stops
//! while too many are due. It collects them all before it ends, so that none is left on a link.

use super::frame::MAX_FRAME_LEN;
use crate::LinkCost;

const RECEIPT_EVERY: usize = 2 << 20;

const MAX_DUE: u8 = 2;

/// 32 MiB, which is a round trip of 250 ms at 1 Gbit/s.
const MAX_DUE_IF_DISTANT: u8 = 16;

/// More than a sender can have on its way to one peer, with the handshake and all headers.
pub(super) const MAX_IN_FLIGHT: usize =
    MAX_DUE_IF_DISTANT as usize * (RECEIPT_EVERY + 2 * MAX_FRAME_LEN);

#[derive(Default)]
pub(super) struct Windows {
    /// By the peer's rank in the plan.
    peers: Vec<Window>,
    due: usize,
}

#[derive(Clone, Copy, Default)]
struct Window {
    unreceipted_len: usize,
    due: u8,
}

impl Windows {
    pub(super) fn reset(&mut self, size: usize) {
        self.peers.clear();
        self.peers.resize(size, Window::default());
        self.due = 0;
    }

    pub(super) fn is_full(&self, peer: usize, link: LinkCost) -> bool {
        self.peers[peer].due >= if link == LinkCost::DISTANT { MAX_DUE_IF_DISTANT } else { MAX_DUE }
    }

    pub(super) fn wants_receipt(&self, peer: usize, len: usize) -> bool {
        self.peers[peer].unreceipted_len + len >= RECEIPT_EVERY
    }

    pub(super) fn sent(&mut self, peer: usize, len: usize, wants_receipt: bool) {
        let window = &mut self.peers[peer];
        window.unreceipted_len = if wants_receipt { 0 } else { window.unreceipted_len + len };
        window.due += u8::from(wants_receipt);
        self.due += usize::from(wants_receipt);
    }

    pub(super) fn receipted(&mut self, peer: usize) {
        self.peers[peer].due -= 1;
        self.due -= 1;
    }

    /// A peer that owes a receipt.
    pub(super) fn debtor(&self) -> Option<usize> {
        if self.due == 0 { None } else { self.peers.iter().position(|window| window.due > 0) }
    }
}
