//! A stream of bytes that can outlive its socket.
//!
//! While a session is *kept*, a socket that fails only makes it block, and it holds on to what it has
//! sent. Its [keeper](crate::keeper) then finds another socket, on which each end goes on from the
//! byte that the other lacks. Once it is *released*, it is like any socket.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use burnring_core::{Interest, Wakeup};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::backlog::Backlog;
use crate::closer::{Closer, is_acknowledged};
use crate::socket::{Socket, raw_socket};

/// How much may arrive before the sender is told, if no heartbeat comes first.
const REPORT_EVERY: u64 = 2 << 20;

/// For how many heartbeats bytes that are due may stay away before another socket is tried.
const QUIET_BEATS: u32 = 2;

pub(crate) struct Session {
    /// The same at both ends.
    pub(crate) id: u64,
    state: Mutex<State>,
    changed: Notify,
    closer: Option<Arc<Closer>>,
}

pub(crate) struct State {
    socket: Socket,
    backlog: Backlog,
    received: u64,
    /// How the socket failed first.
    fault: Option<ErrorKind>,
    keeping: Option<Keeping>,
    /// Of the tasks that wait to read and to write.
    wakers: [Option<Waker>; 2],
}

#[derive(Default)]
struct Keeping {
    report_due: Arc<Notify>,
    /// The count of received bytes that the peer was last told.
    reported: u64,
    peer: Progress,
    /// The counts of received and written bytes at the last heartbeat.
    at_last_beat: (u64, u64),
    quiet_beats: u32,
    /// The count of received bytes is being told to the peer, and must not change.
    is_paused: bool,
    /// Bytes are to be sent again, which the session's user does not know.
    is_resending: bool,
    is_dropped: bool,
}

/// What one end tells the other over the control connection. None of it travels on a data link,
/// where it would reset the connection of a rank that has exited with its last bytes on their way.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    written: u64,
    received: u64,
    needs_socket: bool,
}

impl Session {
    /// With a `closer`, what was written arrives even if input is left unread.
    pub(crate) fn new(id: u64, socket: Socket, closer: Option<Arc<Closer>>) -> Arc<Self> {
        let (backlog, received, fault, keeping, wakers) = Default::default();
        let state = Mutex::new(State { socket, backlog, received, fault, keeping, wakers });
        Arc::new(Self { id, state, changed: Notify::new(), closer })
    }

    /// Queues `parts` for the next [`flush`](Self::flush).
    pub(crate) fn push(&self, parts: [&[u8]; 2]) {
        let backlog = &mut self.state.lock().backlog;
        parts.into_iter().for_each(|part| backlog.push(part));
    }

    /// Succeeds once the kernel has all that was queued.
    pub(crate) fn flush(&self) -> io::Result<()> {
        let state = &mut *self.state.lock();
        while !state.backlog.is_written() {
            if state.fault.is_some() {
                return Err(state.obstacle());
            }
            let sent = state.socket.send(&state.backlog.unwritten());
            let count = sent.map_err(|error| self.fail(state, &error))?;
            state.backlog.wrote(count);
            if state.keeping.is_none() {
                state.backlog.forget(u64::MAX);
            }
        }
        Ok(())
    }

    /// A socket that has failed may still hold bytes, so it is read all the same.
    pub(crate) fn recv(&self, into: &mut [u8]) -> io::Result<usize> {
        let state = &mut *self.state.lock();
        if state.is_paused() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let recv = if state.fault.is_some() { Socket::recv_now } else { Socket::recv };
        let count = recv(&state.socket, into).map_err(|error| self.fail(state, &error))?;
        state.received += count as u64;
        if let Some(keeping) = &state.keeping
            && state.received - keeping.reported >= REPORT_EVERY
        {
            keeping.report_due.notify_one();
        }
        Ok(count)
    }

