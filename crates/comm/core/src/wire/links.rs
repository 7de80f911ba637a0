use std::collections::VecDeque;
use std::{fmt, io};

use super::frame::{Header, Stream};
use super::inbox::Inbox;
use super::loopback::Loopback;
use super::outbox::{Mark, Outbox};
use super::parking::{self, ALLOWANCE};
use super::queues::Queues;
use crate::{Interest, Link, LinkCost, Rank, Wakeup};

/// One rank's links to all ranks of its job, shared by all its operations.
pub struct Links {
    pub(super) own_rank: Rank,
    peers: Vec<Peer>,
    pub(super) queues: Queues,
    wanted: Vec<(Rank, Interest)>,
    /// The groups that were last closed, whose frames may still arrive.
    closed: VecDeque<u64>,
    moved: bool,
    advanced: bool,
}

struct Peer {
    link: Box<dyn Link>,
    inbox: Inbox,
    outbox: Outbox,
    /// The cost of all envelopes that were sent.
    spent: u64,
}

/// A link failed. `InvalidData` means that the peer broke the protocol, and `QuotaExceeded` that it
/// sent too much that nobody received.
#[derive(Debug)]
pub struct LinkError {
    /// The rank at the other end, numbered as in the job.
    pub peer: Rank,
    /// What went wrong.
    pub error: io::Error,
}

/// The error of a link whose bytes are not those that the peer sent.
#[derive(Debug)]
pub struct Altered;

impl Altered {
    /// Whether `error` is this one.
    pub fn is(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

impl From<Altered> for io::Error {
    fn from(altered: Altered) -> Self {
        Self::new(io::ErrorKind::InvalidData, altered)
    }
}

impl fmt::Display for Altered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("bytes that were changed on the way, by a fault or an attack in the network")
    }
}

impl std::error::Error for Altered {}

/// `None` when the link would block.
pub(super) type Attempt<T> = Result<Option<T>, LinkError>;

const READ: Interest = Interest { read: true, write: false };
const WRITE: Interest = Interest { read: false, write: true };

impl Links {
    /// Takes the links to the other ranks, in order of rank.
    pub fn new(own_rank: Rank, mut others: Vec<Box<dyn Link>>) -> Self {
        others.insert(own_rank, Box::<Loopback>::default());
        let peer =
            |link| Peer { link, inbox: Inbox::default(), outbox: Outbox::default(), spent: 0 };
        let mut peers: Vec<_> = others.into_iter().map(peer).collect();
        peers[own_rank].inbox.parking.unlimited = true;
        let (queues, wanted, closed) = Default::default();
        Self { own_rank, peers, queues, wanted, closed, moved: false, advanced: false }
    }

    /// Forgets what the last operations waited for.
    #[inline]
    pub fn begin_turn(&mut self) {
        self.wanted.clear();
    }

    /// Whether anything changed since this was last asked, if only that frames were parked. Other
    /// operations may then be able to go on, with no link becoming ready.
    pub fn take_moved(&mut self) -> bool {
        std::mem::take(&mut self.moved)
    }

    /// Whether the operation itself got further since this was last asked, or waits in line behind
    /// one that has a deadline of its own.
    pub fn take_advanced(&mut self) -> bool {
        std::mem::take(&mut self.advanced)
    }

    /// Throws away what has arrived for `group`, and what still does.
    pub fn close(&mut self, group: u64) {
        const REMEMBERED: usize = 1024;
        self.closed.push_front(group);
        self.closed.truncate(REMEMBERED);
        self.queues.close(group);
        for Peer { inbox, .. } in &mut self.peers {
            inbox.parking.discard(group);
            inbox.spoiled.retain(|stream| stream.group != group);
        }
    }

    /// The ranks whose links were not ready in this turn.
    pub fn awaited(&self) -> impl Iterator<Item = Rank> {
        self.wanted.iter().map(|(peer, _)| *peer)
    }

    /// Asks each link that was not ready in this turn how to sleep until it is.
    pub fn wakeups(&mut self) -> impl Iterator<Item = (Rank, Wakeup)> {
        let peers = &mut self.peers;
        self.wanted.iter().map(|&(peer, interest)| (peer, peers[peer].link.before_sleep(interest)))
    }

