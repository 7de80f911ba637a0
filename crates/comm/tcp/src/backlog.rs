//! What a session has been given to send, for as long as it may have to send it again.

use std::collections::VecDeque;
use std::io::IoSlice;

/// More than the kernels of both ends hold, so older bytes have arrived though no report says so.
const MAX_KEPT: u64 = 128 << 20;

/// Places are counted from the start of the session.
#[derive(Default)]
pub(crate) struct Backlog {
    bytes: VecDeque<u8>,
    /// The place of the first of `bytes`.
    start: u64,
    written: u64,
}

impl Backlog {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    /// The place up to which the socket has taken the bytes.
    pub(crate) fn written(&self) -> u64 {
        self.written
    }

    pub(crate) fn is_written(&self) -> bool {
        self.written == self.end()
    }

    pub(crate) fn unwritten(&self) -> [IoSlice<'_>; 2] {
        let ((front, back), at) = (self.bytes.as_slices(), (self.written - self.start) as usize);
        [&front[at.min(front.len())..], &back[at.saturating_sub(front.len())..]].map(IoSlice::new)
    }

    pub(crate) fn wrote(&mut self, count: usize) {
        self.written += count as u64;
        self.forget(self.written.saturating_sub(MAX_KEPT));
    }

    /// Lets go of the written bytes before `place`.
    pub(crate) fn forget(&mut self, place: u64) {
        let place = place.clamp(self.start, self.written);
        self.bytes.drain(..(place - self.start) as usize);
        self.start = place;
    }

    /// Goes on from `place`, and returns whether the bytes from there on are all here.
    pub(crate) fn rewind(&mut self, place: u64) -> bool {
        let is_kept = (self.start..=self.end()).contains(&place);
        if is_kept {
            self.written = place;
        }
        is_kept
    }

    pub(crate) fn free_spare_memory(&mut self) {
        self.bytes.shrink_to_fit();
    }

    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unwritten(backlog: &Backlog) -> Vec<u8> {
        backlog.unwritten().iter().flat_map(|part| part.to_vec()).collect()
    }

    #[test]
    fn no_place_that_a_peer_names_loses_or_invents_a_byte() {
        let mut backlog = Backlog::default();
        backlog.push(b"abcdef");
        backlog.wrote(4);
        backlog.forget(2);
        backlog.push(b"ghij");
        for place in [0, 1, 11, u64::MAX] {
            assert!(!backlog.rewind(place));
        }
        assert!(backlog.rewind(3));
        for place in [0, u64::MAX] {
            backlog.forget(place);
            assert_eq!(unwritten(&backlog), b"defghij");
        }
        assert!(backlog.rewind(10) && backlog.is_written());
    }
}
