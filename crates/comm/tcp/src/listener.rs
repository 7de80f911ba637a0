use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use burnring_core::warn;
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use crate::handshake::{Call, Credentials, Failure, Transcript};
use crate::same_user::key_for;
use crate::secured::Secured;

/// How long a caller has to finish its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// How many handshakes may be under way, beyond one for each rank.
const SPARE_HANDSHAKES: usize = 128;

const BACKLOG: i32 = 4096;

/// A listening socket. Callers wait in its backlog until an [`Acceptor`] serves it.
#[derive(Debug)]
pub struct Listener {
    socket: Arc<Listening>,
    address: SocketAddr,
}

/// Stops listening when dropped. Closing is not enough: a child process that is just being started
/// holds a copy of every descriptor, and the port would stay taken for that moment.
#[derive(Debug)]
struct Listening(Socket);

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Read);
    }
}

impl Listener {
    /// Listens on `ip`, at the first of `ports` that is free. Port 0 lets the system choose.
    ///
    /// The unspecified IPv6 address stands for every interface, with or without IPv6.
    pub fn bind(ip: IpAddr, ports: impl IntoIterator<Item = u16>) -> io::Result<Self> {
        Self::bind_first(ip, ports, false)
    }

    /// Listens at a port together with this user's other processes that do the same. The system
    /// gives each caller to one of them. Only Unix can share a port.
    pub fn bind_shared(ip: IpAddr, port: u16) -> io::Result<Self> {
        Self::bind_first(ip, [port], true)
    }

    fn bind_first(
        ip: IpAddr,
        ports: impl IntoIterator<Item = u16>,
        shared: bool,
    ) -> io::Result<Self> {
        let mut outcome = Err(io::ErrorKind::AddrInUse.into());
        for port in ports {
            outcome = Self::bind_one(SocketAddr::new(ip, port), shared);
            if outcome.is_err() && !is_taken(&outcome) && ip.is_unspecified() {
                outcome = Self::bind_one(SocketAddr::from(([0; 4], port)), shared);
            }
            if !is_taken(&outcome) {
                break;
            }
        }
        outcome
    }

    fn bind_one(address: SocketAddr, shared: bool) -> io::Result<Self> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // Lets a job restart on its old port at once. On Windows it would let a port be stolen.
        socket.set_reuse_address(cfg!(unix))?;
        if shared {
            #[cfg(unix)]
            socket.set_reuse_port(true)?;
        }
        if address.is_ipv6() && address.ip().is_unspecified() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self { socket: Arc::new(Listening(socket)), address })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Hands each caller that passes the handshake to `admit`, for as long as the result lives.
    ///
    /// Call this inside a tokio runtime. `ranks` is how many genuine callers may come at once.
    pub fn serve(
        &self,
        credentials: Credentials,
        ranks: usize,
        admit: impl Fn(Call, Secured) + Send + Sync + 'static,
    ) -> io::Result<Acceptor> {
        let socket = TcpListener::from_std(self.socket.0.try_clone()?.into())?;
        let gate =
            Arc::new(Gate { credentials, admit: Box::new(admit), refusal: Mutex::new(None) });
        let mut task = JoinSet::new();
        let accepting = accept(socket, Arc::clone(&gate), ranks + SPARE_HANDSHAKES);
        let listening = Arc::clone(&self.socket);
        task.spawn(async move {
            let _listening = listening;
            accepting.await;
        });
        Ok(Acceptor { gate, task })
    }
}

fn is_taken(outcome: &io::Result<Listener>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)
}

/// Serves a [`Listener`] until it is dropped.
pub struct Acceptor {
    gate: Arc<Gate>,
    task: JoinSet<()>,
}

impl Acceptor {
    /// The last burnring process that was turned away, and why. It may be a rank that is missed.
    pub fn last_refusal(&self) -> Option<String> {
        self.gate.refusal.lock().clone()
    }

    /// Stops serving, and returns once this has let go of the socket.
    pub async fn stop(mut self) {
        self.task.shutdown().await;
    }
}

struct Gate {
    credentials: Credentials,
    admit: Box<dyn Fn(Call, Secured) + Send + Sync>,
    refusal: Mutex<Option<String>>,
}

struct Handshake {
    task: AbortHandle,
    /// Whether the caller has named this job, which an idle stranger has not.
    greeted: Arc<AtomicBool>,
}

/// At the limit a new caller displaces an old one. If it had to wait, idle strangers could keep
/// every rank out.
async fn accept(socket: TcpListener, gate: Arc<Gate>, limit: usize) {
    let mut tasks = JoinSet::new();
    let mut under_way = VecDeque::<Handshake>::new();
    loop {
        let Ok((stream, caller)) = socket.accept().await else {
            // Most likely out of descriptors, which the handshakes under way will give back.
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        under_way.retain(|handshake| !handshake.task.is_finished());
        if under_way.len() >= limit {
            let idle = under_way.iter().position(|it| !it.greeted.load(Ordering::Relaxed));
            if let Some(displaced) = under_way.remove(idle.unwrap_or(0)) {
                displaced.task.abort();
            }
        }
        let greeted = Arc::<AtomicBool>::default();
        let task = tasks.spawn(Arc::clone(&gate).examine(stream, caller, Arc::clone(&greeted)));
        under_way.push_back(Handshake { task, greeted });
        // In a flood, the handshakes under way still get their turn between two accepts.
        tokio::task::yield_now().await;
    }
}

impl Gate {
    async fn examine(
        self: Arc<Self>,
        mut stream: TcpStream,
        caller: SocketAddr,
        greeted: Arc<AtomicBool>,
    ) {
        let handshake = async {
            stream.set_nodelay(true)?;
            let me = &self.credentials;
            let key = key_for(&stream, stream.local_addr()?, &me.key);
            let (transcript, call, exchange) = Transcript::challenge(&mut stream, me, key).await?;
            greeted.store(true, Ordering::Relaxed);
            transcript.judge(&mut stream, exchange).await.map(|cipher| (call, cipher))
        };
        let outcome = timeout(HANDSHAKE_TIMEOUT, handshake).await;
        match outcome.unwrap_or_else(|elapsed| Err(Failure::Io(elapsed.into()))) {
            Ok((call, cipher)) => (self.admit)(call, Secured { stream, cipher }),
            Err(failure) => {
                let caller = caller.ip().to_canonical();
                tracing::debug!(target: "burnring", "dropped a caller at {caller}: {failure}");
                if !matches!(failure, Failure::Io(_) | Failure::Stranger) {
                    let refusal = format!("a caller at {caller} was turned away: {failure}");
                    let is_first = self.refusal.lock().replace(refusal.clone()).is_none();
                    // It may be this rank that is set up wrongly, and it would wait long to find out.
                    if is_first && !matches!(failure, Failure::OtherJob) {
                        warn(format_args!("rank {}: {refusal}", self.credentials.rank));
                    }
                }
            }
        }
    }
}