    /// Reports that the socket of the link to `peer` became ready.
    pub fn after_wakeup(&mut self, peer: Rank) {
        self.peers[peer].link.after_wakeup();
    }

    /// How many bytes the link to `peer` has ever taken.
    pub fn sent_to(&self, peer: Rank) -> Option<u64> {
        self.peers.get(peer).map(|peer| peer.outbox.total)
    }

    /// How many bytes have ever come from `peer`, if that is less than `sent` and none is waiting.
    pub fn short_of(&mut self, peer: Rank, sent: u64) -> Option<u64> {
        let Peer { link, inbox, .. } = &mut self.peers[peer];
        let would_block = |error: io::Error| error.kind() == io::ErrorKind::WouldBlock;
        (inbox.total < sent && link.peek(1).is_err_and(would_block)).then_some(inbox.total)
    }

    pub(super) fn cost(&self, peer: Rank) -> LinkCost {
        self.peers[peer].link.cost()
    }

    pub(super) fn note_progress(&mut self) {
        (self.moved, self.advanced) = (true, true);
    }

    pub(super) fn note_waiting_in_line(&mut self) {
        self.advanced = true;
    }

    /// Whether `peer` has room for `envelope`, by the last report of it that has arrived.
    pub(super) fn has_credit(&mut self, peer: Rank, envelope: &Header) -> Result<bool, LinkError> {
        let covered = |peer: &Peer| {
            peer.spent + parking::cost(envelope) <= peer.inbox.credit.saturating_add(ALLOWANCE)
        };
        if peer == self.own_rank || covered(&self.peers[peer]) {
            return Ok(true);
        }
        self.listen(peer)?;
        Ok(covered(&self.peers[peer]))
    }

    /// Tells `peer` what credit is due. Nothing waits for that: without it, the peer is only slower.
    pub(super) fn report_credit(&mut self, peer: Rank) {
        let Peer { link, inbox, outbox, .. } = &mut self.peers[peer];
        if let Some(credit) = inbox.parking.take_report() {
            let _ = outbox.post(&mut **link, &Header::new(Stream::CREDIT, credit, 0), &[]);
        }
    }

    #[inline(always)]
    pub(super) fn open(&mut self, peer: Rank, stream: Stream) -> Attempt<Header> {
        let Peer { link, inbox, .. } = &mut self.peers[peer];
        let result = inbox.open(&mut **link, stream, &self.closed);
        self.settle(peer, READ, result)
    }

    /// The short way to a frame of a handshake, which is nearly always the one expected. With `false`, it is to
    /// be [opened](Self::open).
    #[inline(always)]
    pub(super) fn take_whole(
        &mut self,
        peer: Rank,
        header: &Header,
        sink: impl FnOnce(&[u8]),
    ) -> Attempt<bool> {
        let Peer { link, inbox, .. } = &mut self.peers[peer];
        match inbox.take_whole(&mut **link, header, sink) {
            Ok(false) => Ok(Some(false)),
            result => self.settle(peer, READ, result),
        }
    }

    /// Waits on the link for no frame at all: parks what has arrived, and notices if it has ended.
    pub(super) fn listen(&mut self, peer: Rank) -> Result<(), LinkError> {
        self.open(peer, Stream::CREDIT).map(drop)
    }

    /// Like [`open`](Self::open), but leaves the link alone.
    pub(super) fn open_parked(&mut self, peer: Rank, stream: Stream) -> Attempt<Header> {
        let result = self.peers[peer].inbox.parking.pop_header(stream).transpose();
        result.map_or(Ok(None), |result| self.settle(peer, READ, result))
    }

    #[inline]
    pub(super) fn read_with(
        &mut self,
        peer: Rank,
        stream: Stream,
        limit: usize,
        sink: impl FnOnce(&[u8]),
    ) -> Attempt<usize> {
        self.attempt(peer, READ, |peer| peer.inbox.read_with(&mut *peer.link, stream, limit, sink))
    }

    #[inline]
    pub(super) fn read_into(
        &mut self,
        peer: Rank,
        stream: Stream,
        into: &mut [u8],
    ) -> Attempt<usize> {
        self.attempt(peer, READ, |peer| peer.inbox.read_into(&mut *peer.link, stream, into))
    }

