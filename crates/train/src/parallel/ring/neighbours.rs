//! A rank's place in the ring, and its exchanges with the two ranks beside it.

use std::sync::Arc;
use std::{fmt, panic, thread};

use burn::Tensor;
use burn::tensor::{DType, Device, TensorData};
use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use burnring_group::{Communicator, Payload, Pending};
use burnring_ir::{Handle, TensorError};

const TAG: u64 = u64::from_be_bytes(*b"ringattn");

/// A block or its gradient, or the failure that took its place.
pub(super) type Message = Result<Tensor<4>, TensorError>;

/// With no communicator, it is a ring of one rank.
#[derive(Clone)]
pub(super) struct Ring(pub(super) Option<Arc<dyn Communicator>>);

impl Ring {
    pub(super) fn rank(&self) -> Rank {
        self.0.as_ref().map_or(0, |it| it.rank())
    }

    pub(super) fn size(&self) -> usize {
        self.0.as_ref().map_or(1, |it| it.world_size())
    }

    /// The rank whose message is here after `step` steps.
    pub(super) fn source(&self, step: usize) -> Rank {
        (self.rank() + self.size() - step) % self.size()
    }

    /// Sends `data` to the next rank, and returns that of the previous one.
    pub(super) fn send_recv(&self, data: &TensorData) -> CommResult<TensorData> {
        match &self.0 {
            Some(communicator) => communicator.send_recv(data),
            None => Ok(data.clone()),
        }
    }

    pub(super) fn out_of_step(&self) -> CommError {
        let previous = self.source(1);
        let message = format!(
            "rank {previous} sent something else: the ranks' calls differ, or other messages share \
             the ring"
        );
        CommError::new(ErrorKind::Mismatch, message).about([previous])
    }

    /// Runs `work` while `messages` go to the next rank, and returns those of the previous one on `device`.
    pub(super) fn exchange_during<T>(
        &self,
        messages: [Option<Message>; 2],
        device: &Device,
        work: impl FnOnce() -> T,
    ) -> CommResult<([Option<Message>; 2], T)> {
        if self.0.is_none() || messages.iter().all(Option::is_none) {
            return Ok((messages, work()));
        }
        let Some(group) = self.0.as_ref().and_then(|it| it.as_group()) else {
            return self.through_host(messages, device, work);
        };
        if self.size() == 1 {
            return Ok((messages, work()));
        }
        let start = |message| {
            let sent =
                group.send_to_unbuffered(Handle::from(message), self.source(self.size() - 1), TAG);
            (sent, group.recv_from_on_async::<Handle<Tensor<4>>>(self.source(1), TAG, device))
        };
        let finish = |(sent, received): (Pending<()>, Pending<Handle<_>>)| {
            received.wait().and_then(|received| sent.wait().map(|()| received.into_result()))
        };
        let (transfers, result) = (messages.map(|message| message.map(start)), work());
        let [first, second] = transfers.map(|transfer| transfer.map(finish).transpose());
        Ok(([first?, second?], result))
    }

    /// Any other communicator takes only data in host memory, and blocks.
    fn through_host<T>(
        &self,
        messages: [Option<Message>; 2],
        device: &Device,
        work: impl FnOnce() -> T,
    ) -> CommResult<([Option<Message>; 2], T)> {
        let download = |message: Message| match message.and_then(Tensor::into_host) {
            Ok((data, _)) => data,
            Err(cause) => TensorData::from(cause.to_string().as_bytes()),
        };
        let upload = |data: TensorData| match data.dtype() {
            DType::U8 => Ok(Err(TensorError::new(String::from_utf8_lossy(data.as_bytes())))),
            // No block is empty, so the caller refuses this.
            _ if data.shape().len() != 4 => Ok(Ok(Tensor::empty([0; 4], device))),
            _ => Tensor::from_host(data, device.clone()).map(Ok),
        };
        let (messages, line) = (messages.map(|it| it.map(download)), crate::user_line::here());
        let exchange = || {
            let _line = line.enter();
            messages.each_ref().map(|message| message.as_ref().map(|it| self.send_recv(it)))
        };
        // The work stays on this thread, to which a GPU's stream belongs.
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("burnring-ring".to_owned());
            let thread = builder.spawn_scoped(scope, exchange).map_err(|error| {
                CommError::new(ErrorKind::Limit, format_args!("cannot start a thread: {error}"))
            })?;
            let result = work();
            let exchanged = burnring_group::await_own_thread(|| thread.join());
            let exchanged = exchanged.unwrap_or_else(|it| panic::resume_unwind(it));
            let [first, second] = exchanged.map(|it| it.map(|data| upload(data?)).transpose());
            Ok(([first?, second?], result))
        })
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())
    }
}
