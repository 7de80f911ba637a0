use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use burnring_core::{CommResult, Rank, WorldSize};
use burnring_tcp::{JobId, Key};
use serde::{Deserialize, Serialize};

use crate::errors::startup;
use crate::system::{random_job_id, random_key};
use crate::{Resolved, system};

/// What a rank tells rank 0 of itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Registration {
    world_size: WorldSize,
    backend: String,
    transport: String,
    algorithm: String,
    encryption: String,
    min_ranks: Option<usize>,
    heartbeat_timeout: Duration,
    host: String,
    /// Which process this is, in words.
    process: String,
}

impl Registration {
    pub(super) fn new(settings: &Resolved) -> Self {
        Self {
            world_size: settings.world_size,
            backend: settings.backend.clone(),
            transport: settings.transport.clone(),
            algorithm: settings.algorithm.map_or("auto", |it| it.name()).to_owned(),
            encryption: settings.encryption.to_string(),
            min_ranks: settings.min_ranks,
            heartbeat_timeout: settings.heartbeat_timeout,
            host: system::host_identity(),
            process: format!("process {} on {}", std::process::id(), system::host_name()),
        }
    }

    /// Checks `new`, which claims `rank`, against rank 0's own and those already `present`.
    pub(super) fn check(present: &[Option<Self>], rank: Rank, new: &Self) -> CommResult<()> {
        let first = present[0].as_ref().expect("rank 0 registers first");
        let sizes = [first, new].map(|it| it.world_size.to_string());
        let least =
            [first, new].map(|it| it.min_ranks.map_or("none".to_owned(), |it| it.to_string()));
        for (what, variable, ours, theirs) in [
            ("world size", "WORLD_SIZE", &sizes[0], &sizes[1]),
            ("backend", "BURNRING_BACKEND", &first.backend, &new.backend),
            ("transport", "BURNRING_TRANSPORT", &first.transport, &new.transport),
            ("algorithm", "BURNRING_ALGORITHM", &first.algorithm, &new.algorithm),
            ("encryption", "BURNRING_ENCRYPTION", &first.encryption, &new.encryption),
            ("fewest ranks", "BURNRING_MIN_RANKS", &least[0], &least[1]),
        ] {
            if ours != theirs {
                let message = format!(
                    "the ranks disagree on the {what}: rank 0 has {ours} and rank {rank} has \
                     {theirs}; give every rank the same {variable}"
                );
                return Err(startup(message).about([0, rank]));
            }
        }
        let message = match present.get(rank) {
            Some(None) => return Ok(()),
            Some(Some(earlier)) => format!(
                "two processes claim rank {rank}: {} and {}; give each its own RANK, and each job \
                 its own MASTER_PORT",
                earlier.process, new.process
            ),
            None => format!("{} claims rank {rank}, outside a world of {}", new.process, sizes[0]),
        };
        Err(startup(message).about([rank]))
    }
}

/// What rank 0 tells every rank, once all have registered.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// Drawn afresh, so that nothing of an earlier job on the same ports is taken for this one's.
    pub(crate) job: JobId,
    /// Takes the token's place from here on, so that nothing else gives a way to guess the token.
    pub(crate) key: Key,
    /// Each rank's host, numbered in order of lowest rank.
    pub(crate) hosts: Vec<usize>,
    /// The address at which other hosts reached rank 0, if there are any.
    pub(crate) master_ip: Option<IpAddr>,
    /// The shortest of all ranks' timeouts, which sets the pace of everybody's heartbeats.
    pub(crate) heartbeat_timeout: Duration,
}

impl Layout {
    /// `reached_at` gives the address at which a rank other than 0 reached rank 0.
    pub(super) fn new(
        all: &[Registration],
        reached_at: impl Fn(Rank) -> IpAddr,
    ) -> CommResult<Self> {
        let mut numbers = HashMap::new();
        let mut number = |host| {
            let next = numbers.len();
            *numbers.entry(host).or_insert(next)
        };
        let hosts: Vec<_> = all.iter().map(|it| number(&it.host)).collect();
        Ok(Self {
            job: random_job_id()?,
            key: random_key()?,
            master_ip: hosts.iter().position(|host| *host != 0).map(reached_at),
            hosts,
            heartbeat_timeout: all.iter().map(|it| it.heartbeat_timeout).min().unwrap_or_default(),
        })
    }

    /// The address that other hosts can reach, for a rank that reached rank 0 from `route`.
    ///
    /// A rank that came over loopback is on rank 0's host, so rank 0's address is its own too.
    pub(super) fn outward(&self, route: IpAddr) -> IpAddr {
        self.master_ip.filter(|_| route.is_loopback()).unwrap_or(route)
    }
}
