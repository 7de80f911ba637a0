use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::time::Duration;

use burnring_core::{CommError, CommResult, Rank, RankList, WorldSize};
use burnring_tcp::Channel;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWriteExt, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::Layout;
use super::registration::Registration;
use super::venue::Listening;
use crate::errors::startup;
use crate::{Resolved, frame};

/// How long past a deadline a rank waits for a peer that can say better what went wrong.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message<T> {
    /// To rank 0, a rank's part in the current step. From rank 0, the step's result.
    Value(T),
    Failed(CommError),
    /// The sender will wait no longer, and asks rank 0 who is missing.
    OutOfTime,
}

type Heard = (Rank, io::Result<Vec<u8>>);

/// The connections between rank 0 and the others, which last only until the job has formed.
pub(super) struct Meeting {
    rank: Rank,
    world_size: WorldSize,
    timeout: Duration,
    /// Each with the address of this rank's end.
    seats: BTreeMap<Rank, (WriteHalf<Channel>, Option<IpAddr>)>,
    readers: JoinSet<()>,
    sender: mpsc::Sender<Heard>,
    heard: mpsc::Receiver<Heard>,
}

impl Meeting {
    pub(super) fn new(settings: &Resolved) -> Self {
        let Resolved { rank, world_size, connect_timeout: timeout, .. } = *settings;
        let (sender, heard) = mpsc::channel(64);
        let (seats, readers) = Default::default();
        Self { rank, world_size, timeout, seats, readers, sender, heard }
    }

    /// Runs `work` on every rank, and gives each rank all the results, or the first failure.
    pub(super) async fn exchange<T: Serialize + DeserializeOwned>(
        &mut self,
        work: impl Future<Output = CommResult<T>>,
    ) -> CommResult<Vec<T>> {
        let deadline = Instant::now() + self.timeout + GRACE;
        if self.rank != 0 {
            let all: Vec<T> = self.submit(work, deadline).await?;
            let complete = all.len() == self.world_size;
            return complete.then_some(all).ok_or_else(|| self.lost(0, None));
        }
        let outcome = self.gather(work, deadline).await;
        match &outcome {
            Ok(all) => self.tell_all(&Message::Value(all)).await,
            Err(error) => self.tell_all(&Message::<()>::Failed(error.clone())).await,
        }
        outcome
    }

    /// Sends the outcome of `work` to rank 0 and waits for its reply, which may be a failure that
    /// comes before the work is done.
    pub(super) async fn submit<T: Serialize, R: DeserializeOwned>(
        &mut self,
        work: impl Future<Output = CommResult<T>>,
        deadline: Instant,
    ) -> CommResult<R> {
        let mut work = pin!(work);
        let mut working = true;
        let heard = loop {
            tokio::select! {
                biased;
                (_, heard) = self.next() => break heard,
                outcome = &mut work, if working => {
                    working = false;
                    self.tell_all(&outcome.map_or_else(Message::Failed, Message::Value)).await;
                }
                () = sleep_until(deadline) => {
                    self.tell_all(&Message::<()>::OutOfTime).await;
                    let reply = timeout(GRACE, self.next()).await;
                    break reply.map_err(|_| self.late(vec![0]))?.1;
                }
            }
        };
        match heard {
            Ok(Message::Value(result)) if !working => Ok(result),
            Ok(Message::Failed(error)) => Err(error),
            other => Err(self.lost(0, other.err())),
        }
    }

    async fn gather<T: DeserializeOwned>(
        &mut self,
        work: impl Future<Output = CommResult<T>>,
        deadline: Instant,
    ) -> CommResult<Vec<T>> {
        let mut work = pin!(work);
        let mut parts = BTreeMap::new();
        while parts.len() < self.world_size {
            let (rank, heard) = tokio::select! {
                biased;
                own = &mut work, if !parts.contains_key(&0) => (0, Ok(Message::Value(own?))),
                heard = self.next() => heard,
                () = sleep_until(deadline) => (0, Ok(Message::OutOfTime)),
            };
            match heard {
                Ok(Message::Value(part)) => drop(parts.insert(rank, part)),
                Ok(Message::Failed(error)) => return Err(error),
                Ok(Message::OutOfTime) => {
                    let late = (0..self.world_size).filter(|rank| !parts.contains_key(rank));
                    return Err(self.late(late.collect()));
                }
                Err(error) => return Err(self.lost(rank, Some(error))),
            }
        }
        Ok(parts.into_values().collect())
    }

    pub(super) fn seat(&mut self, rank: Rank, channel: Channel) {
        let (local_ip, sender) = (channel.local_ip(), self.sender.clone());
        let (mut reader, writer) = tokio::io::split(channel);
        self.seats.insert(rank, (writer, local_ip));
        self.readers.spawn(async move {
            loop {
                let body = frame::read(&mut reader).await;
                let ended = body.is_err();
                if sender.send((rank, body)).await.is_err() || ended {
                    return;
                }
            }
        });
    }

    pub(super) async fn dismiss(&mut self, rank: Rank) {
        if let Some((mut writer, _)) = self.seats.remove(&rank) {
            let _ = timeout(GRACE, writer.shutdown()).await;
        }
    }

    /// The next message from any rank, or the end of its connection.
    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> (Rank, io::Result<Message<T>>) {
        let (rank, body) = self.heard.recv().await.expect("the meeting holds a sender");
        (rank, body.and_then(|body| frame::decode(&body)))
    }

    /// A rank that cannot be written to is passed over: reading from it will tell why.
    pub(super) async fn tell_all<T: Serialize>(&mut self, message: &Message<T>) {
        let frame = frame::encode(message);
        let deadline = Instant::now() + self.timeout;
        for (writer, _) in self.seats.values_mut() {
            let _ = timeout_at(deadline, frame::write(writer, &frame)).await;
        }
    }

    /// This rank's end of its connection to `rank`.
    pub(super) fn local_ip_towards(&self, rank: Rank) -> IpAddr {
        self.seats.get(&rank).and_then(|(_, ip)| *ip).unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// This rank's address in the meeting.
    pub(super) fn local_ip(&self) -> IpAddr {
        self.local_ip_towards(if self.rank == 0 { 1 } else { 0 })
    }

    fn late(&self, ranks: Vec<Rank>) -> CommError {
        let (list, timeout) = (RankList(&ranks), self.timeout);
        let message = format!(
            "{list} did not finish connecting within {timeout:?}; look for a stopped process or a \
             firewall between the hosts"
        );
        startup(message).about(ranks)
    }

    fn lost(&self, rank: Rank, cause: Option<io::Error>) -> CommError {
        let message = match cause {
            Some(cause) if cause.kind() != io::ErrorKind::InvalidData => {
                format!("rank {rank} went away while the ranks were connecting; see its output")
            }
            Some(cause) => format!("rank {rank} sent {cause}"),
            None => format!("rank {rank} sent a message out of turn"),
        };
        startup(message).about([rank])
    }
}

/// Reads `bytes` as a rendezvous connection, at each of its steps.
pub fn fuzz_rendezvous_stream(bytes: &[u8]) {
    for body in frame::split(bytes) {
        let _ = frame::decode::<Message<Registration>>(&body);
        let _ = frame::decode::<Message<Layout>>(&body);
        let _ = frame::decode::<Message<Listening>>(&body);
        let _ = frame::decode::<Message<Vec<Listening>>>(&body);
    }
}
