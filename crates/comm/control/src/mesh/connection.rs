//! One control connection: its messages, and the queue of those to send.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use burnring_core::Rank;
use burnring_tcp::{Channel, Report};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

use super::Departure;
use crate::frame;

/// How much may wait for a peer that does not read. It holds all that one rank may store.
const MAX_QUEUED_BYTES: usize = 160 << 20;

/// What a queued frame counts for beyond its bytes.
const FRAME_OVERHEAD: usize = 64;

/// The socket of a control connection.
pub(crate) enum Connection {
    Tcp(Box<Channel>),
    #[cfg(unix)]
    Unix(tokio::net::UnixStream),
}

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Connection {
    /// Also returns what its end means, if no goodbye came before.
    pub(super) fn into_stream(self) -> (Box<dyn Stream>, Departure) {
        match self {
            Self::Tcp(channel) => (channel, Departure::Disconnected),
            #[cfg(unix)]
            Self::Unix(stream) => (Box::new(stream), Departure::Died),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message<'a> {
    Heartbeat,
    Goodbye,
    /// The sender has given up on the receiver, which was silent for this long.
    Expelled(Duration),
    /// The sender is giving up on this silent rank. Each host's launcher must hear of it.
    Silent(Rank),
    Notice(#[serde(with = "serde_bytes")] &'a [u8]),
    Question(u64, #[serde(with = "serde_bytes")] &'a [u8]),
    Answer(u64, #[serde(borrow, with = "serde_bytes")] Option<&'a [u8]>),
    Set(&'a str, #[serde(with = "serde_bytes")] &'a [u8]),
    /// The sender has found a data link to the receiver broken.
    Severed,
    /// The sender has found no quorum.
    Resigned,
    /// The sender is done with this section of the store.
    Release(&'a str),
    /// How far the sender's connections to the receiver have got.
    Report(Report),
}

/// An encoded message, shared by the queues of all who are to get it.
pub(super) struct Frame {
    pub(super) bytes: Vec<u8>,
    _written: Option<std::sync::mpsc::Sender<()>>,
}

impl Frame {
    /// `written` is dropped once no queue holds the frame any more.
    pub(super) fn new(
        message: &Message,
        written: Option<std::sync::mpsc::Sender<()>>,
    ) -> Arc<Self> {
        Arc::new(Self { bytes: frame::encode(message), _written: written })
    }

    pub(super) fn cost(&self) -> usize {
        self.bytes.len() + FRAME_OVERHEAD
    }
}

/// The sending end of a connection. Dropping it sends what is queued and closes the connection.
pub(super) struct Outbox {
    pub(super) frames: mpsc::UnboundedSender<Arc<Frame>>,
    pub(super) queued: Arc<AtomicUsize>,
    pub(super) dismissed: Arc<AtomicBool>,
    pub(super) _open: oneshot::Sender<()>,
}

impl Outbox {
    /// Queues `frame`, unless the queue is full.
    pub(super) fn push(&self, frame: &Arc<Frame>) {
        if self.queued.fetch_add(frame.cost(), Ordering::Relaxed) <= MAX_QUEUED_BYTES {
            let _ = self.frames.send(Arc::clone(frame));
        } else {
            // A frame is lost, so none may follow it.
            self.queued.store(usize::MAX / 2, Ordering::Relaxed);
        }
    }

    /// Queues the last frame for a peer that this rank gives up on.
    pub(super) fn dismiss(&self, frame: &Arc<Frame>) {
        self.dismissed.store(true, Ordering::SeqCst);
        self.push(frame);
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.queued.load(Ordering::Relaxed) > usize::MAX / 4
    }
}
