mod introduction;
mod names;
mod parse;
mod resolved;
mod token;
mod trace_dir;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use crate::environment::Environment;
pub use names::check_variable_names;
pub use resolved::{MAX_WORLD_SIZE, Resolved, timeout};
use token::Token;
pub use token::read_token_file;
pub use trace_dir::trace_dir;

/// How a process finds and joins its job.
///
/// An option that is not set here is read from the environment variable named beside it, and else
/// has its default. Values are checked when the job is joined.
///
/// ```
/// # use burnring_control::Settings;
/// let settings = Settings::new().rank(1).world_size(2).master_addr("node0").token_file("job.token");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Settings {
    rank: Option<usize>,
    world_size: Option<usize>,
    local_rank: Option<usize>,
    master_addr: Option<String>,
    master_port: Option<u16>,
    job_id: Option<String>,
    backend: Option<String>,
    transport: Option<String>,
    algorithm: Option<String>,
    token: Option<Token>,
    token_file: Option<PathBuf>,
    insecure: Option<bool>,
    encryption: Option<String>,
    ifname: Option<String>,
    advertise_addr: Option<String>,
    port_range: Option<RangeInclusive<u16>>,
    connect_timeout: Option<Duration>,
    timeout: Option<Duration>,
    heartbeat_timeout: Option<Duration>,
    trace_dir: Option<PathBuf>,
    min_ranks: Option<usize>,
    join_running: Option<bool>,
    environment: Environment,
}

impl Settings {
    /// Creates settings that leave everything to the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// This process's number, from 0. `RANK`, or the launcher's own variable.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The number of processes, at most 1,024. `WORLD_SIZE`, or the launcher's own variable.
    pub fn world_size(self, world_size: usize) -> Self {
        Self { world_size: Some(world_size), ..self }
    }

    /// This process's number on its host. `LOCAL_RANK`, or the launcher's own variable.
    pub fn local_rank(self, local_rank: usize) -> Self {
        Self { local_rank: Some(local_rank), ..self }
    }

    /// The name or IP address of rank 0's host, with or without a port. `MASTER_ADDR`.
    pub fn master_addr(self, address: impl Into<String>) -> Self {
        Self { master_addr: Some(address.into()), ..self }
    }

    /// The port at which the ranks meet. `MASTER_PORT`; by default 29500, or one that follows from
    /// the job's [id](Self::job_id) and the launcher's name for it.
    pub fn master_port(self, port: u16) -> Self {
        Self { master_port: Some(port), ..self }
    }

    /// A name for the job, which is no secret. Processes with different ones never meet, even at one
    /// port. `BURNRING_JOB_ID`; by default none.
    pub fn job_id(self, id: impl Into<String>) -> Self {
        Self { job_id: Some(id.into()), ..self }
    }

    /// The backend that runs collectives: a name, a `BackendType` or a `DistributedBackend`.
    /// `BURNRING_BACKEND`; by default `native`.
    pub fn backend(self, backend: impl ToString) -> Self {
        Self { backend: Some(backend.to_string()), ..self }
    }

    /// What connects the ranks: `tcp`, `shm` or a registered name. `BURNRING_TRANSPORT`; by default
    /// `auto`, which is shared memory within a host and TCP between hosts.
    pub fn transport(self, transport: impl Into<String>) -> Self {
        Self { transport: Some(transport.into()), ..self }
    }

    /// The algorithm for every call that it can run: `eager`, `direct`, `ring` or `hosts`.
    /// `BURNRING_ALGORITHM`; by default `auto`, which asks the cost model.
    pub fn algorithm(self, algorithm: impl Into<String>) -> Self {
        Self { algorithm: Some(algorithm.into()), ..self }
    }

    /// The secret that all ranks share, which a job on several hosts needs. `BURNRING_TOKEN`.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Token(token.into())), token_file: None, ..self }
    }

    /// A file that holds the token. `BURNRING_TOKEN_FILE`.
    pub fn token_file(self, path: impl Into<PathBuf>) -> Self {
        Self { token_file: Some(path.into()), token: None, ..self }
    }

    /// Lets a job on several hosts run with no token, open to all who can reach it.
    /// `BURNRING_INSECURE`.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure: Some(insecure), ..self }
    }

    /// Which data links are encrypted: `on` for those between hosts, `always` for every one on TCP, or
    /// `off` on a network that you trust. `BURNRING_ENCRYPTION`; by default `on`.
    pub fn encryption(self, encryption: impl Into<String>) -> Self {
        Self { encryption: Some(encryption.into()), ..self }
    }

    /// The network interface that a job on several hosts listens on: a name such as `eth0` or a
    /// subnet such as `10.1.0.0/16`. `BURNRING_IFNAME`; by default the one that leads to rank 0.
    #[doc(alias = "interface")]
    pub fn ifname(self, name_or_subnet: impl Into<String>) -> Self {
        Self { ifname: Some(name_or_subnet.into()), ..self }
    }

    /// The name or IP address at which other hosts reach this rank, where that is not the address
    /// it listens on. `BURNRING_ADVERTISE_ADDR`.
    pub fn advertise_addr(self, address: impl Into<String>) -> Self {
        Self { advertise_addr: Some(address.into()), ..self }
    }

    /// The ports that ranks may listen on; each takes one. `BURNRING_PORT_RANGE`; by default any.
    pub fn port_range(self, ports: RangeInclusive<u16>) -> Self {
        Self { port_range: Some(ports), ..self }
    }

    /// How long to wait for the other ranks to start. `BURNRING_CONNECT_TIMEOUT`; by default 300 s.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    /// How long a call may wait for a living rank. `BURNRING_TIMEOUT`; by default 1800 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// How long a rank may be frozen or cut off before it counts as lost.
    /// `BURNRING_HEARTBEAT_TIMEOUT`; by default 30 s.
    pub fn heartbeat_timeout(self, timeout: Duration) -> Self {
        Self { heartbeat_timeout: Some(timeout), ..self }
    }

    /// Where the flight recorder writes its dumps, or `off` for nowhere. `BURNRING_TRACE_DIR`; by
    /// default `burnring/traces` in the user's state directory, such as `~/.local/state`.
    pub fn trace_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { trace_dir: Some(path.into()), ..self }
    }

    /// Makes the job elastic: it takes newcomers, and is meant to go on while it has this many
    /// ranks. `BURNRING_MIN_RANKS`.
    pub fn min_ranks(self, min_ranks: usize) -> Self {
        Self { min_ranks: Some(min_ranks), ..self }
    }

    /// Joins an elastic job that already runs, which gives this process its rank. `BURNRING_JOIN`.
    pub fn join_running(self, join: bool) -> Self {
        Self { join_running: Some(join), ..self }
    }

    /// Reads variables through `lookup`, and not from the process's environment.
    pub fn environment(
        self,
        lookup: impl Fn(&str) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { environment: Environment::Given(std::sync::Arc::new(lookup)), ..self }
    }

    /// Reads no environment variable: an option that is not set has its default.
    pub fn ignore_environment(self) -> Self {
        self.environment(|_| None)
    }
}
