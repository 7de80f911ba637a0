use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use burnring_core::{Rank, WorldSize};
use burnring_group::{ProcessGroup, Settings};
use socket2::{Domain, Socket, Type};

/// Runs `test` on `count` ranks, each a thread, and returns their results in order of rank.
///
/// # Panics
///
/// If any rank does, with the messages of all that did.
pub fn on_threads<R: Send>(count: WorldSize, test: impl Fn(ProcessGroup) -> R + Sync) -> Vec<R> {
    Ranks::new(count).on_threads(test)
}

/// Runs `test` on `count` ranks, each a process. See [`Ranks::on_processes`].
pub fn on_processes(count: WorldSize, test: impl FnOnce(ProcessGroup)) {
    Ranks::new(count).on_processes(test);
}

/// A job on this machine's loopback for one test. It ignores the environment's settings.
pub struct Ranks {
    pub(crate) count: WorldSize,
    pub(crate) deadline: Duration,
    pub(crate) casualties: Vec<Rank>,
    configure: Box<dyn Fn(Rank, Settings) -> Settings + Send + Sync>,
}

impl Ranks {
    /// Describes a job of `count` ranks.
    pub fn new(count: WorldSize) -> Self {
        let configure = Box::new(|_, settings| settings);
        Self { count, deadline: Duration::from_secs(300), casualties: Vec::new(), configure }
    }

    /// Lets `configure` change each rank's settings, on that rank, just before it joins.
    #[must_use]
    pub fn configure(
        self,
        configure: impl Fn(Rank, Settings) -> Settings + Send + Sync + 'static,
    ) -> Self {
        Self { configure: Box::new(configure), ..self }
    }

    /// Sets how long the test may take before it fails as a hang. The default is five minutes.
    #[must_use]
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Lets the process of `rank` die or freeze. It is killed when the others are done.
    #[must_use]
    pub fn expect_loss_of(mut self, rank: Rank) -> Self {
        self.casualties.push(rank);
        self
    }

    pub(crate) fn join(&self, rank: Rank, port: u16, token: &str) -> ProcessGroup {
        let settings = Settings::new().ignore_environment().rank(rank).world_size(self.count);
        let settings = settings.master_addr("127.0.0.1").master_port(port).token(token);
        let settings = settings.connect_timeout(self.deadline / 2).timeout(self.deadline / 2);
        ProcessGroup::with_settings(&(self.configure)(rank, settings))
            .unwrap_or_else(|error| panic!("rank {rank} cannot join: {error}"))
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ranks").field("count", &self.count).finish_non_exhaustive()
    }
}

/// Where the ranks of one test meet.
pub(crate) struct Venue {
    pub(crate) port: u16,
    pub(crate) token: String,
    /// On Linux a socket that does not listen keeps the port from other tests, but not from rank 0.
    _reservation: Option<Socket>,
}

impl Venue {
    pub(crate) fn new() -> Self {
        let reserve = || {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
            let port = socket.local_addr()?.as_socket().map_or(0, |address| address.port());
            std::io::Result::Ok((socket, port))
        };
        let (socket, port) = reserve().expect("no port is free on loopback");
        let token = format!("{:016x}", getrandom::u64().expect("the system has no random numbers"));
        Self { port, token, _reservation: cfg!(target_os = "linux").then_some(socket) }
    }
}
