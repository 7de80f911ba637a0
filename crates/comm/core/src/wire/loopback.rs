use std::collections::VecDeque;
use std::io::{self, IoSlice};

use crate::{Interest, Link, LinkCost, Wakeup};

/// A rank's link to itself. It has no bound, since the thread that sends may be the one to receive.
#[derive(Default)]
pub(super) struct Loopback(VecDeque<u8>);

impl Link for Loopback {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let len = parts.iter().map(|part| part.len()).sum();
        self.0.try_reserve(len)?;
        parts.iter().for_each(|part| self.0.extend(&**part));
        Ok(len)
    }

    fn peek(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        Some(self.0.as_slices().0)
            .filter(|bytes| !bytes.is_empty())
            .ok_or_else(|| io::ErrorKind::WouldBlock.into())
    }

    fn consume(&mut self, count: usize) {
        self.0.drain(..count);
        if self.0.is_empty() {
            self.0 = VecDeque::new();
        }
    }

    fn before_sleep(&mut self, _interest: Interest) -> Wakeup {
        if self.0.is_empty() { Wakeup::Poll } else { Wakeup::Now }
    }

    fn cost(&self) -> LinkCost {
        LinkCost::MEMORY
    }
}
