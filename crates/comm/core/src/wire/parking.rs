//! Frames that have arrived before their operation wants them, and what keeps them few.
//!
//! A collective's frames are bounded by its window. Envelopes are bounded by *credit*: a receiver
//! reports the cost of those that it is done with, and a sender that is [`ALLOWANCE`] ahead of the
//! last report puts no payload in its envelopes, so that each send waits for its receive.

use std::collections::{HashMap, VecDeque};
use std::io;

use super::frame::{HEADER_LEN, Header, Kind, Stream, violation};
use super::window::MAX_IN_FLIGHT;

pub(super) const ALLOWANCE: u64 = 16 << 20;
const REPORT_EVERY: u64 = 1 << 20;

/// Only tens of thousands of sends that wait at once, or a faulty peer, get this far.
const MAX_ENVELOPE_COST: u64 = 2 * ALLOWANCE;
const MAX_STREAMS: usize = 1 << 17;

/// About the memory that a frame takes here, if it is an envelope.
pub(super) fn cost(header: &Header) -> u64 {
    let is_envelope = header.stream.kind == Kind::Envelope && !header.stream.receipts;
    if is_envelope { 256 + header.len as u64 } else { 0 }
}

#[derive(Default)]
pub(super) struct Parking {
    /// No queue is empty.
    queues: HashMap<Stream, Queue>,
    envelope_cost: u64,
    released: u64,
    reported: u64,
    /// A rank's messages to itself have no limits.
    pub(super) unlimited: bool,
}

#[derive(Default)]
struct Queue {
    /// Frames as they were on the wire.
    bytes: VecDeque<u8>,
    envelope_cost: u64,
}

impl Parking {
    pub(super) fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    pub(super) fn push_header(&mut self, header: &Header) -> io::Result<()> {
        let queued = self.queues.get(&header.stream).map_or(0, |queue| queue.bytes.len());
        let crowded = self.queues.len() >= MAX_STREAMS;
        if !self.unlimited && (crowded || self.envelope_cost + cost(header) > MAX_ENVELOPE_COST) {
            let what = format!("they would take more than {} MiB", MAX_ENVELOPE_COST >> 20);
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, what));
        }
        if !self.unlimited && cost(header) == 0 && queued > MAX_IN_FLIGHT {
            return Err(violation("more than it may without a receipt"));
        }
        let queue = self.queues.entry(header.stream).or_default();
        queue.bytes.extend(header.encode());
        queue.envelope_cost += cost(header);
        self.envelope_cost += cost(header);
        Ok(())
    }

    pub(super) fn push_payload(&mut self, stream: Stream, bytes: &[u8]) {
        self.queues.entry(stream).or_default().bytes.extend(bytes);
    }

    /// Takes the header at the front of `stream`, whose last frame must have been read to its end.
    pub(super) fn pop_header(&mut self, stream: Stream) -> io::Result<Option<Header>> {
        let Some(queue) = self.queues.get_mut(&stream) else { return Ok(None) };
        let header = Header::decode(&std::array::from_fn(|index| queue.bytes[index]))?;
        queue.envelope_cost -= cost(&header);
        self.envelope_cost -= cost(&header);
        self.release(&header);
        self.consume(stream, HEADER_LEN);
        Ok(Some(header))
    }

    /// The next bytes of `stream`, as far as they are in one piece.
    #[inline]
    pub(super) fn front(&self, stream: Stream) -> Option<&[u8]> {
        self.queues.get(&stream).map(|queue| queue.bytes.as_slices().0)
    }

    pub(super) fn consume(&mut self, stream: Stream, count: usize) {
        if let Some(queue) = self.queues.get_mut(&stream) {
            queue.bytes.drain(..count);
            if queue.bytes.is_empty() {
                self.queues.remove(&stream);
            }
        }
    }

    pub(super) fn discard(&mut self, group: u64) {
        for (_, queue) in self.queues.extract_if(|stream, _| stream.group == group) {
            self.envelope_cost -= queue.envelope_cost;
            self.released += queue.envelope_cost;
        }
    }

    /// Counts a frame that takes no room here, or no longer does.
    pub(super) fn release(&mut self, header: &Header) {
        self.released += cost(header);
    }

    /// The credit to report to the sender, if enough is due.
    pub(super) fn take_report(&mut self) -> Option<u64> {
        let due = !self.unlimited && self.released - self.reported >= REPORT_EVERY;
        due.then(|| {
            self.reported = self.released;
            self.released
        })
    }
}
