use std::io;

use super::frame::{Header, Stream};
use super::inbox::Inbox;
use super::loopback::Loopback;
use super::message::Queues;
use super::outbox::{Mark, Outbox};
use crate::{Interest, Link, Rank, Wakeup};

/// One rank's links to all ranks of its job, shared by all its operations.
pub struct Links {
    pub(super) own_rank: Rank,
    peers: Vec<Peer>,
    pub(super) queues: Queues,
    wanted: Vec<(Rank, Interest)>,
    moved: bool,
}

struct Peer {
    link: Box<dyn Link>,
    inbox: Inbox,
    outbox: Outbox,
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

/// `None` when the link would block.
pub(super) type Attempt<T> = Result<Option<T>, LinkError>;

const READ: Interest = Interest { read: true, write: false };
const WRITE: Interest = Interest { read: false, write: true };

impl Links {
    /// Takes the links to the other ranks, in order of rank.
    pub fn new(own_rank: Rank, mut others: Vec<Box<dyn Link>>) -> Self {
        others.insert(own_rank, Box::<Loopback>::default());
        let peer = |link| Peer { link, inbox: Inbox::default(), outbox: Outbox::default() };
        let mut peers: Vec<_> = others.into_iter().map(peer).collect();
        peers[own_rank].inbox.from_self = true;
        Self { own_rank, peers, queues: Queues::default(), wanted: Vec::new(), moved: false }
    }

    /// Forgets what the last operations waited for.
    pub fn begin_turn(&mut self) {
        self.wanted.clear();
    }

    /// Whether an operation got further since this was last asked. Others may then be able to as
    /// well, with no link becoming ready.
    pub fn take_moved(&mut self) -> bool {
        std::mem::take(&mut self.moved)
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

    /// How many bytes have ever come from `peer`, unless some of them still wait on the link.
    pub fn drained_from(&mut self, peer: Rank) -> Option<u64> {
        let Peer { link, inbox, .. } = &mut self.peers[peer];
        let is_empty = link.peek(1).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock);
        is_empty.then_some(inbox.total)
    }

    pub(super) fn note_progress(&mut self) {
        self.moved = true;
    }

    pub(super) fn open(&mut self, peer: Rank, stream: Stream) -> Attempt<Header> {
        self.attempt(peer, READ, |peer| peer.inbox.open(&mut *peer.link, stream))
    }

    pub(super) fn open_parked(&mut self, peer: Rank, stream: Stream) -> Attempt<Header> {
        Ok(self.attempt(peer, READ, |peer| peer.inbox.open_parked(stream))?.flatten())
    }

    pub(super) fn read_with(
        &mut self,
        peer: Rank,
        stream: Stream,
        limit: usize,
        sink: impl FnOnce(&[u8]),
    ) -> Attempt<usize> {
        self.attempt(peer, READ, |peer| peer.inbox.read_with(&mut *peer.link, stream, limit, sink))
    }

    pub(super) fn read_into(
        &mut self,
        peer: Rank,
        stream: Stream,
        into: &mut [u8],
    ) -> Attempt<usize> {
        self.attempt(peer, READ, |peer| peer.inbox.read_into(&mut *peer.link, stream, into))
    }

    pub(super) fn send(
        &mut self,
        peer: Rank,
        header: &Header,
        payload: &[u8],
        sent: &mut usize,
    ) -> Attempt<()> {
        if *sent == 0 && self.peers[peer].outbox.in_frame {
            return Ok(None);
        }
        self.attempt(peer, WRITE, |peer| peer.outbox.send(&mut *peer.link, header, payload, sent))
    }

    pub(super) fn adopt(&mut self, peer: Rank, header: &Header, payload: &[u8], sent: usize) {
        self.peers[peer].outbox.adopt(header, payload, sent);
        self.moved = true;
    }

    fn attempt<T>(
        &mut self,
        rank: Rank,
        interest: Interest,
        action: impl FnOnce(&mut Peer) -> io::Result<T>,
    ) -> Attempt<T> {
        let peer = &mut self.peers[rank];
        let result = action(peer);
        self.moved |=
            std::mem::take(&mut peer.inbox.moved) | std::mem::take(&mut peer.outbox.moved);
        match result {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.want(rank, interest);
                Ok(None)
            }
            Err(error) => Err(LinkError { peer: rank, error }),
        }
    }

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
    pub(super) fn post(
        &mut self,
        links: &mut Links,
        peer: Rank,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), LinkError> {
        let post = |peer: &mut Peer| peer.outbox.post(&mut *peer.link, header, payload);
        if let Some(mark) = links.attempt(peer, WRITE, post)?.flatten() {
            self.unflushed.push((peer, mark));
            links.note_progress();
        }
        Ok(())
    }

    /// Returns whether the links have taken all that was posted.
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

    pub(super) fn clear(&mut self) {
        self.unflushed.clear();
    }
}
