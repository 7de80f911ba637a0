use std::io::{self, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use burnring_core::{Interest, Lender, Link, LinkCost, Wakeup, warn};

use super::doorbell::Doorbell;
use super::loans::{Borrowed, Offered};
use super::region;
use super::ring::{HEAD_LEN, LENDING_HEAD_LEN, MAX_TAIL_LEN, Mapped, Packet, Rings, Tail};

/// The most that is written before the reader may start on it. The two copies then overlap.
const PIECE_LEN: usize = 64 << 10;

/// Below this, a copy costs less than waiting for a loan to come back.
const MIN_LOAN_LEN: usize = 8 << 10;

pub(super) struct SharedLink {
    rings: Rings<Mapped>,
    doorbell: Doorbell,
    /// The packet that is being read, and how many of its bytes have been.
    reading: Option<(Packet, usize)>,
    offered: Offered,
    borrowed: Borrowed,
    last_loan: Option<u64>,
    spoiled: bool,
}

impl SharedLink {
    pub(super) fn new(memory: Mapped, first: bool, socket: OwnedFd) -> Self {
        Self {
            rings: Rings::new(memory, first),
            doorbell: Doorbell::new(socket),
            reading: None,
            offered: Offered::default(),
            borrowed: Borrowed::default(),
            last_loan: None,
            spoiled: false,
        }
    }

    #[inline]
    fn wake_peer(&self) {
        if self.rings.take_sleeper() {
            self.doorbell.ring();
        }
    }

    #[inline]
    fn room(&mut self, wanted: usize) -> io::Result<usize> {
        if self.doorbell.peer_gone {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        self.rings.room(wanted)?.ok_or_else(|| io::ErrorKind::WouldBlock.into())
    }

    /// Finds the next packet that has bytes.
    #[inline]
    fn start_reading(&mut self) -> io::Result<()> {
        loop {
            match self.rings.arrived()? {
                Some(Packet { tail: Tail::Offer { buffer }, .. }) => self.accept(buffer),
                Some(packet) => {
                    self.reading = Some((packet, 0));
                    return Ok(());
                }
                None if self.doorbell.peer_gone => return Err(io::ErrorKind::UnexpectedEof.into()),
                None => return Err(io::ErrorKind::WouldBlock.into()),
            }
        }
    }

    fn offer(&mut self, file: &Arc<OwnedFd>) {
        let Some(buffer) = self.offered.free_number() else {
            static WARNED: std::sync::Once = std::sync::Once::new();
            return WARNED.call_once(|| warn("SharedBuffers beyond the first 256 are copied"));
        };
        if self.doorbell.send_file(file.as_fd()).is_ok() {
            let packet = self.rings.write(&[0; HEAD_LEN], 0, Tail::Offer { buffer });
            self.offered.insert(buffer, file, packet);
            self.wake_peer();
        }
    }

    #[cold]
    fn accept(&mut self, buffer: u8) {
        if let Err(error) = self.doorbell.take_file().and_then(|it| self.borrowed.map(buffer, it)) {
            warn(format_args!("a peer's SharedBuffer cannot be mapped, so it is copied: {error}"));
            self.rings.refuse_loans();
        }
        self.rings.release(Tail::Offer { buffer });
        self.wake_peer();
    }
}

impl Link for SharedLink {
    fn send(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut head, mut head_len, mut tail) = ([0; HEAD_LEN], 0, &[][..]);
        for part in parts {
            let Some(place) = head[head_len..].get_mut(..part.len()) else {
                tail = part;
                break;
            };
            // A frame's header has a length for which the compiler needs no call.
            match (place.first_chunk_mut::<32>(), part.as_array()) {
                (Some(place), Some(part)) => *place = *part,
                _ if part.is_empty() => {}
                _ => place.copy_from_slice(part),
            }
            head_len += part.len();
        }
        let tail_len = self.room(tail.len().min(PIECE_LEN))?;
        self.rings.write_copy(&head, head_len, &tail[..tail_len]);
        self.wake_peer();
        Ok(head_len + tail_len)
    }

    fn peek(&mut self, _wanted: usize) -> io::Result<&[u8]> {
        if self.reading.is_none() {
            self.start_reading()?;
        }
        let Some((Packet { head, head_len, tail }, read)) = &self.reading else { return Ok(&[]) };
        if read < head_len {
            return Ok(&head[*read..*head_len]);
        }
        let tail = match *tail {
            Tail::Copied { len } => self.rings.copied_tail(len),
            Tail::Lent { buffer, offset, len } => self.borrowed.bytes(buffer, offset, len)?,
            Tail::Offer { .. } => &[],
        };
        Ok(&tail[read - head_len..])
    }

    fn consume(&mut self, count: usize) {
        let Some((Packet { head_len, tail, .. }, read)) = &mut self.reading else { return };
        *read += count;
        let tail = *tail;
        let (Tail::Copied { len } | Tail::Lent { len, .. }) = tail else { return };
        if *read >= *head_len + len {
            self.reading = None;
            self.rings.prepare_next_packet();
            self.spoiled |= matches!(tail, Tail::Lent { .. }) && self.rings.was_recalled();
            if self.rings.release(tail) {
                self.wake_peer();
            }
        }
    }

    fn before_sleep(&mut self, interest: Interest) -> Wakeup {
        self.rings.announce_sleep();
        let lends = self.last_loan.is_some_and(|loan| !self.rings.is_freed(loan));
        let ready = (lends && !matches!(self.rings.look_for_freed(), Ok(false)))
            || (interest.read && !matches!(self.rings.arrived(), Ok(None)))
            || (interest.write && !matches!(self.rings.room(1), Ok(None)));
        if ready || self.doorbell.peer_gone {
            return Wakeup::Now;
        }
        Wakeup::Socket(self.doorbell.raw_socket(), Interest { read: true, write: false })
    }

    fn after_wakeup(&mut self) {
        self.doorbell.silence();
    }

    fn cost(&self) -> LinkCost {
        LinkCost::MEMORY
    }

    fn lender(&mut self) -> Option<&mut dyn Lender> {
        Some(self)
    }
}

impl Lender for SharedLink {
    fn lend(&mut self, head: &[u8], tail: &[u8]) -> io::Result<Option<u64>> {
        let fits =
            head.len() <= LENDING_HEAD_LEN && (MIN_LOAN_LEN..=MAX_TAIL_LEN).contains(&tail.len());
        if !fits || !self.rings.copier.favours_loans() {
            return Ok(None);
        }
        let Some((file, offset)) = region::find(tail) else { return Ok(None) };
        self.room(0)?;
        let known = self.offered.find(&file);
        if known.is_some_and(|(_, offer)| !self.rings.is_freed(offer)) {
            self.rings.look_for_freed()?;
        }
        match known {
            _ if self.rings.peer_refuses_loans() => {}
            None => self.offer(&file),
            Some((buffer, offer)) if self.rings.is_freed(offer) => {
                let mut padded = [0; HEAD_LEN];
                padded[..head.len()].copy_from_slice(head);
                self.rings.copier.count(tail.len());
                let tail = Tail::Lent { buffer, offset, len: tail.len() };
                self.last_loan = Some(self.rings.write(&padded, head.len(), tail));
                self.wake_peer();
                return Ok(self.last_loan);
            }
            Some(_) => {}
        }
        Ok(None)
    }

    fn is_returned(&mut self, loan: u64) -> io::Result<bool> {
        if !self.rings.is_freed(loan) {
            self.rings.look_for_freed()?;
        }
        Ok(self.rings.is_freed(loan))
    }

    fn recall(&mut self, loan: u64) {
        self.rings.recall(loan);
    }

    fn take_spoiled(&mut self) -> bool {
        std::mem::take(&mut self.spoiled)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use burnring_core::plan::{Algorithm, Collective, Plan, Topology};
    use burnring_core::wire::{Blocks, Execution, Links, Outcome, Start, Stream};

    use super::*;
    use crate::SharedBuffer;

    /// One of two ranks that broadcast from rank 0, both played by this thread.
    struct Rank {
        links: Links,
        plan: Plan,
        execution: Execution,
        buffer: SharedBuffer<u8>,
    }

    fn start(group: u64) -> Start {
        Start {
            stream: Stream::collective(group, 0),
            fingerprint: 0,
            dissent: false,
            reduction: None,
        }
    }

    impl Rank {
        fn pair() -> [Self; 2] {
            let (file, sockets) =
                (Mapped::create_file(1 << 18).unwrap(), UnixStream::pair().unwrap());
            let topology = Topology::new(&[0, 0], LinkCost::MEMORY);
            [(0, sockets.0), (1, sockets.1)].map(|(rank, socket)| {
                let link = SharedLink::new(Mapped::new(&file).unwrap(), rank == 0, socket.into());
                Self {
                    links: Links::new(rank, vec![Box::new(link)]),
                    plan: Plan::new(Collective::Broadcast(0), Algorithm::Direct, &topology, rank),
                    execution: Execution::new([0, 1].into(), 1 << 16, start(0)),
                    buffer: SharedBuffer::new(100_000).unwrap(),
                }
            })
        }

        fn advance(&mut self) -> Option<Outcome> {
            self.links.begin_turn();
            let blocks = &mut Blocks { inputs: &[], outputs: &mut [&mut self.buffer] };
            self.execution.advance(&self.plan, blocks, &mut self.links).unwrap()
        }
    }

    /// Begins a broadcast in `group`, up to where rank 0 has sent all and rank 1 has read none.
    fn begin([root, other]: &mut [Rank; 2], group: u64) -> Option<Outcome> {
        root.buffer.fill(group as u8);
        root.execution.restart(start(group));
        other.execution.restart(start(group));
        assert_eq!(other.advance(), None);
        root.advance()
    }

    #[test]
    fn a_buffer_is_copied_once_and_then_lent_until_it_has_been_read() {
        let mut ranks = Rank::pair();
        for (group, first_outcome) in [(1, Some(Outcome::Done)), (2, None)] {
            assert_eq!(begin(&mut ranks, group), first_outcome);
            assert_eq!([ranks[1].advance(), ranks[0].advance()], [Some(Outcome::Done); 2]);
            assert!(ranks[1].buffer.iter().all(|byte| *byte == group as u8));
        }
    }

    #[test]
    fn a_recalled_loan_finishes_no_call_and_spoils_no_other() {
        let mut ranks = Rank::pair();
        begin(&mut ranks, 1);
        ranks[1].advance();
        begin(&mut ranks, 2);
        let Rank { execution, plan, links, buffer } = &mut ranks[0];
        execution.abandon(plan, &Blocks { inputs: &[], outputs: &mut [buffer] }, links);
        buffer.fill(99);
        assert!((0..10).all(|_| ranks[1].advance().is_none()));
        assert_eq!(Vec::from_iter(ranks[1].links.awaited()), [0], "it would miss the root's end");

        begin(&mut ranks, 3);
        assert_eq!([ranks[1].advance(), ranks[0].advance()], [Some(Outcome::Done); 2]);
        assert!(ranks[1].buffer.iter().all(|byte| *byte == 3));
    }
}
