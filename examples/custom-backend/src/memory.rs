//! Device memory: a card's arrays packed into one buffer, which any backend can reduce.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use burnring::extend::{AnyTensor, DeviceBuffer, DeviceMemory, register_device_memory};
use burnring::{DType, TensorError};

use crate::card::{Array, Card, Event};

/// Starts a card, and tells burnring how to pack its arrays.
pub fn open_card() -> Card {
    let card = Card::start();
    register_device_memory(Arc::new(CardMemory(card.clone())));
    card
}

struct CardMemory(Card);

impl DeviceMemory for CardMemory {
    fn handles(&self, device: &dyn Any) -> bool {
        device.downcast_ref() == Some(&self.0)
    }

    fn pack(&self, tensors: Vec<AnyTensor>) -> Result<Box<dyn DeviceBuffer>, TensorError> {
        let ours =
            |tensor: AnyTensor| tensor.downcast::<Array>().ok().filter(|it| it.card == self.0);
        let arrays: Option<Vec<_>> = tensors.into_iter().map(ours).collect();
        let arrays = arrays.ok_or_else(|| TensorError::new("a tensor is not on this card"))?;
        let dtype = arrays.first().map_or(DType::F32, |array| array.dtype);
        if arrays.iter().any(|array| array.dtype != dtype) {
            return Err(TensorError::new("only arrays of one dtype can be packed"));
        }

        let whole = self.0.allocate(dtype, arrays.iter().map(|array| array.byte_len).sum());
        let (mut places, mut start) = (Vec::new(), 0);
        for array in arrays {
            whole.copy_from(start, &array, 0..array.byte_len);
            places.push(start..start + array.byte_len);
            start += array.byte_len;
        }
        Ok(Box::new(Bucket { whole, places, downloads: HashMap::new(), lent: Vec::new() }))
    }

    fn failure(&self) -> Option<TensorError> {
        self.0.failure()
    }
}

/// Arrays laid end to end on their card.
pub struct Bucket {
    pub whole: Array,
    /// Where each packed array lies.
    places: Vec<Range<usize>>,
    /// The pieces that are on their way to the host.
    downloads: HashMap<Range<usize>, Event<Vec<u8>>>,
    /// The piece that has arrived.
    lent: Vec<u8>,
}

impl DeviceBuffer for Bucket {
    fn dtype(&self) -> DType {
        self.whole.dtype
    }

    fn byte_len(&self) -> usize {
        self.whole.byte_len
    }

    fn download(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        self.downloads.insert(piece.clone(), self.whole.read(piece));
        Ok(())
    }

    fn lend(
        &mut self,
        piece: Range<usize>,
        timeout: Option<Duration>,
    ) -> Result<&mut [u8], TensorError> {
        if let Some(download) = self.downloads.remove(&piece) {
            self.lent = download.wait(timeout)?;
        }
        Ok(&mut self.lent)
    }

    fn upload(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        self.whole.write(piece.start, std::mem::take(&mut self.lent));
        Ok(())
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<(), TensorError> {
        self.whole.card.fence().wait(timeout)
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        let Self { whole, places, .. } = *self;
        let cut = |place: Range<usize>| {
            let array = whole.card.allocate(whole.dtype, place.len());
            array.copy_from(0, &whole, place);
            Box::new(array) as AnyTensor
        };
        Ok(places.into_iter().map(cut).collect())
    }
}
