//! Puts gradients in the buffer that a collective works on, and takes their sums out.

use std::any::Any;

use burn::Tensor;
use burnring_core::{CommResult, DeviceBuffer, device_memory_for};
use burnring_group::{SharedBuffer, pack, unpack};

use super::host::{HostBucket, Memory};
use super::narrowed::Narrowed;
use crate::parameters::Slot;

/// A shared buffer holds a file descriptor, of which a process may have as few as 1,024.
const MAX_SHARED_BUCKETS: usize = 128;

/// A shared buffer takes no fewer words than this.
const MIN_SHARED_WORDS: usize = 8 << 10;

/// A flat tensor, and a factor that can wait for the copy that is made anyway.
#[derive(Clone)]
pub(crate) struct Weighted {
    pub(crate) tensor: Tensor<1>,
    pub(crate) weight: f64,
}

impl Weighted {
    pub(super) fn plus(self, other: Self) -> Self {
        match self.weight == other.weight {
            true => Self { tensor: self.tensor + other.tensor, ..self },
            false => Self { tensor: self.value() + other.value(), weight: 1.0 },
        }
    }

    pub(crate) fn value(self) -> Tensor<1> {
        if self.weight == 1.0 { self.tensor } else { self.tensor.mul_scalar(self.weight) }
    }
}

/// Keeps the host memory of each bucket from one step to the next.
#[derive(Default)]
pub(super) struct Packer {
    spare: Vec<Option<Memory>>,
}

impl Packer {
    /// Packs one bucket, with zeros for missing parts. One that comes in every step has a `number`.
    pub(super) fn pack(
        &mut self,
        number: Option<usize>,
        parts: Vec<(&Slot, Option<Weighted>)>,
    ) -> CommResult<Box<dyn DeviceBuffer>> {
        let Slot { device, dtype, sent, .. } = parts[0].0;
        if device_memory_for(device).is_none() {
            return Ok(Box::new(HostBucket::new(parts, |words| self.memory(number, words))));
        }
        let value = |(slot, part): (&Slot, Option<Weighted>)| {
            part.map_or_else(|| Tensor::zeros([slot.len], (device, *dtype)), Weighted::value)
        };
        let values = parts.into_iter().map(value);
        if sent == dtype || device.supports_dtype(*sent) {
            pack(values.map(|value| value.cast(*sent)).collect())
        } else {
            Ok(Box::new(Narrowed::new(pack(values.collect())?)))
        }
    }

    /// Returns the parts of a bucket that starts with `first`, each times `factor`.
    pub(super) fn unpack(
        &mut self,
        number: Option<usize>,
        first: &Slot,
        buffer: Box<dyn DeviceBuffer>,
        factor: f64,
    ) -> CommResult<Vec<Tensor<1>>> {
        if !(&*buffer as &dyn Any).is::<HostBucket>() {
            let parts = unpack(buffer)?.into_iter();
            return Ok(parts.map(|part| part.cast(first.dtype).mul_scalar(factor)).collect());
        }
        let bucket = (buffer as Box<dyn Any>).downcast::<HostBucket>().expect("it was checked");
        let (parts, memory) = bucket.unload(factor)?;
        if let Some(number) = number {
            self.spare.resize_with(self.spare.len().max(number + 1), || None);
            self.spare[number] = Some(memory);
        }
        Ok(parts)
    }

    fn memory(&mut self, number: Option<usize>, words: usize) -> CommResult<Memory> {
        let spare = number.and_then(|number| self.spare.get_mut(number)?.take());
        Ok(match (spare, number) {
            (Some(spare), _) => spare,
            (_, Some(..MAX_SHARED_BUCKETS)) if words >= MIN_SHARED_WORDS => {
                Box::new(SharedBuffer::new(words)?)
            }
            _ => Box::new(vec![0; words]),
        })
    }
}
