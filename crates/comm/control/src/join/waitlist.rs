//! The newcomers that wait at one rank.

use std::io;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use burnring_core::warn;
use burnring_tcp::{Call, Channel, Credentials, Listener, Purpose};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::JoiningRank;
use super::protocol::{BEAT, Message, SharedSettings, hear, say};

/// The most newcomers that wait at one rank. Others have to ask again.
const MAX_WAITING: usize = 128;

pub(super) struct Waitlist {
    shared: SharedSettings,
    /// For each newcomer, the way to call it forward and to say where it is to go.
    waiting: Mutex<Vec<oneshot::Sender<mpsc::Sender<JoiningRank>>>>,
    /// How often the program has asked who waits.
    looks: AtomicU64,
}

impl Waitlist {
    pub(super) fn new(shared: SharedSettings) -> Self {
        Self { shared, waiting: Mutex::default(), looks: AtomicU64::new(0) }
    }

    pub(super) fn count(&self) -> usize {
        self.looks.fetch_add(1, Ordering::Relaxed);
        self.waiting.lock().iter().filter(|call| !call.is_closed()).count()
    }

    pub(super) fn call(&self) -> Vec<JoiningRank> {
        let (present, joining) = mpsc::channel();
        for call in self.waiting.lock().drain(..) {
            let _ = call.send(present.clone());
        }
        drop(present);
        joining.iter().collect()
    }

    /// Serves the port for ever. If something else has it, this waits until it is free.
    pub(super) async fn keep(
        self: Arc<Self>,
        mut bound: io::Result<Listener>,
        ip: IpAddr,
        port: u16,
        credentials: Credentials,
    ) {
        // Where ports cannot be shared, it is as it should be that another rank has this one.
        let mut should_warn = cfg!(unix);
        loop {
            let waitlist = Arc::clone(&self);
            let admit = move |call: Call, stream| {
                if call.purpose == Purpose::Join {
                    tokio::spawn(Arc::clone(&waitlist).attend(Channel::from(stream)));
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

    /// Keeps one newcomer waiting. Returning early makes it ask again.
    async fn attend(self: Arc<Self>, mut stream: Channel) -> Option<()> {
        let Message::Request(shared) = hear(&mut stream, 3 * BEAT).await? else { return None };
        if let Some(refusal) = self.shared.refusal(&shared) {
            return say(&mut stream, &Message::Refused(refusal)).await;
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
                _ = stream.read(&mut byte) => return None,
                present = &mut called => break present.ok()?,
                () = sleep(BEAT) => (self.looks.load(Ordering::Relaxed) != looks).then_some(())?,
            }
        };
        say(&mut stream, &Message::Called).await?;
        let Message::Present = hear(&mut stream, BEAT).await? else { return None };
        present.send(JoiningRank(Mutex::new(stream.into_link().ok()?))).ok()
    }
}
