//! Puts gradients in the buffer that a collective works on, and takes their sums out.
//!
//! On a GPU that `burnring::device` opened, buckets are packed on the GPU. On the CPU, up to 128
//! buckets of 64 KiB or more lie in shared buffers, which later buckets reuse.

use std::any::Any;

use burn::Tensor;
use burnring_core::{CommResult, DeviceBuffer, device_memory_for};
use burnring_group::{SharedBuffer, pack, unpack};

use super::host::{HostBucket, Memory};
use super::narrowed::Narrowed;
use crate::flat::Weighted;
use crate::parameters::Slot;

/// A shared buffer takes no fewer words than this.
const MIN_SHARED_WORDS: usize = 8 << 10;

/// Keeps the shared memory of buckets that have landed, for later ones.
#[derive(Default)]
pub(super) struct Packer {
    spare: Vec<SharedBuffer<u64>>,
}

impl Packer {
    /// Packs one bucket, with zeros for missing parts.
    pub(super) fn pack(
        &mut self,
        parts: Vec<(&Slot, Option<Weighted>)>,
        may_share: bool,
    ) -> CommResult<Box<dyn DeviceBuffer>> {
        let Slot { device, dtype, sent, .. } = parts[0].0;
        if device_memory_for(device).is_none() {
            return Ok(Box::new(HostBucket::new(parts, |words| self.memory(words, may_share))));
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
        if let Memory::Shared(buffer) = memory {
            self.spare.insert(self.spare.partition_point(|it| it.len() < buffer.len()), buffer);
        }
        Ok(parts)
    }

    fn memory(&mut self, words: usize, may_share: bool) -> CommResult<Memory> {
        if !may_share || words < MIN_SHARED_WORDS {
            return Ok(Memory::Private(vec![0; words]));
        }
        let fitting = self.spare.partition_point(|buffer| buffer.len() < words);
        if fitting < self.spare.len() {
            return Ok(Memory::Shared(self.spare.remove(fitting)));
        }
        // The new one takes the place of one that is too short.
        self.spare.pop();
        SharedBuffer::new(words).map(Memory::Shared)
    }
}
