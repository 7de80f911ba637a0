//! Messages between two ranks. They wait for no collective, and use the native transports unless both
//! ends are on cards.

mod any_rank;
mod background;
mod channel;
mod pair;
mod recording;
mod transfers;

use burn_std::{Element, TensorData};
use burnring_core::wire::{EAGER_LEN, Line, Receiving};
use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use burnring_trace::dump::Message;
use burnring_trace::{Flight, Tensor, Track};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::objects;
use crate::on_card::{Destination, Operand};
use crate::payload::{Layout, bytes_of, give, own_placement, with_bytes_of};
use crate::site::Site;
use crate::waits::Activity;
use crate::{Payload, Pending, ProcessGroup};
use background::Recipient;
use channel::Channel;
use recording::{record, record_arrival};
use transfers::{Arrived, Incoming, Outgoing, SendBuffer};

impl ProcessGroup {
    /// Sends `value`, with its dtype and shape, to rank `to`. It may block until it is received.
    ///
    /// Messages from one rank to another with one `tag` arrive in the order sent. Others may be
    /// received in any order.
    ///
    /// A payload of up to 64 KiB is sent at once if the link has room. A longer one waits for its
    /// receiver, so ranks that send to each other need `send_to_async`.
    #[track_caller]
    #[doc(alias = "send")]
    pub fn send_to<T: Payload>(&self, value: T, to: Rank, tag: u64) -> CommResult<()> {
        let (site, value) = (Site::here("send_to"), self.operand_for(value, to, EAGER_LEN));
        if value.on_card().is_some() {
            return self.offer(site, value, (to, tag)).wait();
        }
        let buffer = SendBuffer::Owned(value.take(&self.member.scope).0);
        self.exchange(site, Channel::Tag(tag), Some((to, buffer)), None).map(drop)
    }

    /// Receives the next message with `tag` from rank `from`. A `burn::Tensor` comes on this rank's
    /// [own device](Self::set_device). A message that does not fit `T` is an error, and is used up.
    #[track_caller]
    #[doc(alias = "recv")]
    pub fn recv_from<T: Payload>(&self, from: Rank, tag: u64) -> CommResult<T> {
        self.recv_from_on(from, tag, &own_placement::<T>(self.node()))
    }

    /// [`recv_from`](Self::recv_from) onto `device`.
    #[track_caller]
    pub fn recv_from_on<T: Payload>(
        &self,
        from: Rank,
        tag: u64,
        device: &T::Placement,
    ) -> CommResult<T> {
        self.receive(Site::here("recv_from"), Channel::Tag(tag), None, (from, device.clone()))
    }

    /// [`send_to`](Self::send_to) for a slice.
    #[track_caller]
    pub fn send_slice<E: Element>(&self, values: &[E], to: Rank, tag: u64) -> CommResult<()> {
        let len = [values.len()];
        let buffer = SendBuffer::Borrowed(Layout::of_slice::<E>(&len), bytes_of(values));
        self.exchange(Site::here("send_slice"), Channel::Tag(tag), Some((to, buffer)), None)
            .map(drop)
    }

    /// [`recv_from`](Self::recv_from) into a slice. A message of another dtype or number of elements
    /// is an error, and stays for the next receive.
    #[track_caller]
    pub fn recv_slice<E: Element>(&self, values: &mut [E], from: Rank, tag: u64) -> CommResult<()> {
        let site = Site::here("recv_slice");
        with_bytes_of(values, |bytes| {
            match self.exchange(
                site,
                Channel::Tag(tag),
                None,
                Some((from, Some((E::dtype(), &mut *bytes)))),
            )? {
                Arrived::Nothing => Ok(()),
                arrived => {
                    let data: TensorData = self.deliver(site, arrived, (from, ()))?;
                    bytes.copy_from_slice(data.as_bytes());
                    Ok(())
                }
            }
        })
    }

