//! Messages that do not block, which the node's courier drives.

use std::sync::Arc;

use burnring_core::wire::{Line, LinkError, Links};
use burnring_core::{CommResult, Rank};
use burnring_trace::dump::Message;
use burnring_trace::{Flight, Track};

use super::transfers::{Incoming, Outgoing, Parcel};
use super::{Channel, deliver, record, record_arrival};
use crate::background::{Courier, Delivery, Promise, catching};
use crate::call::Site;
use crate::payload::take;
use crate::{Payload, Pending, ProcessGroup};

type Background = Flight<Arc<Track>>;

impl ProcessGroup {
    /// [`send_to`](Self::send_to) without blocking.
    #[track_caller]
    #[doc(alias = "isend")]
    pub fn send_to_async<T: Payload>(&self, value: T, to: Rank, tag: u64) -> Pending<()> {
        let (site, parcel) = (Site::here("send_to"), Parcel::Owned(take(value, self.job_rank()).0));
        let message = Message { to: Some(to), from: None, tag: Some(tag) };
        let flight = record(self.member.track.clone(), site, message, parcel.recorded());
        let line = self.line_to(to, Channel::Tag(tag));
        self.in_background(site, flight, line, |line, flight, promise, links| {
            Box::new(Sent { outgoing: Outgoing::new(line, parcel, links), site, flight, promise })
        })
    }

    /// [`recv_from`](Self::recv_from) without blocking.
    #[track_caller]
    #[doc(alias = "irecv")]
    pub fn recv_from_async<T: Payload>(&self, from: Rank, tag: u64) -> Pending<T> {
        let site = Site::here("recv_from");
        let message = Message { to: None, from: Some(from), tag: Some(tag) };
        let flight = record(self.member.track.clone(), site, message, None);
        let line = self.line(from, Channel::Tag(tag));
        self.in_background(site, flight, line, |line, flight, promise, links| {
            Box::new(Received { incoming: Incoming::new(line, None, links), site, flight, promise })
        })
    }

    fn in_background<T>(
        &self,
        site: Site,
        flight: Background,
        line: CommResult<Line>,
        start: impl FnOnce(Line, Background, Promise<T>, &mut Links) -> Box<dyn Delivery>,
    ) -> Pending<T> {
        Pending::new(self, |promise| {
            match line {
                Ok(line) => {
                    let start = |links: &mut Links| start(line, flight, promise, links);
                    Courier::submit(&self.member.scope, line.peer, self.lease.begin(), start);
                }
                Err(error) => {
                    flight.end(Some(&error));
                    promise.fulfil(Err(site.blame(error)));
                }
            }
            None
        })
    }
}

struct Sent {
    outgoing: Outgoing<'static>,
    site: Site,
    flight: Background,
    promise: Promise<()>,
}

impl Delivery for Sent {
    fn advance(&mut self, links: &mut Links) -> Result<bool, LinkError> {
        self.outgoing.advance(links)
    }

    fn finish(&mut self, links: &mut Links) {
        self.outgoing.finish(links);
    }

    fn complete(self: Box<Self>, outcome: CommResult<()>) {
        self.flight.end(outcome.as_ref().err());
        self.promise.fulfil(outcome.map_err(|error| self.site.blame(error)));
    }
}

struct Received<T> {
    incoming: Incoming<'static>,
    site: Site,
    flight: Background,
    promise: Promise<T>,
}

impl<T: Payload> Delivery for Received<T> {
    fn advance(&mut self, links: &mut Links) -> Result<bool, LinkError> {
        if self.promise.is_abandoned() && !self.incoming.is_matched() {
            return Ok(true);
        }
        self.incoming.advance(links)
    }

    fn finish(&mut self, links: &mut Links) {
        self.incoming.finish(links);
    }

    fn complete(self: Box<Self>, outcome: CommResult<()>) {
        let Self { incoming, site, flight, promise } = *self;
        let arrived = outcome.and_then(|()| incoming.into_arrived());
        record_arrival(flight, &arrived);
        let value = arrived.and_then(|arrived| catching(|| deliver(arrived))?);
        promise.fulfil(value.map_err(|error| site.blame(error)));
    }
}