    /// How a thread sleeps after a call that would block.
    pub(crate) fn wakeup(&self, interest: Interest) -> Wakeup {
        let state = self.state.lock();
        match state.awaits_keeper() {
            true => Wakeup::Poll,
            false => Wakeup::Socket(raw_socket(&state.socket.options()), interest),
        }
    }

    /// The same for a task.
    pub(crate) fn poll_ready(
        &self,
        context: &mut Context<'_>,
        interest: tokio::io::Interest,
    ) -> Poll<io::Result<()>> {
        let mut state = self.state.lock();
        state.wakers[usize::from(interest.is_writable())] = Some(context.waker().clone());
        if state.awaits_keeper() {
            Poll::Pending
        } else {
            state.socket.poll_ready(context, interest)
        }
    }

    pub(crate) fn local_addr(&self) -> Option<SocketAddr> {
        self.state.lock().socket.options().local_addr().ok()?.as_socket()
    }

    pub(crate) fn leave_runtime(&self) -> io::Result<()> {
        let socket = &mut self.state.lock().socket;
        *socket = Socket::Direct(socket.duplicate()?);
        Ok(())
    }

    /// Ends the output. The peer is expected to close, so that is no longer a reason to resume.
    pub(crate) fn shut_down(&self) -> io::Result<()> {
        self.release();
        self.state.lock().socket.options().shutdown(std::net::Shutdown::Write)
    }

    /// Notes that the session's user has let go of it.
    pub(crate) fn close(&self) {
        self.change_keeping(|keeping| keeping.is_dropped = true);
    }

    /// Notes a socket's `error`, and returns the one for the session's user.
    fn fail(&self, state: &mut State, error: &io::Error) -> io::Error {
        if state.fault.is_none() && error.kind() != ErrorKind::WouldBlock {
            state.fault = Some(error.kind());
            state.keeping.iter().for_each(|keeping| keeping.report_due.notify_one());
            self.changed.notify_waiters();
        }
        state.obstacle()
    }
}

/// What keeping a session takes.
impl Session {
    pub(crate) fn keep(&self, report_due: Arc<Notify>) {
        self.state.lock().keeping = Some(Keeping { report_due, ..Keeping::default() });
    }

    pub(crate) fn release(&self) {
        self.change(|state| {
            state.keeping = None;
            state.backlog.forget(u64::MAX);
        });
    }

    pub(crate) fn is(&self, condition: impl FnOnce(&State) -> bool) -> bool {
        condition(&self.state.lock())
    }