    /// [`send_to`](Self::send_to) for any serde value.
    #[track_caller]
    pub fn send_object<T: Serialize + ?Sized>(
        &self,
        value: &T,
        to: Rank,
        tag: u64,
    ) -> CommResult<()> {
        self.send_to(objects::encode(value)?, to, tag)
    }

    /// Receives the value of a [`send_object`](Self::send_object).
    #[track_caller]
    pub fn recv_object<T: DeserializeOwned>(&self, from: Rank, tag: u64) -> CommResult<T> {
        objects::decode(&self.recv_from::<Vec<u8>>(from, tag)?, from)
    }

    /// Throws away the next message from another rank with `tag`, such as one that there was no
    /// memory to receive. Its send succeeds.
    #[track_caller]
    pub fn discard_from(&self, from: Rank, tag: u64) -> CommResult<()> {
        let (site, scope) = (Site::here("discard_from"), &self.member.scope);
        let message = Message { to: None, from: Some(from), tag: Some(tag) };
        let flight = self.begin(site, message, None);
        let outcome = self.line(from, Channel::Tag(tag)).and_then(|line| {
            if from == self.rank() {
                let message = "a rank cannot discard its own messages";
                return Err(CommError::new(ErrorKind::InvalidCall, message));
            }
            let mut receiving = Receiving::new(line, &mut scope.node.links.lock());
            let watch = scope.message_watch();
            let mut offer = None;
            let outcome = scope.drive(watch, |links| {
                if offer.is_none() {
                    offer = receiving.label(links)?.map(transfers::offered);
                }
                Ok((offer.is_some() && receiving.decline(links)?).then_some(()))
            });
            receiving.finish(&mut scope.node.links.lock());
            scope.node.monitor.sleepers.wake_all();
            outcome?;
            let _line = site.stand_in();
            let decline = |id| self.member.pair(from, self.rank()).answer(id, false);
            offer.flatten().map_or(Ok(()), decline)
        });
        flight.end(outcome.as_ref().err());
        outcome.map_err(|error| site.blame(error))
    }

    pub(crate) fn send_to_next(&self, site: Site, data: &TensorData) -> CommResult<()> {
        self.exchange(site, Channel::Ring, Some(self.for_next(data)), None).map(drop)
    }

    /// Receives from the previous rank, and meanwhile sends `data` to the next.
    pub(crate) fn recv_from_previous(
        &self,
        site: Site,
        data: Option<&TensorData>,
    ) -> CommResult<TensorData> {
        let previous = (self.rank() + self.world_size() - 1) % self.world_size();
        self.receive(site, Channel::Ring, data.map(|data| self.for_next(data)), (previous, ()))
    }

