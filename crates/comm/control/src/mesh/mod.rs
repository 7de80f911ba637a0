//! The control connections of a running job: heartbeats, notices, questions and the store.

mod connection;
mod departure;
mod hold;
mod liveness;
mod notes;
mod serving;
mod store;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use burnring_core::{CommError, CommResult, ErrorKind, Rank, StoreEntries, warn};
use burnring_tcp::Endpoint;
use parking_lot::Mutex;

use crate::{Resolved, frame};
pub(crate) use connection::Connection;
use connection::{Frame, Message, Outbox};
pub use departure::Departure;
pub use hold::StoreHold;
pub use liveness::Liveness;
use notes::JobNotes;
use store::Replica;

/// The most bytes in a notice, a question or an answer.
pub const MAX_NOTICE_BYTES: usize = 64 << 10;

/// How long a write to the store waits for its entry to leave this process.
const SET_TIMEOUT: Duration = Duration::from_secs(1);

/// Hears from the other ranks. It is mostly called on the control thread, and must not block for long.
pub trait Observer: Send + Sync {
    /// `rank` is gone. This comes once for each rank, after every notice that it sent.
    fn departed(&self, rank: Rank, how: Departure);

    /// Takes what `from` passed to [`Job::notify`](crate::Job::notify).
    fn notified(&self, from: Rank, notice: &[u8]);

    /// Answers what `from` passed to [`Job::ask`](crate::Job::ask).
    fn answer(&self, from: Rank, question: &[u8]) -> Vec<u8>;
}

/// What the control thread shares with the program's threads.
pub(crate) struct Mesh {
    rank: Rank,
    connect_timeout: Duration,
    heartbeat_timeout: Duration,
    observer: Arc<dyn Observer>,
    pub(crate) notes: JobNotes,
    endpoint: Option<Arc<Endpoint>>,
    /// By rank. `None` for this rank and for those that are gone.
    peers: Vec<Mutex<Option<Peer>>>,
    liveness: Mutex<Liveness>,
    store: Replica,
    next_question: AtomicU64,
}

struct Peer {
    outbox: Outbox,
    /// Where the answer to each open question goes, together with the question's id.
    questions: HashMap<u64, mpsc::Sender<(u64, Vec<u8>)>>,
}

impl Mesh {
    /// `shortest_timeout` is the shortest heartbeat timeout of any rank.
    pub(crate) fn new(
        settings: &Resolved,
        job: burnring_tcp::JobId,
        shortest_timeout: Duration,
        endpoint: Option<Arc<Endpoint>>,
        observer: Arc<dyn Observer>,
    ) -> Arc<Self> {
        let Resolved { rank, world_size, connect_timeout, heartbeat_timeout, .. } = *settings;
        let watched = (0..world_size).map(|peer| peer != rank);
        let liveness = Liveness::new(watched, heartbeat_timeout, shortest_timeout, Instant::now());
        Arc::new(Self {
            rank,
            connect_timeout,
            heartbeat_timeout,
            observer,
            notes: JobNotes::joined(settings, job),
            endpoint,
            peers: (0..world_size).map(|_| Mutex::new(None)).collect(),
            liveness: Mutex::new(liveness),
            store: Replica::new(world_size),
            next_question: AtomicU64::new(0),
        })
    }

    /// Sends heartbeats and gives up on silent peers, for ever.
    pub(crate) async fn watch(&self) {
        let heartbeat = Frame::new(&Message::Heartbeat, None);
        let interval = self.liveness.lock().tick_interval();
        loop {
            let mut verdict = self.liveness.lock().tick(Instant::now());
            if verdict.send_heartbeat {
                self.send(0..self.peers.len(), &heartbeat);
            }
            verdict.silent.extend((0..self.peers.len()).filter(|&rank| {
                self.peers[rank].lock().as_ref().is_some_and(|peer| peer.outbox.has_overflowed())
            }));
            for rank in verdict.silent {
                self.notes.silent(rank, self.rank);
                self.send(0..self.peers.len(), &Frame::new(&Message::Silent(rank), None));
                let silence = self.heartbeat_timeout;
                self.give_up_on(rank, &Message::Expelled(silence), Departure::Silent(silence));
            }
            tokio::time::sleep(interval).await;
        }
    }

    /// Says goodbye, after all that is queued. The observer hears nothing more.
    pub(crate) fn leave(&self) {
        self.send(0..self.peers.len(), &Frame::new(&Message::Goodbye, None));
        let error =
            CommError::new(ErrorKind::Aborted, format!("rank {} has left the job", self.rank));
        for (rank, peer) in self.peers.iter().enumerate() {
            peer.lock().take();
            self.store.give_up_on(rank, error.clone());
        }
    }

    pub(crate) fn notify(&self, ranks: &[Rank], notice: &[u8]) {
        if fits("a notice", notice) {
            self.send(ranks.iter().copied(), &Frame::new(&Message::Notice(notice), None));
        }
    }

