//! The recording of calls, which allocates nothing and makes no system call.

use std::cell::Cell;
use std::ops::Deref;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn_std::DType;
use burnring_core::{CommError, ErrorKind, Rank, ReduceOp};

use crate::Recorder;
use crate::clock::Tick;
use crate::dump::Message;
use crate::log::{Entry, Group, Layout, Log, MAX_DIMENSIONS};

/// One group's part of a [`Recorder`].
pub struct Track {
    recorder: Arc<Recorder>,
    group: usize,
    omits_messages: AtomicBool,
}

/// A call that is not over yet. It borrows its [`Track`], or shares it if it runs in the background.
pub struct Flight<T: Deref<Target = Track>> {
    track: T,
    ticket: Option<Ticket>,
}

/// Names a [`Flight`] to its [`Track`].
pub struct Ticket {
    name: &'static str,
    location: &'static Location<'static>,
    message: Option<Message>,
    /// Its place in the log, once it has one.
    place: Cell<Option<usize>>,
}

/// What a collective was called with.
#[derive(Clone, Copy, Default)]
pub struct Arguments<'a> {
    /// This rank's input.
    pub tensor: Option<Tensor<'a>>,
    /// The reduction.
    pub op: Option<ReduceOp>,
    /// The root.
    pub root: Option<Rank>,
}

/// A tensor's dtype, shape and size in bytes.
#[derive(Clone, Copy)]
pub struct Tensor<'a>(pub DType, pub &'a [usize], pub usize);

impl Track {
    /// Starts to record the group `id`, whose `members` are ranks of the job.
    pub fn new(recorder: Arc<Recorder>, id: u64, members: Arc<[Rank]>) -> Self {
        let group = recorder.log.lock().add_group(Group {
            id,
            members,
            collectives: 0,
            messages: 0,
            failure: None,
            failure_met: false,
            dropped: false,
        });
        Self { recorder, group, omits_messages: AtomicBool::new(false) }
    }

    /// Records none of the group's messages from now on. Its failure is still recorded.
    pub fn omit_messages(&self) {
        self.omits_messages.store(true, Ordering::Relaxed);
    }

    /// Notes that a collective turns to the other ranks, as the group's call `number`.
    #[inline(always)]
    pub fn begin(&self, ticket: &Ticket, number: u64, Arguments { tensor, op, root }: Arguments) {
        let now = self.recorder.clock.now();
        let mut log = self.recorder.log.lock();
        let entry = self.entry(&mut log, ticket, now);
        (entry.number, entry.began, entry.op, entry.root) = (number, Some(now), op, root);
        entry.tensor = tensor.map(Layout::from);
    }

    /// The entry of a call. If it has none yet, it counts as submitted `now`.
    #[inline(always)]
    fn entry<'a>(&self, log: &'a mut Log, ticket: &Ticket, now: Tick) -> &'a mut Entry {
        let Ticket { name, location, message, ref place } = *ticket;
        if let Some(place) = place.get() {
            return &mut log.entries[place];
        }
        let group = &mut log.groups[self.group];
        let count = if message.is_some() { &mut group.messages } else { &mut group.collectives };
        *count += 1;
        let (group, number) = (self.group, *count);
        let new = log.insert(|| Entry {
            group,
            number,
            name,
            location,
            tensor: None,
            op: None,
            root: None,
            message,
            submitted: now,
            began: message.map(|_| now),
            ended: None,
            error: None,
        });
        place.set(Some(new));
        &mut log.entries[new]
    }

    fn submit(&self, ticket: &Ticket, tensor: Option<Tensor>) {
        let now = self.recorder.clock.now();
        self.entry(&mut self.recorder.log.lock(), ticket, now).tensor = tensor.map(Layout::from);
    }

    fn end(&self, ticket: &Ticket, error: Option<&CommError>) {
        let now = self.recorder.clock.now();
        let mut log = self.recorder.log.lock();
        let entry = self.entry(&mut log, ticket, now);
        (entry.ended, entry.error) = (Some(now), error.cloned());
        let Entry { name, number, location, .. } = *entry;
        log.unfinished -= 1;
        let group = &mut log.groups[self.group];
        let (id, fatal) = (group.id, group.failure.is_some());
        let is_news = error.is_some() && !std::mem::replace(&mut group.failure_met, fatal);
        drop(log);

        tracing::trace!(
            target: "burnring",
            rank = self.recorder.identity().map(|identity| identity.rank),
            group = %format_args!("{id:x}"),
            number,
            %location,
            error = error.map(tracing::field::display),
            "{name}",
        );
        if let Some(error) = error {
            if is_news {
                self.recorder.call_failed(error, fatal);
            }
            // The dump may be that of another thread's call, which this one's caller would cut short.
            self.recorder.dumps.await_written();
        }
    }
}

