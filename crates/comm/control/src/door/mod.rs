//! Where new processes wait to be let into an elastic job.
//!
//! Every rank listens at the master port, which the ranks of a host share, and the system gives each
//! caller to one of them. So nothing has to be taken over when a rank dies. A newcomer stays only
//! with a rank whose program keeps asking who waits. From any other, be it frozen, voted out or just
//! busy, it soon goes and knocks again.

mod guest;
mod hosts;
mod visit;

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use burnring_core::{CommError, CommResult, Rank, WorldSize, warn};
use burnring_tcp::{Address, Call, Credentials, Listener, Purpose};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

pub use guest::Guest;
pub(crate) use hosts::note_hosts;
pub use visit::Visit;

use crate::rendezvous::{Venue, is_this_host, startup};
use crate::{Place, Reception, Resolved, frame};

/// How often a newcomer is told to stay.
const BEAT: Duration = Duration::from_secs(1);

/// The most newcomers that wait at one rank. Others are sent to knock again.
const MAX_WAITING: usize = 128;

/// One rank's share of the door. It outlives the job's generations, and closes when dropped.
pub struct Door {
    lobby: Arc<Lobby>,
    ip: IpAddr,
    master_host: String,
    /// Dropping the sender ends the thread.
    thread: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

struct Lobby {
    kit: Kit,
    /// For each newcomer, the way to call it forward and to say where it is to go.
    waiting: Mutex<Vec<oneshot::Sender<mpsc::Sender<Guest>>>>,
    /// How often the program has asked who waits.
    looks: AtomicU64,
}

/// What a newcomer must have in common with the job.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Kit {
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
enum Message {
    /// The newcomer's first word. The next is its answer to `Called`, and all others are the door's.
    Knock(Kit),
    Present,
    Stay,
    Refused(CommError),
    Called,
    Invited(Invitation),
}

impl Door {
    /// Opens the door of a rank that its peers reach at `local_address`.
    pub fn open(settings: &Resolved, local_address: IpAddr) -> CommResult<Self> {
        let (waiting, looks) = Default::default();
        let lobby = Arc::new(Lobby { kit: Kit::of(settings), waiting, looks });
        let (stay, leave) = oneshot::channel();
        let (report, outcome) = mpsc::channel();
        let (settings, served) = (settings.clone(), Arc::clone(&lobby));
        let serve = async move {
            let (ip, master) = locate(&settings, local_address).await?;
            let bound = Listener::bind_shared(ip, master.port);
            let keeping = served.keep(bound, ip, master.port, credentials(&settings));
            let _ = report.send((ip, master.host));
            tokio::select! {
                () = keeping => {}
                _ = leave => {}
            }
            Ok(())
        };
        let (failed, failure) = mpsc::channel();
        let run = move || drop(failed.send(block_on(serve)));
        let thread = thread::Builder::new().name("burnring-door".to_owned());
        let thread = thread.spawn(run).map_err(cannot_run)?;
        let Ok((ip, master_host)) = outcome.recv() else {
            let failure = failure.recv().ok().and_then(Result::err);
            return Err(failure.unwrap_or_else(|| cannot_run("it panicked")));
        };
        Ok(Self { lobby, ip, master_host, thread: Mutex::new(Some((stay, thread))) })
    }

    /// How many newcomers wait at this rank. Asking makes them stay.
    pub fn waiting(&self) -> usize {
        self.lobby.looks.fetch_add(1, Ordering::Relaxed);
        self.lobby.waiting.lock().iter().filter(|call| !call.is_closed()).count()
    }

    /// Calls forward all who wait, and returns those that answer within a second.
    pub fn call(&self) -> Vec<Guest> {
        let (present, guests) = mpsc::channel();
        for call in self.lobby.waiting.lock().drain(..) {
            let _ = call.send(present.clone());
        }
        drop(present);
        guests.iter().collect()
    }

    /// Opens a port that members and newcomers can reach, on a rank that is at `local_address`.
    pub fn reception(&self, settings: &Resolved, local_address: IpAddr) -> CommResult<Reception> {
        let ip = if self.ip.is_loopback() { local_address } else { self.ip };
        let host = match &settings.advertised_host {
            Some(host) if !ip.is_loopback() => host.clone(),
            _ if ip.is_unspecified() => self.master_host.clone(),
            _ => ip.to_string(),
        };
        Reception::open(settings, ip, host)
    }