    pub(crate) fn ask(
        &self,
        ranks: &[Rank],
        question: &[u8],
        within: Duration,
    ) -> Vec<Option<Vec<u8>>> {
        let start = Instant::now();
        let mut answers = vec![None; ranks.len()];
        if !fits("a question", question) {
            return answers;
        }
        let first_id = self.next_question.fetch_add(ranks.len() as u64, Ordering::Relaxed);
        let (sender, receiver) = mpsc::channel();
        for (id, &rank) in (first_id..).zip(ranks) {
            self.with_peer(rank, |peer| {
                peer.questions.insert(id, sender.clone());
                peer.outbox.push(&Frame::new(&Message::Question(id, question), None));
            });
        }
        // The channel closes when every peer has answered or departed.
        drop(sender);
        while let Ok((id, answer)) = receiver.recv_timeout(within.saturating_sub(start.elapsed())) {
            answers[(id - first_id) as usize] = Some(answer);
        }
        for (id, &rank) in (first_id..).zip(ranks) {
            self.with_peer(rank, |peer| peer.questions.remove(&id));
        }
        answers
    }

    pub(crate) fn sever(&self, rank: Rank) {
        self.give_up_on(rank, &Message::Severed, Departure::Severed);
    }

    pub(crate) fn resign(&self, ranks: &[Rank]) {
        for &rank in ranks {
            self.give_up_on(rank, &Message::Resigned, Departure::Severed);
        }
    }

    fn give_up_on(&self, rank: Rank, last_words: &Message, how: Departure) {
        self.with_peer(rank, |peer| peer.outbox.dismiss(&Frame::new(last_words, None)));
        self.depart(rank, how);
    }

    /// Acts on a message. Returns how the peer went, if this was its last.
    fn handle(&self, from: Rank, message: Message) -> Option<Departure> {
        if self.with_peer(from, |_| ()).is_none() {
            // Or the end that follows a goodbye would be taken for a connection to resume.
            return matches!(message, Message::Goodbye).then_some(Departure::Left);
        }
        self.liveness.lock().heard(from);
        match message {
            Message::Heartbeat => {}
            Message::Goodbye => return Some(Departure::Left),
            Message::Expelled(silence) => {
                let stopped = self.liveness.lock().was_stopped(Instant::now());
                return Some(Departure::Expelled { silence, stopped });
            }
            Message::Silent(rank) => self.notes.silent(rank, from),
            Message::Severed => return Some(Departure::Severed),
            Message::Resigned => return Some(Departure::Resigned),
            Message::Notice(notice) => self.observer.notified(from, notice),
            Message::Question(id, question) => {
                let answer = self.observer.answer(from, question);
                let answer = fits("an answer", &answer).then_some(&answer[..]);
                self.send([from], &Frame::new(&Message::Answer(id, answer), None));
            }
            Message::Answer(id, answer) => {
                let asker = self.with_peer(from, |peer| peer.questions.remove(&id))??;
                let _ = asker.send((id, answer?.to_vec()));
            }
            Message::Set(key, value) => self.store.insert(from, key, value).unwrap_or_else(warn),
            Message::Release(section) => self.store.release(from, section),
            Message::Report(report) => self.endpoint.as_ref()?.take_report(from, &report),
        }
        None
    }

    fn depart(&self, rank: Rank, how: Departure) {
        // Kept to the end, so that a question to it is settled only after the observer knows.
        let Some(_peer) = self.peers[rank].lock().take() else { return };
        self.liveness.lock().forget(rank);
        let message = how.describe(format_args!("rank {rank}"), format_args!("rank {}", self.rank));
        let culprit = if how.is_own_fault() { self.rank } else { rank };
        let error = CommError::new(ErrorKind::RankLost, message).about([culprit]);
        tracing::debug!(target: "burnring", "rank {} saw that {error}", self.rank);
        self.observer.departed(rank, how);
        self.store.give_up_on(rank, error.clone());
        if let Some(endpoint) = &self.endpoint {
            endpoint.give_up_on(rank, error);
        }
    }

    fn send(&self, ranks: impl IntoIterator<Item = Rank>, frame: &Arc<Frame>) {
        for rank in ranks {
            self.with_peer(rank, |peer| peer.outbox.push(frame));
        }
    }

    fn with_peer<R>(&self, rank: Rank, action: impl FnOnce(&mut Peer) -> R) -> Option<R> {
        self.peers.get(rank)?.lock().as_mut().map(action)
    }
}

impl StoreEntries for Mesh {
    fn set(&self, key: &str, value: &[u8]) -> CommResult<()> {
        self.store.insert(self.rank, key, value)?;
        let (sender, written) = mpsc::channel();
        self.send(0..self.peers.len(), &Frame::new(&Message::Set(key, value), Some(sender)));
        // Once the kernel has the entry, it arrives even if this process is killed.
        let _ = written.recv_timeout(SET_TIMEOUT);
        Ok(())
    }

    fn get(&self, key: &str, writer: Option<Rank>) -> CommResult<Vec<u8>> {
        self.store.get(key, writer, self.connect_timeout)
    }
}

fn fits(what: &str, bytes: &[u8]) -> bool {
    let length = bytes.len();
    if length > MAX_NOTICE_BYTES {
        warn(format_args!(
            "{what} of {length} bytes was not sent: the limit is {MAX_NOTICE_BYTES}"
        ));
    }
    length <= MAX_NOTICE_BYTES
}

/// Reads `bytes` as a control connection.
pub fn fuzz_control_stream(bytes: &[u8]) {
    let store = Replica::new(2);
    for body in frame::split(bytes) {
        if let Ok(Message::Set(key, value)) = frame::decode(&body)
            && store.insert(1, key, value).is_ok()
        {
            assert_eq!(store.get(key, Some(1), Duration::ZERO).as_deref(), Ok(value));
        }
    }
}
