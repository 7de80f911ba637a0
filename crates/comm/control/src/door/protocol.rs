//! What a newcomer and a door say to each other.

use std::time::Duration;

use burnring_core::{CommError, Rank, WorldSize};
use burnring_tcp::Credentials;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::rendezvous::startup;
use crate::{Place, Resolved, frame};

/// How often a newcomer is told to stay.
pub(super) const BEAT: Duration = Duration::from_secs(1);

/// What a newcomer must have in common with the job.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Kit {
    backend: String,
    transport: String,
}

/// A newcomer's place in the job's next generation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    /// Where the generation meets.
    pub place: Place,
    /// The rank to take.
    pub rank: Rank,
    /// The number of members and newcomers.
    pub world_size: WorldSize,
    /// The job's own setting, which a newcomer adopts.
    pub min_ranks: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Message {
    /// The newcomer's first word. The next is its answer to `Called`, and all others are the door's.
    Knock(Kit),
    Present,
    Stay,
    Refused(CommError),
    Called,
    Invited(Invitation),
}

impl Kit {
    pub(super) fn of(settings: &Resolved) -> Self {
        Self { backend: settings.backend.clone(), transport: settings.transport.clone() }
    }

    pub(super) fn refuse(&self, other: &Self) -> CommError {
        let (variable, ours, theirs) = if self.backend == other.backend {
            ("BURNRING_TRANSPORT", &self.transport, &other.transport)
        } else {
            ("BURNRING_BACKEND", &self.backend, &other.backend)
        };
        startup(format!(
            "the job has {variable}={ours} and this process {theirs}; give it the same"
        ))
    }
}

/// A newcomer knows neither the job's id nor who answers, so all doors go by one name.
pub(super) fn credentials(settings: &Resolved) -> Credentials {
    Credentials { key: settings.key.clone(), job: *b"an elastic job's", rank: 0 }
}

pub(super) async fn say(stream: &mut TcpStream, message: &Message) -> Option<()> {
    timeout(BEAT, stream.write_all(&frame::encode(message))).await.ok()?.ok()
}

pub(super) async fn hear(stream: &mut TcpStream, within: Duration) -> Option<Message> {
    frame::decode(&timeout(within, frame::read(stream)).await.ok()?.ok()?).ok()
}

/// Reads `bytes` as either end of a connection to a door.
pub fn fuzz_door_stream(bytes: &[u8]) {
    frame::split(bytes).for_each(|body| drop(frame::decode::<Message>(&body)));
}
