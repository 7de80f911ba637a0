//! The task that finds a session another socket, or finds that its peer is gone.
//!
//! The higher rank calls, as at the start. After the handshake three numbers follow, and then the
//! session's own bytes, under their old keys:
//!
//! ```text
//! caller    the session's id
//! listener  how many bytes it has received
//! caller    how many bytes it has received
//! ```
//!
//! A socket that is only silent stays in use until then. While one is broken, the lower rank probes
//! the higher one's listener, so either end learns of a killed peer from one refused call.

use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

use burnring_core::Rank;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use crate::Address;
use crate::dial::{call, probe};
use crate::handshake::{Credentials, Failure, Purpose};
use crate::secured::Secured;
use crate::session::{Session, State};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

/// A proxy takes a call and then hangs up, where the host of a dead rank would refuse it.
const HANG_UPS_OF_A_DEAD_PEER: u32 = 3;

/// An orderly close is nearly always a process that has ended, so its peer does not wait long.
const PATIENCE_AFTER_CLOSE: Duration = Duration::from_secs(2);

const DRAIN_INTERVAL: Duration = Duration::from_millis(2);

/// A thread may be about to sleep on a socket that is replaced, so its number is not reused at once.
const RETIREMENT: Duration = Duration::from_secs(1);

/// The pace of a job's control connections.
#[derive(Clone, Copy, Debug)]
pub struct Heartbeat {
    /// How often each peer sends something.
    pub interval: Duration,
    /// How long this rank waits for a silent peer.
    pub timeout: Duration,
}

pub(crate) struct Keeper {
    pub(crate) session: Arc<Session>,
    pub(crate) credentials: Credentials,
    pub(crate) peer: Rank,
    pub(crate) address: Address,
    pub(crate) heartbeat: Heartbeat,
    /// Whether the peer sends on this session all the time.
    pub(crate) has_heartbeats: bool,
}

impl Keeper {
    /// `calls` are the peer's, for this session.
    pub(crate) async fn run(self, calls: mpsc::Receiver<Secured>) {
        tokio::select! {
            () = self.session.until(|state| !state.is_kept()) => {}
            () = self.beat() => {}
            () = self.drain() => {}
            () = self.reach_out() => {}
            () = self.answer(calls) => {}
            () = self.lose_patience() => {}
        }
    }

    async fn beat(&self) {
        loop {
            sleep(self.heartbeat.interval).await;
            self.session.beat(self.has_heartbeats);
            // A call that was given up may have left bytes that the peer counts on.
            let _ = self.session.flush();
        }
    }

    /// Returns once the session is dropped and delivered.
    async fn drain(&self) {
        while !self.session.drain() {
            sleep(DRAIN_INTERVAL).await;
            self.session.until(State::needs_draining).await;
        }
    }

    /// Returns once the socket is broken and the peer is gone.
    async fn reach_out(&self) {
        let is_caller = self.credentials.rank > self.peer;
        let is_broken = |state: &State| state.fault().is_some();
        let has_cause = |state: &State| is_broken(state) || is_caller && state.is_in_doubt();
        loop {
            self.session.until(has_cause).await;
            let (start, mut hang_ups) = (Instant::now(), 0);
            while self.session.is(has_cause) {
                let attempt = async {
                    match is_caller {
                        true => self.call().await,
                        false => probe(&self.credentials, self.peer, &self.address).await,
                    }
                };
                hang_ups = match timeout(ATTEMPT_TIMEOUT, attempt).await {
                    Ok(Err(Failure::Io(error))) => match error.kind() {
                        ErrorKind::ConnectionRefused => HANG_UPS_OF_A_DEAD_PEER,
                        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset => hang_ups + 1,
                        _ => 0,
                    },
                    // Something else has its port.
                    Ok(Err(_)) => HANG_UPS_OF_A_DEAD_PEER,
                    Ok(Ok(())) | Err(_) => 0,
                };
                if hang_ups >= HANG_UPS_OF_A_DEAD_PEER && self.session.is(is_broken) {
                    return;
                }
                let pause = start.elapsed() / 4;
                sleep(pause.clamp(Duration::from_millis(10), Duration::from_millis(250))).await;
            }
        }
    }

    /// Returns once the socket has been broken for too long. A peer that is silent as well is named
    /// before that, by the heartbeat timeout.
    async fn lose_patience(&self) {
        loop {
            self.session.until(|state| state.fault().is_some()).await;
            let was_closed = self.session.is(|it| it.fault() == Some(ErrorKind::UnexpectedEof));
            let patience =
                if was_closed { PATIENCE_AFTER_CLOSE } else { self.heartbeat.timeout * 5 / 4 };
            if timeout(patience, self.session.until(|state| state.fault().is_none())).await.is_err()
            {
                return;
            }
        }
    }

    async fn call(&self) -> Result<(), Failure> {
        let mut call = call(&self.credentials, self.peer, &self.address, Purpose::Resume).await?;
        call.send_number(self.session.id).await?;
        let received = call.receive_number().await?;
        let _pause = Pause(&self.session);
        call.send_number(self.session.pause()).await?;
        Ok(self.resume(call, received)?)
    }

    async fn answer(&self, mut calls: mpsc::Receiver<Secured>) {
        let mut next = calls.recv().await;
        while let Some(mut call) = next.take() {
            let answering = async {
                let _pause = Pause(&self.session);
                call.send_number(self.session.pause()).await?;
                let received = call.receive_number().await?;
                self.resume(call, received)
            };
            next = tokio::select! {
                _ = timeout(ATTEMPT_TIMEOUT, answering) => calls.recv().await,
                // The peer has given up on the call before.
                later = calls.recv() => later,
            };
        }
    }

    fn resume(&self, call: Secured, received: u64) -> io::Result<()> {
        let old = self.session.resume(call.stream, received)?;
        let (rank, peer) = (self.credentials.rank, self.peer);
        tracing::info!(target: "burnring", "rank {rank} has resumed a connection to rank {peer}");
        // Wakes the threads that sleep on it.
        let _ = old.options().shutdown(Shutdown::Both);
        tokio::spawn(async move {
            sleep(RETIREMENT).await;
            drop(old);
        });
        Ok(())
    }
}

/// However the task ends, nobody is left waiting for it.
impl Drop for Keeper {
    fn drop(&mut self) {
        self.session.release();
    }
}

/// Lets a session read again, also after an attempt that was given up.
struct Pause<'a>(&'a Session);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.unpause();
    }
}