impl Drop for Track {
    fn drop(&mut self) {
        self.recorder.log.lock().groups[self.group].dropped = true;
    }
}

impl<T: Deref<Target = Track>> Flight<T> {
    /// Records a collective that has yet to [begin](Track::begin).
    #[inline]
    pub fn collective(track: T, name: &'static str, location: &'static Location) -> Self {
        let flight = Self::deferred(track, name, location);
        flight.submit();
        flight
    }

    /// For a collective that will begin at once, which spares a reading of the clock and a lock. Dumps
    /// have it only from then on, so [`submit`](Self::submit) it before any wait.
    #[inline]
    pub fn deferred(track: T, name: &'static str, location: &'static Location) -> Self {
        Self { track, ticket: Some(Ticket { name, location, message: None, place: None.into() }) }
    }

    /// Records a message, which begins at once.
    #[inline]
    pub fn message(
        track: T,
        name: &'static str,
        location: &'static Location,
        message: Message,
        tensor: Option<Tensor>,
    ) -> Self {
        let ticket = Ticket { name, location, message: Some(message), place: None.into() };
        let ticket = Some(ticket).filter(|_| !track.omits_messages.load(Ordering::Relaxed));
        ticket.iter().for_each(|ticket| track.submit(ticket, tensor));
        Self { track, ticket }
    }

    /// Records a collective that has not begun, unless that is done.
    #[inline]
    pub fn submit(&self) {
        let unrecorded = self.ticket.iter().filter(|ticket| ticket.place.get().is_none());
        unrecorded.for_each(|ticket| self.track.submit(ticket, None));
    }

    /// What [`Track::begin`] takes.
    #[inline]
    pub fn ticket(&self) -> Option<&Ticket> {
        self.ticket.as_ref()
    }

    /// Notes what a receive got.
    pub fn received(&self, tensor: Tensor) {
        if let Some(place) = self.ticket.as_ref().and_then(|ticket| ticket.place.get()) {
            self.track.recorder.log.lock().entries[place].tensor = Some(tensor.into());
        }
    }

    /// Notes the outcome. If that calls for a dump it waits for it, since the process may exit next.
    #[inline]
    pub fn end(mut self, error: Option<&CommError>) {
        match &self.ticket {
            Some(ticket) => self.track.end(ticket, error),
            None if error.is_some() => self.track.recorder.dumps.await_written(),
            None => {}
        }
        self.ticket = None;
    }
}

impl<T: Deref<Target = Track>> Drop for Flight<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(ticket) = &self.ticket {
            self.track.end(ticket, Some(&CommError::new(ErrorKind::Aborted, "the call panicked")));
        }
    }
}

impl From<Tensor<'_>> for Layout {
    #[inline]
    fn from(Tensor(dtype, shape, bytes): Tensor) -> Self {
        let dimensions = shape.len().min(MAX_DIMENSIONS) as u8;
        let shape = std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or_default());
        Self { dtype, dimensions, shape, bytes }
    }
}
