//! The least framework that keeps its tensors on the double's cards, with one stream on each.

#![allow(unsafe_code)]

use std::any::Any;
use std::sync::Arc;

use burn_std::{DType, TensorData};
use burnring_core::{
    AnyTensor, CardBuffer, CardId, CardStream, CommResult, Counters, DeviceBuffer, DeviceMemory,
    ReduceOp,
};
use burnring_cuda::{Allocation, Context, Stream, card_for, poll};
use burnring_group::{DeviceTensor, Payload, ProcessGroup};
use burnring_ir::TensorError;

#[derive(Clone)]
pub(crate) struct Card(&'static Context, Arc<Stream>);

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    card: Card,
    buffer: CardBuffer,
    dtype: DType,
    shape: Vec<usize>,
}

/// Opens the group's communicator, whose own check would otherwise be in a test's journal.
pub(crate) fn started(group: &ProcessGroup) -> Card {
    let card = Card::of(group);
    sum(group, &card).unwrap();
    card
}

/// Which of the job's ranks are in `group`, as bits, once the card has found that out.
pub(crate) fn sum(group: &ProcessGroup, card: &Card) -> CommResult<u32> {
    let own = card.upload([1_u32 << group.job_ranks()[group.rank()]].into());
    let sum = group.all_reduce(own, ReduceOp::Sum)?;
    group.barrier().map(|()| sum.download().iter::<u32>().sum())
}

impl Card {
    pub(crate) fn of(group: &ProcessGroup) -> Self {
        Self::with_index(card_for(group.local_rank()).unwrap())
    }

    fn with_index(index: usize) -> Self {
        let context = Context::open(index).unwrap();
        Self(context, Arc::new(Stream::new(context).unwrap()))
    }

    pub(crate) fn upload(&self, data: TensorData) -> Tensor {
        let bytes: &'static [u8] = data.as_bytes().to_vec().leak();
        let buffer = self.allocate(bytes.len()).unwrap();
        Counters::count_copy(bytes.len());
        // SAFETY: Neither side is ever freed.
        unsafe { self.1.upload(bytes, buffer.address()) }.unwrap();
        Tensor { card: self.clone(), buffer, dtype: data.dtype(), shape: data.shape().to_vec() }
    }
}

impl Tensor {
    pub(crate) fn download(&self) -> TensorData {
        let (stream, mut bytes) = (&self.card.1, vec![0; self.buffer.byte_len()]);
        Counters::count_copy(bytes.len());
        if !bytes.is_empty() {
            // SAFETY: This waits for the copy.
            unsafe { stream.download(self.buffer.address(), &raw mut *bytes) }.unwrap();
        }
        let done = stream.record().unwrap();
        poll("a read", None, || done.is_reached()).unwrap();
        TensorData::from_bytes_vec(bytes, self.shape.clone(), self.dtype)
    }
}

impl Payload for Tensor {
    type Placement = Card;

    fn into_host(self) -> Result<(TensorData, Card), TensorError> {
        Ok((self.download(), self.card))
    }

    fn from_host(data: TensorData, card: Card) -> CommResult<Self> {
        Ok(card.upload(data))
    }

    fn placement(&self) -> Option<Card> {
        Some(self.card.clone())
    }

    fn device_memory(card: &Card) -> Option<Arc<dyn DeviceMemory>> {
        Some(Arc::new(card.clone()))
    }

    fn into_device(self) -> Result<DeviceTensor, Self> {
        Ok(DeviceTensor { dtype: self.dtype, shape: self.shape, tensor: Box::new(self.buffer) })
    }

    fn from_device(tensor: DeviceTensor, card: Card) -> CommResult<Self> {
        let DeviceTensor { tensor, dtype, shape } = tensor;
        Ok(Self { card, buffer: *tensor.downcast().unwrap(), dtype, shape })
    }
}

impl DeviceMemory for Card {
    fn handles(&self, _: &dyn Any) -> bool {
        false
    }

    fn pack(&self, _: Vec<AnyTensor>) -> Result<Box<dyn DeviceBuffer>, TensorError> {
        Err(TensorError::new("this framework packs nothing"))
    }

    fn stream(&self) -> Option<Arc<dyn CardStream>> {
        Some(Arc::new(self.clone()))
    }
}

impl CardStream for Card {
    fn card(&self) -> CardId {
        self.0.card()
    }

    fn borrow(&self, tensor: AnyTensor) -> Result<CardBuffer, TensorError> {
        Ok(tensor.downcast::<CardBuffer>().unwrap().after(self.1.record().unwrap()).writable(false))
    }

    fn allocate(&self, byte_len: usize) -> Result<CardBuffer, TensorError> {
        let start =
            Box::leak(Box::new(Allocation::new(self.0, byte_len).map_err(TensorError::new)?))
                .address();
        // SAFETY: The memory is never freed.
        Ok(unsafe {
            CardBuffer::new(
                self.card(),
                start..start + byte_len as u64,
                self.1.record().unwrap(),
                Arc::new(()),
            )
        })
    }

    fn restore(&self, buffer: CardBuffer, _: DType, _: &[usize]) -> Result<AnyTensor, TensorError> {
        self.1.wait_event(&**buffer.ready().unwrap()).unwrap();
        Ok(Box::new(buffer))
    }
}

impl Default for Card {
    fn default() -> Self {
        Self::with_index(0)
    }
}

impl std::fmt::Debug for Card {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}", self.card())
    }
}