    pub(crate) async fn until(&self, condition: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed.notified();
            if self.is(&condition) {
                return;
            }
            changed.await;
        }
    }

    /// What to tell the peer, if the session is kept.
    pub(crate) fn progress(&self) -> Option<Progress> {
        let state = &mut *self.state.lock();
        let (received, needs_socket) = (state.received, state.needs_socket());
        state.keeping.as_mut()?.reported = received;
        Some(Progress { written: state.backlog.written(), received, needs_socket })
    }

    pub(crate) fn take_progress(&self, peer: Progress) {
        self.state.lock().backlog.forget(peer.received);
        self.change_keeping(|keeping| keeping.peer = peer);
    }

    /// Looks for a socket that has failed or fallen silent, whether or not anyone is reading it.
    pub(crate) fn beat(&self, has_heartbeats: bool) {
        self.change(|state| {
            let has_input = state.socket.peek().map_err(|error| self.fail(state, &error)).is_ok();
            let Some(keeping) = &mut state.keeping else { return };
            let now = (state.received, state.backlog.written());
            let before = std::mem::replace(&mut keeping.at_last_beat, now);
            let is_due = has_heartbeats || keeping.peer.written > state.received;
            let is_quiet = is_due && !has_input && now.0 == before.0;
            keeping.quiet_beats = if is_quiet { keeping.quiet_beats + 1 } else { 0 };
            if keeping.quiet_beats == QUIET_BEATS {
                keeping.report_due.notify_one();
            }
            if now.1 == before.1 {
                state.backlog.free_spare_memory();
            }
        });
    }

    /// Sends what the session's user will not. Returns whether the session is dropped, and either
    /// delivered or closed by the peer.
    pub(crate) fn drain(&self) -> bool {
        // A peer that is closing too waits for room here. Bounded, since it may never stop sending.
        if self.is(State::is_dropped) {
            let mut discarded = vec![0; 64 << 10];
            let _ = (0..256).try_for_each(|_| self.recv(&mut discarded).map(drop));
        }
        let is_written = self.flush().is_ok();
        let state = &mut *self.state.lock();
        if let Ok(Some(error)) = state.socket.options().take_error() {
            self.fail(state, &error);
        }
        let Some(keeping) = &mut state.keeping else { return true };
        keeping.is_resending &= !is_written;
        let is_delivered = || is_written && is_acknowledged(&state.socket.options()) != Some(false);
        // A peer that is resuming discards what the old socket still holds.
        let may_end = keeping.is_dropped && !keeping.is_paused;
        may_end && (state.fault == Some(ErrorKind::UnexpectedEof) || is_delivered())
    }

    /// Stops reading, and returns how many bytes have been received.
    pub(crate) fn pause(&self) -> u64 {
        self.change_keeping(|keeping| keeping.is_paused = true);
        self.state.lock().received
    }

    pub(crate) fn unpause(&self) {
        self.change_keeping(|keeping| keeping.is_paused = false);
    }

    /// Goes on over `stream`, with a peer that has `received` so much. Returns the old socket.
    pub(crate) fn resume(
        &self,
        stream: tokio::net::TcpStream,
        received: u64,
    ) -> io::Result<Socket> {
        self.change(|state| {
            let socket = state.socket.alike(stream)?;
            let Some(keeping) = state.keeping.as_mut().filter(|_| state.backlog.rewind(received))
            else {
                return Err(ErrorKind::NotFound.into());
            };
            (keeping.is_resending, keeping.quiet_beats) = (true, 0);
            (keeping.is_paused, keeping.peer.needs_socket, state.fault) = (false, false, None);
            Ok(std::mem::replace(&mut state.socket, socket))
        })
    }

    fn change_keeping(&self, edit: impl FnOnce(&mut Keeping)) {
        self.change(|state| state.keeping.as_mut().map(edit));
    }

    fn change<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = edit(&mut state);
        state.wakers.iter_mut().filter_map(Option::take).for_each(Waker::wake);
        self.changed.notify_waiters();
        outcome
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Some(closer) = &self.closer
            && let Ok(stream) = self.state.get_mut().socket.duplicate()
        {
            closer.close(stream);
        }
    }
}

impl State {
    pub(crate) fn fault(&self) -> Option<ErrorKind> {
        self.fault
    }

    pub(crate) fn is_kept(&self) -> bool {
        self.keeping.is_some()
    }

    pub(crate) fn is_dropped(&self) -> bool {
        self.keeping.as_ref().is_some_and(|it| it.is_dropped)
    }

    pub(crate) fn needs_draining(&self) -> bool {
        self.keeping.as_ref().is_some_and(|it| it.is_resending || it.is_dropped)
    }

    /// Whether either end has found the socket broken or silent.
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.needs_socket() || self.keeping.as_ref().is_some_and(|it| it.peer.needs_socket)
    }

    fn needs_socket(&self) -> bool {
        self.fault.is_some()
            || self.keeping.as_ref().is_some_and(|it| it.quiet_beats >= QUIET_BEATS)
    }

    fn is_paused(&self) -> bool {
        self.keeping.as_ref().is_some_and(|it| it.is_paused)
    }

    fn awaits_keeper(&self) -> bool {
        self.is_paused() || self.is_kept() && self.fault.is_some()
    }

    /// Why no byte can move now.
    fn obstacle(&self) -> io::Error {
        self.fault.filter(|_| !self.is_kept()).unwrap_or(ErrorKind::WouldBlock).into()
    }
}