    /// Goes on with a frame of which `sent` bytes are out. Returns its loan, if it was lent.
    pub(super) fn send(
        &mut self,
        peer: Rank,
        header: &Header,
        payload: &[u8],
        sent: &mut usize,
        may_lend: bool,
    ) -> Attempt<Option<u64>> {
        if *sent == 0 && self.peers[peer].outbox.in_frame {
            return Ok(None);
        }
        self.attempt(peer, WRITE, |Peer { link, outbox, .. }| {
            let lends = may_lend && *sent == 0;
            let loan = if lends { outbox.lend(&mut **link, header, payload)? } else { None };
            if loan.is_none() {
                outbox.send(&mut **link, header, payload, sent)?;
            }
            Ok(loan)
        })
    }

    pub(super) fn is_returned(&mut self, peer: Rank, loan: u64) -> Result<bool, LinkError> {
        let lender = self.peers[peer].link.lender();
        let returned = lender.map_or(Ok(true), |lender| lender.is_returned(loan));
        returned.map_err(|error| LinkError { peer, error })
    }

    pub(super) fn recall(&mut self, peer: Rank, loan: u64) {
        self.peers[peer].link.lender().into_iter().for_each(|lender| lender.recall(loan));
    }

    /// Whether bytes of `stream` were read from `peer` after it had recalled them.
    #[inline]
    pub(super) fn is_spoiled(&self, peer: Rank, stream: Stream) -> bool {
        self.peers[peer].inbox.spoiled.contains(&stream)
    }

    pub(super) fn adopt(&mut self, peer: Rank, header: &Header, payload: &[u8], sent: usize) {
        self.peers[peer].outbox.adopt(header, payload, sent);
        self.moved = true;
    }

    #[inline(always)]
    fn attempt<T>(
        &mut self,
        rank: Rank,
        interest: Interest,
        action: impl FnOnce(&mut Peer) -> io::Result<T>,
    ) -> Attempt<T> {
        let result = action(&mut self.peers[rank]);
        self.settle(rank, interest, result)
    }

    #[inline(always)]
    fn settle<T>(&mut self, rank: Rank, interest: Interest, result: io::Result<T>) -> Attempt<T> {
        let peer = &mut self.peers[rank];
        self.moved |= std::mem::take(&mut peer.inbox.moved);
        if std::mem::take(&mut peer.outbox.moved) || result.is_ok() {
            self.note_progress();
        }
        match result {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.want(rank, interest);
                Ok(None)
            }
            Err(error) => Err(LinkError { peer: rank, error }),
        }
    }

    #[inline]
    fn want(&mut self, rank: Rank, interest: Interest) {
        match self.wanted.iter_mut().find(|(peer, _)| *peer == rank) {
            Some((_, known)) => {
                known.read |= interest.read;
                known.write |= interest.write;
            }
            None => self.wanted.push((rank, interest)),
        }
    }
}

/// Sends an operation's short frames without waiting for room, and sees that they get out.
#[derive(Default)]
pub(super) struct Poster {
    unflushed: Vec<(Rank, Mark)>,
}

impl Poster {
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        links: &mut Links,
        peer: Rank,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), LinkError> {
        links.peers[peer].spent += parking::cost(header);
        let post = |peer: &mut Peer| peer.outbox.post(&mut *peer.link, header, payload);
        if let Some(mark) = links.attempt(peer, WRITE, post)?.flatten()
            && !header.is_continued
        {
            self.unflushed.push((peer, mark));
        }
        Ok(())
    }

    /// Returns whether the links have taken all that was posted.
    #[inline]
    pub(super) fn flush(&mut self, links: &mut Links) -> Result<bool, LinkError> {
        for index in (0..self.unflushed.len()).rev() {
            let (peer, mark) = self.unflushed[index];
            // While another operation is in mid-frame, room on the link is no reason to wake.
            let flush = |peer: &mut Peer| peer.outbox.flush(&mut *peer.link, mark);
            if !links.peers[peer].outbox.in_frame && links.attempt(peer, WRITE, flush)?.is_some() {
                self.unflushed.swap_remove(index);
            }
        }
        Ok(self.unflushed.is_empty())
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.unflushed.clear();
    }
}
