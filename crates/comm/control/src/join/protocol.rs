//! What a newcomer and a join listener say to each other.

use std::time::Duration;

use burnring_core::{CommError, Rank, WorldSize};
use burnring_tcp::{Channel, Credentials};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::errors::startup;
use crate::{Place, Resolved, frame};

/// How often a newcomer is told to stay.
pub(super) const BEAT: Duration = Duration::from_secs(1);

/// What a newcomer must have in common with the job: a value for each of [`SharedSettings::VARIABLES`].
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SharedSettings([String; 5]);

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
    /// The newcomer's first word. The next is its answer to `Called`, and all others are the listener's.
    Request(SharedSettings),
    Present,
    Stay,
    Refused(CommError),
    Called,
    Invited(Invitation),
}

impl SharedSettings {
    const VARIABLES: [&str; 5] = [
        "BURNRING_JOB_ID",
        "BURNRING_BACKEND",
        "BURNRING_TRANSPORT",
        "BURNRING_ALGORITHM",
        "BURNRING_ENCRYPTION",
    ];

    pub(super) fn of(settings: &Resolved) -> Self {
        let algorithm = settings.algorithm.map_or("auto", |it| it.name());
        let job_id = settings.job_id.as_deref().unwrap_or("(unset)");
        let encryption = settings.encryption.to_string();
        Self(
            [job_id, &settings.backend, &settings.transport, algorithm, &encryption]
                .map(str::to_owned),
        )
    }

    /// Why a job with these settings cannot let in a newcomer with the `other`.
    pub(super) fn refusal(&self, other: &Self) -> Option<CommError> {
        let mut values = Self::VARIABLES.iter().zip(self.0.iter().zip(&other.0));
        let (variable, (ours, theirs)) = values.find(|(_, (ours, theirs))| ours != theirs)?;
        Some(startup(format!(
            "the job has {variable}={ours} and this process {theirs}; give it the same"
        )))
    }
}

/// A newcomer knows neither the job's launch nor who answers, so all listeners go by one name.
pub(super) fn credentials(settings: &Resolved) -> Credentials {
    Credentials { key: settings.key.clone(), job: *b"an elastic job's", rank: 0 }
}

pub(super) async fn say(stream: &mut Channel, message: &Message) -> Option<()> {
    timeout(BEAT, frame::write(stream, &frame::encode(message))).await.ok()?.ok()
}

pub(super) async fn hear(stream: &mut Channel, within: Duration) -> Option<Message> {
    frame::decode(&timeout(within, frame::read(stream)).await.ok()?.ok()?).ok()
}

/// Reads `bytes` as either end of a connection to a join listener.
pub fn fuzz_join_stream(bytes: &[u8]) {
    frame::split(bytes).for_each(|body| drop(frame::decode::<Message>(&body)));
}
