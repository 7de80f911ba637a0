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
///
/// # Variables
///
/// Space around a value is ignored, and an empty variable counts as unset. Timeouts are in seconds,
/// such as `30`, `0.5` or `30s`, from a millisecond to ten years. Switches take `1`, `true`, `yes`,
/// `on` and their opposites. Names of backends and transports may be in any case.
///
/// An unknown variable that starts with `BURNRING_` is an error, and so is one that differs from a
/// setting by one letter or by its case. The exceptions start with `BURNRING_TEST_`, or are those
/// in which Kubernetes describes a service, such as `BURNRING_MASTER_SERVICE_HOST`.
///
/// # Launchers
///
/// | Launcher | Rank | World size | Local rank | Ranks on this host |
/// |---|---|---|---|---|
/// | `burnring run`, torchrun, PyTorchJob | `RANK` | `WORLD_SIZE` | `LOCAL_RANK` | `LOCAL_WORLD_SIZE` |
/// | Open MPI | `OMPI_COMM_WORLD_RANK` | `OMPI_COMM_WORLD_SIZE` | `OMPI_COMM_WORLD_LOCAL_RANK` | `OMPI_COMM_WORLD_LOCAL_SIZE` |
/// | MPICH | `PMI_RANK` | `PMI_SIZE` | `MPI_LOCALRANKID` | `MPI_LOCALNRANKS` |
/// | Slurm | `SLURM_PROCID` | `SLURM_STEP_NUM_TASKS`, `SLURM_NTASKS` or the sum of `SLURM_TASKS_PER_NODE` | `SLURM_LOCALID` | from the number of nodes |
/// | Kubeflow Trainer | `PET_NODE_RANK` | `PET_NNODES` | | |
///
/// When the launcher says that all ranks are on one host, they meet on loopback whatever
/// `MASTER_ADDR` is. A wrapper that moves each rank into its own network namespace must therefore
/// unset the variable in the last column.
///
/// When one launcher runs inside another, the innermost wins. On Linux that is the one whose
/// variables the nearest ancestor process set. Elsewhere, and in a tie, it is the first in the
/// table. A `RANK` that was set before `srun` ties with `srun`, and if their world sizes differ
/// that is an error, because each task might otherwise train alone. Other ties with different sizes
/// give a warning.
///
/// A Slurm batch script and the shell of `salloc` are one process, so a program that they start
/// without `srun` is a group of one. In a step that spans the components of a heterogeneous job,
/// rank 0 is on the step's first node in the lowest component, as listed by
/// `SLURM_JOB_NODELIST_HET_GROUP_n` or `SLURM_JOB_NODELIST_PACK_GROUP_n`. A heterogeneous step
/// inside an ordinary job needs `MASTER_ADDR` if rank 0 is not on the first node by name.
///
/// Kubeflow starts one command in each pod, and may set `PET_MASTER_ADDR` and `PET_MASTER_PORT`. A
/// PyTorchJob's `RANK` counts pods, but its `WORLD_SIZE` counts `nprocPerNode` ranks for each pod.
/// If that number is above 1, running the program directly is an error, because the other ranks
/// would never start. Your own script may start it once for each `LOCAL_RANK`, and the rank is then
/// the pod's number × `nprocPerNode` + `LOCAL_RANK`.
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
    ///
    /// Examples are `node0`, `10.0.0.5`, `::1`, `[::1]` and `node0:4000`. A port given here wins
    /// over the variable `MASTER_PORT`. A name is looked up until it resolves or the connect
    /// timeout ends, and each of its addresses is tried. A rank learns its own address from its
    /// connection to rank 0, so a name that resolves to 127.0.1.1 on its own host, as on Debian,
    /// needs no setting.
    pub fn master_addr(self, address: impl Into<String>) -> Self {
        Self { master_addr: Some(address.into()), ..self }
    }

    /// The port at which the ranks meet. `MASTER_PORT`; by default 29500, or one that follows from
    /// the job's [id](Self::job_id) and the launcher's name for it.
    ///
    /// A job with a name and no port derives eight ports from the name, within the [port
    /// range](Self::port_range) or else 20000-29399, and rank 0 takes the first that is free. The
    /// name is part of the handshake, so two jobs never mix. These launchers give one:
    ///
    /// - Open MPI: `PMIX_NAMESPACE` and the random key that `mpirun` draws.
    /// - MPICH, on one host only: the process id of its proxy.
    /// - Slurm: `SLURM_JOB_ID` and `SLURM_STEP_ID`.
    /// - torchrun: `MASTER_PORT`, when its agent's own store has taken that port
    ///   (`TORCHELASTIC_USE_AGENT_STORE=True`).
    ///
    /// A job with no name meets at the first port of the range, or else at 29500. Only its port and
    /// its token tell it from another job. Unless the job is elastic, the port is closed once all
    /// ranks have arrived.
    pub fn master_port(self, port: u16) -> Self {
        Self { master_port: Some(port), ..self }
    }

    /// A name for the job, which is no secret. Processes with different ones never meet, even at one
    /// port. `BURNRING_JOB_ID`; by default none.
    pub fn job_id(self, id: impl Into<String>) -> Self {
        Self { job_id: Some(id.into()), ..self }
    }

    /// The backend that runs collectives: a name, a `BackendType` or a `DistributedBackend`.
    /// `BURNRING_BACKEND`; by default `auto`, which is `native` with NCCL for CUDA tensors on one
    /// host.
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
    ///
    /// The token never crosses the network, and `Debug` does not show it. A caller with a wrong
    /// token or protocol version is told so and fails at once, while the listening rank warns once
    /// and goes on. A rank of another job is told so, and keeps looking for its own rank 0.
    ///
    /// With no token, a job stays on loopback, and both ends of each connection to the master port
    /// check that the other belongs to the same user. Ranks that run as different users therefore
    /// need a token. On Linux the kernel names the owner of a socket (`sock_diag`). On other
    /// systems, and in sandboxes where that fails, the ranks prove that they can read
    /// `~/.burnring-token`, which the first of them creates. If neither works, the job asks for a
    /// token.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(Token(token.into())), token_file: None, ..self }
    }

    /// A UTF-8 file of at most 4 KiB that holds the token. `BURNRING_TOKEN_FILE`, which is ignored
    /// if `BURNRING_TOKEN` is set.
    pub fn token_file(self, path: impl Into<PathBuf>) -> Self {
        Self { token_file: Some(path.into()), token: None, ..self }
    }

    /// Lets a job on several hosts run with no token, open to all who can reach it.
    /// `BURNRING_INSECURE`.
    ///
    /// Traffic is still encrypted, but anybody can join or pose as rank 0. A master port on
    /// loopback still admits only the same user.
    pub fn insecure(self, insecure: bool) -> Self {
        Self { insecure: Some(insecure), ..self }
    }

    /// Which data links are encrypted: `on` for those between hosts, `always` for every one on TCP, or
    /// `off` on a network that you trust. `BURNRING_ENCRYPTION`; by default `on`.
    ///
    /// The variable also takes `1` and `0`. The ranks compare this setting over an encrypted
    /// connection, and all fail if it differs. It does not cover MPI, Gloo, NCCL, or a backend or
    /// transport of your own. Shared memory has no name, and is handed over on a Unix socket only
    /// to a process that knows a secret of the job.
    pub fn encryption(self, encryption: impl Into<String>) -> Self {
        Self { encryption: Some(encryption.into()), ..self }
    }

    /// The network interface that a job on several hosts listens on: a name such as `eth0` or a
    /// subnet such as `10.1.0.0/16`. `BURNRING_IFNAME`; by default the one that leads to rank 0.
    ///
    /// An address works too, and so does a list such as `ib0,eth0`, of which the first that the
    /// host has is used. The master address must lead to rank 0 on this interface. A job on one
    /// host uses loopback, though the interface must exist.
    ///
    /// Without this setting, the master port listens on the master address if that is one of the
    /// host's own IP addresses, and otherwise on every interface. It stays on loopback if the
    /// master address is loopback, or if the launcher says that the job has one host.
    #[doc(alias = "interface")]
    pub fn ifname(self, name_or_subnet: impl Into<String>) -> Self {
        Self { ifname: Some(name_or_subnet.into()), ..self }
    }

    /// The name or IP address at which other hosts reach this rank, where that is not the address
    /// it listens on. `BURNRING_ADVERTISE_ADDR`.
    ///
    /// A NAT must forward the ports under the same numbers. Ranks on one host still call each other
    /// directly. If the address is not one of the host's own, the rank listens on every interface
    /// unless [`ifname`](Self::ifname) is set.
    pub fn advertise_addr(self, address: impl Into<String>) -> Self {
        Self { advertise_addr: Some(address.into()), ..self }
    }

    /// The ports that ranks may listen on; each takes one. `BURNRING_PORT_RANGE`; by default any.
    ///
    /// While an elastic job grows, each rank has two listeners and rank 0 has three, and the range
    /// needs room for them.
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
    ///
    /// A separate thread sends ten heartbeats in this time. Silence counts only while the listening
    /// rank itself runs, so a job can be suspended as a whole.
    ///
    /// Within this time, a connection between hosts that is reset, or carries nothing for two
    /// heartbeats though bytes are due, is resumed from the first byte that did not arrive. One
    /// that was closed in good order, as by a proxy, has only 2 s to come back. If the peer's port
    /// refuses the new connection, or hangs up on three, the peer is lost at once. That is how a
    /// killed rank is noticed, but a firewall that rejects connections, or an `ssh -L` tunnel that
    /// is down, looks the same.
    ///
    /// Ranks must keep their addresses. Connections are not resumed while the ranks first meet,
    /// within a host, or after one end has left the job, which waits 2 s for its last bytes to
    /// arrive.
    pub fn heartbeat_timeout(self, timeout: Duration) -> Self {
        Self { heartbeat_timeout: Some(timeout), ..self }
    }

    /// Where the flight recorder writes its dumps, or `off` for nowhere. `BURNRING_TRACE_DIR`; by
    /// default `burnring/traces` in the user's state directory, such as `~/.local/state`.
    ///
    /// | Event | Who dumps | How often |
    /// |---|---|---|
    /// | A group fails | Its living members, even those in no call | 32 times, then once in 10 s |
    /// | An error leaves the group usable | The ranks that meet it | 3 times, then once in 10 s |
    /// | A request | All living ranks of the job | Always |
    ///
    /// An errored input or an invalid argument causes no dump on its own rank, and shows in the
    /// next. A failed call returns once its dump is written, or after 2 s. A dump that cannot be
    /// written is only a warning, and a rank prints at most one line about dumps in a minute.
    ///
    /// A dump has about 240 kB, only its owner can read it, and it replaces the rank's last one
    /// atomically. Only the folders of the 32 latest jobs are kept. A job that grows gets a new
    /// folder, but one that shrinks does not. Jobs of the test kit write nothing unless they are
    /// given a directory.
    pub fn trace_dir(self, path: impl Into<PathBuf>) -> Self {
        Self { trace_dir: Some(path.into()), ..self }
    }

    /// Makes the job elastic: it takes newcomers, and is meant to go on while it has this many
    /// ranks. `BURNRING_MIN_RANKS`.
    ///
    /// It is from 1 to the world size, and the same on all ranks. Every rank then keeps the master
    /// port open, even in a job of one rank: on loopback if the job met there, on the master's host
    /// at the address where the ranks met, and on other hosts at the rank's own address. The ranks
    /// of a host share the port through `SO_REUSEPORT`, which Linux allows only among one user's
    /// processes. While the job grows, rank 0 opens one more port. Callers pass the same handshake
    /// as any rank, and only then count as newcomers.
    pub fn min_ranks(self, min_ranks: usize) -> Self {
        Self { min_ranks: Some(min_ranks), ..self }
    }

    /// Joins an elastic job that already runs, which gives this process its rank. `BURNRING_JOIN`.
    ///
    /// The job also gives the world size and `min_ranks`. The master address may be any host of the
    /// job, but must be loopback if the job met there. The process looks for the job until the
    /// connect timeout, and then waits for as long as the job runs or is full. It fails 3 s after
    /// the job has ended, or after 8 attempts to connect to the members.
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
    ///
    /// There is then no default [`trace_dir`](Self::trace_dir). Neither this nor
    /// [`environment`](Self::environment) looks for misspelt names.
    pub fn ignore_environment(self) -> Self {
        self.environment(|_| None)
    }
}