    fn for_next<'a>(&self, data: &'a TensorData) -> (Rank, SendBuffer<'a>) {
        ((self.rank() + 1) % self.world_size(), SendBuffer::of(data, self.job_rank()))
    }

    fn receive<T: Payload>(
        &self,
        site: Site,
        channel: Channel,
        send: Option<(Rank, SendBuffer)>,
        (from, placement): (Rank, T::Placement),
    ) -> CommResult<T> {
        let arrived = self.exchange(site, channel, send, Some((from, None)))?;
        self.deliver(site, arrived, (from, placement))
    }

    fn deliver<T: Payload>(
        &self,
        site: Site,
        arrived: Arrived,
        (from, placement): (Rank, T::Placement),
    ) -> CommResult<T> {
        if let Arrived::Tensor(tensor) = arrived {
            return give(tensor, placement).map_err(|error| site.blame(error));
        }
        let to = (placement.clone(), Destination::new(placement, &self.member));
        let start = |promise| {
            Recipient::new(self, site, (from, to), promise).deliver(Ok(arrived));
            None
        };
        Pending::new(self, start).wait()
    }

    /// A message of up to `eager_len` bytes must not wait for its receiver, and must outlive its sender,
    /// so it cannot wait on the card. One to this rank itself has no other card to go to.
    fn operand_for<T: Payload>(&self, value: T, to: Rank, eager_len: usize) -> Operand<T> {
        let operand = Operand::new(value, &self.member);
        match operand.on_card() {
            Some((tensor, _)) if tensor.layout.byte_len <= eager_len || to == self.rank() => {
                operand.given_back()
            }
            _ => operand,
        }
    }

    /// Drives a send, a receive or both on this thread.
    fn exchange(
        &self,
        site: Site,
        channel: Channel,
        send: Option<(Rank, SendBuffer)>,
        receive: Option<(Rank, Option<transfers::Slice>)>,
    ) -> CommResult<Arrived> {
        let (to, from) = (send.as_ref().map(|it| it.0), receive.as_ref().map(|it| it.0));
        let tag = if let Channel::Tag(tag) = channel { Some(tag) } else { None };
        let slice = receive.as_ref().and_then(|(_, slice)| slice.as_ref());
        let slice = slice.map(|(dtype, bytes)| (*dtype, [bytes.len() / dtype.size()], bytes.len()));
        let slice = slice.as_ref().map(|(dtype, shape, bytes)| Tensor(*dtype, shape, *bytes));
        let tensor = send.as_ref().and_then(|(_, buffer)| buffer.recorded()).or(slice);
        let flight = self.begin(site, Message { to, from, tag }, tensor);
        let run = || {
            let send = send
                .map(|(to, buffer)| self.line_to(to, channel).map(|line| (line, buffer)))
                .transpose()?;
            let receive = receive
                .map(|(from, slice)| self.line(from, channel).map(|line| (line, slice)))
                .transpose()?;
            let (scope, mut links) = (&self.member.scope, self.node().links.lock());
            let mut outgoing = send.map(|(line, buffer)| Outgoing::new(line, buffer, &mut links));
            let mut incoming = receive.map(|(line, slice)| Incoming::new(line, slice, &mut links));
            drop(links);

            let outcome = scope.drive(scope.message_watch(), |links| {
                let sent =
                    outgoing.as_mut().map_or(Ok(true), |outgoing| outgoing.advance(links))?;
                let received =
                    incoming.as_mut().map_or(Ok(true), |incoming| incoming.advance(links))?;
                Ok((sent && received).then_some(()))
            });
            let mut links = scope.node.links.lock();
            outgoing.iter_mut().for_each(|outgoing| outgoing.finish(&mut links));
            incoming.iter_mut().for_each(|incoming| incoming.finish(&mut links));
            drop(links);
            scope.node.monitor.sleepers.wake_all();
            outcome.and_then(|()| incoming.map_or(Ok(Arrived::Nothing), Incoming::into_arrived))
        };
        let arrived = run();
        record_arrival(flight, &arrived);
        arrived.map_err(|error| site.blame(error))
    }

    /// Notes a message that this thread is about to drive.
    fn begin(&self, site: Site, message: Message, tensor: Option<Tensor>) -> Flight<&Track> {
        self.node().monitor.waits.begin(Activity { site, tag: message.tag });
        record(&*self.member.track, site, message, tensor)
    }

    /// A rank that has gone takes no more messages, though what it sent can still be received.
    fn line_to(&self, to: Rank, channel: Channel) -> CommResult<Line> {
        let line = self.line(to, channel)?;
        self.member.scope.check_before(&[line.peer]).map(|()| line)
    }

    fn line(&self, rank: Rank, channel: Channel) -> CommResult<Line> {
        let scope = &self.member.scope;
        let Some(&peer) = scope.members.get(rank) else {
            let message = format!("rank {rank} is not in this group of {}", self.world_size());
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        };
        scope.check_before(&[])?;
        Ok(match channel {
            Channel::Tag(tag) => Line { group: scope.id, peer, tag },
            Channel::Ring => Line { group: scope.ring_id(), peer, tag: 0 },
        })
    }

    fn job_rank(&self) -> Rank {
        self.job_ranks()[self.rank()]
    }
}
