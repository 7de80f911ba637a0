//! Tensors as messages. A message's label is the tensor's layout, or the error in its place.

use burn_std::{DType, TensorData};
use burnring_core::wire::{Line, LinkError, Links, Receiving, Sending};
use burnring_core::{CommError, CommResult, ErrorKind, Rank, dtype_name};
use burnring_ir::TensorError;
use burnring_trace::Tensor;

use crate::payload::{HostTensor, Input, Layout, checked_bytes};

type Label<'a> = Result<Layout<'a>, TensorError>;

/// What is sent.
pub(super) enum Parcel<'a> {
    Owned(Input),
    Borrowed(Layout<'a>, &'a [u8]),
}

impl<'a> Parcel<'a> {
    pub(super) fn of(data: &'a TensorData, job_rank: Rank) -> Self {
        match checked_bytes(data) {
            Ok(bytes) => {
                let shape = data.shape().as_slice().into();
                Self::Borrowed(Layout { dtype: data.dtype(), shape, byte_len: bytes.len() }, bytes)
            }
            Err(error) => Self::Owned(Err(error.on_rank(job_rank))),
        }
    }

    pub(super) fn recorded(&self) -> Option<Tensor<'_>> {
        match self {
            Self::Owned(input) => Some(input.as_ref().ok()?.layout.recorded()),
            Self::Borrowed(layout, _) => Some(layout.recorded()),
        }
    }

    fn label(&self) -> Label<'_> {
        match self {
            Self::Owned(Ok(HostTensor { layout, .. })) => Ok(layout.borrowed()),
            Self::Owned(Err(error)) => Err(error.clone()),
            Self::Borrowed(layout, _) => Ok(layout.borrowed()),
        }
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(input) => input.as_ref().map_or(&[], |tensor| &tensor.bytes),
            Self::Borrowed(_, bytes) => bytes,
        }
    }
}

pub(super) struct Outgoing<'a> {
    sending: Sending,
    parcel: Parcel<'a>,
}

impl<'a> Outgoing<'a> {
    pub(super) fn new(line: Line, parcel: Parcel<'a>, links: &mut Links) -> Self {
        let label = postcard::to_stdvec(&parcel.label()).unwrap_or_default();
        Self { sending: Sending::new(line, label, links), parcel }
    }

    pub(super) fn advance(&mut self, links: &mut Links) -> Result<bool, LinkError> {
        self.sending.advance(self.parcel.bytes(), links)
    }

    pub(super) fn finish(&mut self, links: &mut Links) {
        self.sending.finish(self.parcel.bytes(), links);
    }
}

/// The caller's memory for a message, and the dtype that it must have.
pub(super) type Slice<'a> = (DType, &'a mut [u8]);

/// A tensor or an error that has arrived, or `None` for one that went into the caller's slice.
pub(super) type Arrived = Option<Input>;

pub(super) struct Incoming<'a> {
    receiving: Receiving,
    slice: Option<Slice<'a>>,
    /// Set once the label is here. With an error, the message stays for the next receive.
    matched: Option<CommResult<Arrived>>,
}

impl<'a> Incoming<'a> {
    pub(super) fn new(line: Line, slice: Option<Slice<'a>>, links: &mut Links) -> Self {
        Self { receiving: Receiving::new(line, links), slice, matched: None }
    }

    pub(super) fn advance(&mut self, links: &mut Links) -> Result<bool, LinkError> {
        if self.matched.is_none() {
            self.matched = self.receiving.label(links)?.map(|label| make_room(label, &self.slice));
        }
        let into = match (&mut self.matched, &mut self.slice) {
            (None, _) => return Ok(false),
            (Some(Err(_)), _) => return Ok(true),
            (Some(Ok(Some(Ok(tensor)))), _) => &mut *tensor.bytes,
            (Some(Ok(None)), Some((_, bytes))) => &mut **bytes,
            (Some(Ok(_)), _) => &mut [],
        };
        self.receiving.advance(into, links)
    }

    pub(super) fn is_matched(&self) -> bool {
        self.matched.is_some()
    }

    pub(super) fn finish(&mut self, links: &mut Links) {
        self.receiving.finish(links);
    }

    pub(super) fn into_arrived(self) -> CommResult<Arrived> {
        self.matched.unwrap_or(Ok(None))
    }
}

fn make_room(label: &[u8], slice: &Option<Slice>) -> CommResult<Arrived> {
    let label: Label = postcard::from_bytes(label).map_err(|error| {
        CommError::new(ErrorKind::Protocol, format!("the message has an unreadable label: {error}"))
    })?;
    match (label, slice) {
        (Err(error), _) => Ok(Some(Err(error))),
        (Ok(layout), None) => HostTensor::zeroed(layout).map(|tensor| Some(Ok(tensor))),
        (Ok(layout), Some((dtype, bytes)))
            if (layout.dtype, layout.byte_len) == (*dtype, bytes.len()) =>
        {
            Ok(None)
        }
        (Ok(layout), Some((dtype, bytes))) => {
            let (len, dtype) = (bytes.len() / dtype.size(), dtype_name(*dtype));
            let message = format!(
                "the message has {layout}, and the slice {dtype} [{len}]. The message stays for the next receive."
            );
            Err(CommError::new(ErrorKind::Mismatch, message))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_label_causes_a_panic() {
        let quantized = DType::QFloat(Default::default());
        let labels: [Label; 3] = [
            Ok(Layout { dtype: DType::F64, shape: vec![2, 3].into(), byte_len: 48 }),
            Ok(Layout { dtype: quantized, shape: vec![8].into(), byte_len: 12 }),
            Err(TensorError::new("gone").on_device("gpu")),
        ];
        for label in labels {
            crate::fuzz::mutations_of(&postcard::to_stdvec(&label).unwrap(), |bytes| {
                let _ = make_room(bytes, &Some((DType::F64, &mut [0; 48])));
                super::super::deliver::<burnring_ir::Handle<TensorData>>(make_room(bytes, &None)?)
            });
        }
    }
}