    /// Stops listening for good, and sends those who wait to the other ranks.
    pub fn close(&self) {
        if let Some((stay, thread)) = self.thread.lock().take() {
            drop(stay);
            let _ = thread.join();
        }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.close();
    }
}

impl std::fmt::Debug for Door {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Door({})", self.ip)
    }
}

/// The address to listen on, and the master's. On the master's host the door is where the ranks
/// first met, and on any other it is no wider than the rank's own listener.
async fn locate(settings: &Resolved, local_address: IpAddr) -> CommResult<(IpAddr, Address)> {
    let Venue { host, ports, ip, .. } = Venue::of_master(settings).await?;
    let master = Address { host, port: ports[0] };
    let narrow =
        ip.is_unspecified() && settings.advertised_host.is_none() && !is_this_host(&master).await;
    Ok((if narrow { local_address } else { ip }, master))
}

impl Lobby {
    /// Serves the port for ever. If something else has it, this waits until it is free.
    async fn keep(
        self: Arc<Self>,
        mut bound: io::Result<Listener>,
        ip: IpAddr,
        port: u16,
        credentials: Credentials,
    ) {
        // Where ports cannot be shared, it is as it should be that another rank has this one.
        let mut should_warn = cfg!(unix);
        loop {
            let lobby = Arc::clone(&self);
            let admit = move |call: Call, stream| {
                if call.purpose == Purpose::Join {
                    tokio::spawn(Arc::clone(&lobby).attend(stream));
                }
            };
            match bound.and_then(|listener| listener.serve(credentials.clone(), 0, admit)) {
                Ok(_acceptor) => std::future::pending().await,
                Err(error) if std::mem::take(&mut should_warn) => warn(format_args!(
                    "no process can join the job at port {port} of {ip} for now: {error}"
                )),
                Err(_) => {}
            }
            sleep(BEAT).await;
            bound = Listener::bind_shared(ip, port);
        }
    }

    /// Keeps one newcomer waiting. Returning early sends it to knock again.
    async fn attend(self: Arc<Self>, mut stream: TcpStream) -> Option<()> {
        let Message::Knock(kit) = hear(&mut stream, 3 * BEAT).await? else { return None };
        if kit != self.kit {
            return say(&mut stream, &Message::Refused(self.kit.refuse(&kit))).await;
        }
        let (call, mut called) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            waiting.retain(|call| !call.is_closed());
            (waiting.len() < MAX_WAITING).then(|| waiting.push(call))?;
        }
        let present = loop {
            let (looks, mut byte) = (self.looks.load(Ordering::Relaxed), [0]);
            say(&mut stream, &Message::Stay).await?;
            tokio::select! {
                biased;
                // It has nothing to say, so this is the end of its connection.
                _ = stream.peek(&mut byte) => return None,
                present = &mut called => break present.ok()?,
                () = sleep(BEAT) => (self.looks.load(Ordering::Relaxed) != looks).then_some(())?,
            }
        };
        say(&mut stream, &Message::Called).await?;
        let Message::Present = hear(&mut stream, BEAT).await? else { return None };
        present.send(Guest(stream.into_std().ok()?)).ok()
    }
}

impl Kit {
    fn of(settings: &Resolved) -> Self {
        Self { backend: settings.backend.clone(), transport: settings.transport.clone() }
    }

    fn refuse(&self, other: &Self) -> CommError {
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
fn credentials(settings: &Resolved) -> Credentials {
    Credentials { key: settings.key.clone(), job: *b"an elastic job's", rank: 0 }
}

async fn say(stream: &mut TcpStream, message: &Message) -> Option<()> {
    timeout(BEAT, stream.write_all(&frame::encode(message))).await.ok()?.ok()
}

async fn hear(stream: &mut TcpStream, within: Duration) -> Option<Message> {
    frame::decode(&timeout(within, frame::read(stream)).await.ok()?.ok()?).ok()
}

fn block_on<T>(work: impl Future<Output = CommResult<T>>) -> CommResult<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(cannot_run)?;
    let outcome = runtime.block_on(work);
    // A lookup of a name may still be waiting for its server.
    runtime.shutdown_background();
    outcome
}

fn cannot_run(cause: impl std::fmt::Display) -> CommError {
    startup(format!("cannot run the thread for joining an elastic job: {cause}"))
}

/// Reads `bytes` as either end of a connection to a door.
pub fn fuzz_door_stream(bytes: &[u8]) {
    frame::split(bytes).for_each(|body| drop(frame::decode::<Message>(&body)));
}
