//! The task that serves one control connection.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use burnring_core::{Rank, warn};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::connection::{Connection, Frame, Message, Outbox};
use super::{Departure, Mesh, Peer};
use crate::frame;

/// How long a closing connection may take to send what is queued.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

/// How long it then waits for the peer to close. Closing first could reset the connection.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// Returns the connection's outbox, and the work of serving it until it has closed.
fn open(mesh: Arc<Mesh>, peer: Rank, connection: Connection) -> (Outbox, impl Future<Output = ()>) {
    let (frames, queue) = mpsc::unbounded_channel();
    let (_open, closing) = oneshot::channel();
    let queued = Arc::<AtomicUsize>::default();
    let dismissed = Arc::<AtomicBool>::default();
    let outbox = Outbox { frames, queued: queued.clone(), dismissed: dismissed.clone(), _open };
    let serving = async move {
        let (stream, on_end) = connection.into_stream();
        let (mut reader, mut writer) = tokio::io::split(stream);
        let writing = async {
            write(&mut writer, queue, &queued).await;
            if !dismissed.load(Ordering::SeqCst) {
                let _ = writer.shutdown().await;
            }
            sleep(CLOSE_TIMEOUT).await;
        };
        tokio::select! {
            // Only reading tells of a departure, so that it comes after all that the peer sent.
            how = read(&mut reader, &mesh, peer) => mesh.depart(peer, how.unwrap_or(on_end)),
            () = writing => {}
            () = mesh.report_to(peer) => {}
            () = async { let _ = closing.await; sleep(FLUSH_TIMEOUT).await } => {}
        }
        // The last frame may not have fitted, and the peer would then take a close for an exit.
        if dismissed.load(Ordering::SeqCst) {
            tokio::spawn(async move { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await });
        }
    };
    (outbox, serving)
}

/// Returns how the peer went, if its last message says so.
async fn read(reader: impl AsyncRead + Unpin, mesh: &Mesh, peer: Rank) -> Option<Departure> {
    let mut reader = BufReader::with_capacity(1024, reader);
    loop {
        let body = frame::read(&mut reader).await;
        match body.and_then(|body| Ok(mesh.handle(peer, frame::decode(&body)?))) {
            Ok(None) => {}
            Ok(how) => return how,
            Err(error) => {
                if error.kind() == io::ErrorKind::InvalidData {
                    warn(format_args!("rank {peer} sent {error}, and now counts as lost"));
                    mesh.sever(peer);
                    // The writer ends the connection, once it has told the peer.
                    std::future::pending::<()>().await;
                }
                return None;
            }
        }
    }
}

async fn write(
    mut writer: impl AsyncWrite + Unpin,
    mut queue: mpsc::UnboundedReceiver<Arc<Frame>>,
    queued: &AtomicUsize,
) {
    let mut broken = false;
    while let Some(frame) = queue.recv().await {
        broken = broken || frame::write(&mut writer, &frame.bytes).await.is_err();
        queued.fetch_sub(frame.cost(), Ordering::Relaxed);
    }
}

impl Mesh {
    /// Never ends.
    async fn report_to(&self, peer: Rank) {
        let Some(endpoint) = &self.endpoint else { return std::future::pending().await };
        loop {
            let report = endpoint.next_report(peer).await;
            self.send([peer], &Frame::new(&Message::Report(report), None));
        }
    }

    /// Starts to serve `streams`. Each task ends when its connection has closed.
    pub(crate) fn attach(self: &Arc<Self>, streams: HashMap<Rank, Connection>) -> JoinSet<()> {
        let serve = |(rank, stream)| {
            let (outbox, serving) = open(Arc::clone(self), rank, stream);
            *self.peers[rank].lock() = Some(Peer { outbox, questions: HashMap::new() });
            serving
        };
        streams.into_iter().map(serve).collect()
    }
}
