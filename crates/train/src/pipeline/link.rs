//! Messages between neighbouring stages.
//!
//! Sends never block, since two neighbours send to each other at the same time. Each message is a
//! note and then a tensor, which is empty if there is none, so that both receives can be started
//! ahead and the transfer overlaps with compute.

use burn::Tensor;
use burn::tensor::{Device, TensorData};
use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use burnring_group::{Payload, Pending, ProcessGroup};
use burnring_ir::TensorError;
use serde::Serialize;
use serde::de::DeserializeOwned;

const NOTE: u64 = 0;
const TENSOR: u64 = 1;

/// A note and perhaps a tensor, or the failure that took their place.
pub(super) type Message<N, const D: usize> = Result<(N, Option<Tensor<D>>), TensorError>;

/// A note as it travels, and whether a tensor comes with it.
type Label<N> = Result<(N, bool), TensorError>;

/// A message on its way to another stage.
pub(super) struct Departure {
    transfers: [Pending<()>; 2],
    /// The failure that left in place of the message, also if its tensor could not be read.
    pub(super) failure: Option<TensorError>,
}

impl Departure {
    pub(super) fn start<N: Serialize, const D: usize>(
        group: &ProcessGroup,
        to: Rank,
        message: Message<N, D>,
    ) -> CommResult<Self> {
        let mut data = TensorData::new(Vec::<u8>::new(), [0]);
        let label: Label<N> = message.and_then(|(note, tensor)| {
            let Some(tensor) = tensor else { return Ok((note, false)) };
            (data, _) = tensor.into_host()?;
            Ok((note, true))
        });
        let label = label.map_err(|error| error.on_rank(group.job_ranks()[group.rank()]));
        let note = postcard::to_stdvec(&label).map_err(protocol)?;
        let transfers =
            [group.send_to_async(note, to, NOTE), group.send_to_async(data, to, TENSOR)];
        Ok(Self { transfers, failure: label.err() })
    }

    pub(super) fn wait(self) -> CommResult<()> {
        self.transfers.into_iter().try_for_each(Pending::wait)
    }
}

/// The next message from another stage, on its way here.
pub(super) struct Arrival {
    note: Pending<Vec<u8>>,
    data: Pending<TensorData>,
}

impl Arrival {
    pub(super) fn start(group: &ProcessGroup, from: Rank) -> Self {
        Self { note: group.recv_from_async(from, NOTE), data: group.recv_from_async(from, TENSOR) }
    }

    pub(super) fn wait<N: DeserializeOwned, const D: usize>(
        self,
        device: &Device,
    ) -> CommResult<Message<N, D>> {
        let (note, data) = (self.note.wait()?, self.data.wait()?);
        match postcard::from_bytes::<Label<N>>(&note).map_err(protocol)? {
            Ok((note, true)) => Ok(Ok((note, Some(Tensor::from_host(data, device.clone())?)))),
            Ok((note, false)) => Ok(Ok((note, None))),
            Err(cause) => Ok(Err(cause)),
        }
    }
}

fn protocol(error: postcard::Error) -> CommError {
    let message = format!("the stages are not in the same kind of pass: {error}");
    CommError::new(ErrorKind::Protocol, message)
}
