//! The seam between collectives and memory that lives on a device.
//!
//! A GPU backend implements [`DeviceMemory`] and registers it when it opens a device. Training and
//! communication then handle its tensors without knowing its API.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use burn_std::DType;

use crate::CommResult;

/// A tensor of some framework, such as a flat `burn::Tensor<1>`.
pub type AnyTensor = Box<dyn Any + Send>;

/// Packs tensors into one buffer on the device where they live.
pub trait DeviceMemory: Send + Sync {
    /// Whether `tensor` is of a type and on a device that this handles.
    fn handles(&self, tensor: &dyn Any) -> bool;

    /// Lays `tensors`, which have one dtype and device, end to end in one buffer.
    fn pack(&self, tensors: Vec<AnyTensor>) -> CommResult<Box<dyn DeviceBuffer>>;
}

/// Tensors laid end to end in a device's memory. Offsets and lengths count bytes.
pub trait DeviceBuffer: Any + Send {
    /// The type of the elements.
    fn dtype(&self) -> DType;

    /// The size of the buffer in bytes.
    fn byte_len(&self) -> usize;

    /// The buffer itself, where the host can address it. Nothing is then downloaded or uploaded.
    fn host_bytes(&mut self) -> Option<&mut [u8]> {
        None
    }

    /// Starts to copy `range` of the buffer to `staging`, which has the range's length.
    fn download(&mut self, range: Range<usize>, staging: Vec<u8>) -> Box<dyn CopyEvent>;

    /// Starts to copy `staging` into the buffer at `offset`.
    fn upload(&mut self, offset: usize, staging: Vec<u8>) -> Box<dyn CopyEvent>;

    /// Splits the buffer back into tensors like those that were packed.
    fn unpack(self: Box<Self>) -> CommResult<Vec<AnyTensor>>;
}

/// A copy between host and device that is under way. It owns its staging buffer until it is done.
pub trait CopyEvent: Send {
    /// Waits for the copy and hands the staging buffer back.
    fn wait(self: Box<Self>) -> CommResult<Vec<u8>>;
}

/// A copy that is done already.
impl CopyEvent for CommResult<Vec<u8>> {
    fn wait(self: Box<Self>) -> CommResult<Vec<u8>> {
        *self
    }
}

static REGISTERED: RwLock<Vec<Arc<dyn DeviceMemory>>> = RwLock::new(Vec::new());

/// Makes `memory` the way to pack the tensors that it handles. The latest registration wins.
pub fn register_device_memory(memory: Arc<dyn DeviceMemory>) {
    REGISTERED.write().unwrap_or_else(PoisonError::into_inner).push(memory);
}

/// Returns the registered [`DeviceMemory`] that handles `tensor`.
pub fn device_memory_for(tensor: &dyn Any) -> Option<Arc<dyn DeviceMemory>> {
    let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner);
    registered.iter().rev().find(|memory| memory.handles(tensor)).cloned()
}

/// Every rank cuts a buffer at the same places, whatever its device, so that their calls line up.
const STAGING_LEN: usize = 4 << 20;

/// Lets `work` change `buffer` in host memory, piece by piece, and at least once.
///
/// While one piece is worked on, the next is being downloaded and the last uploaded.
pub fn through_host(
    buffer: &mut dyn DeviceBuffer,
    mut work: impl FnMut(&mut [u8]) -> CommResult<()>,
) -> CommResult<()> {
    let len = buffer.byte_len();
    if len == 0 {
        return work(&mut []);
    }
    if let Some(bytes) = buffer.host_bytes() {
        return bytes.chunks_mut(STAGING_LEN).try_for_each(work);
    }
    let download = |buffer: &mut dyn DeviceBuffer, start: usize, mut staging: Vec<u8>| {
        let range = start..len.min(start + STAGING_LEN);
        staging.resize(range.len(), 0);
        buffer.download(range, staging)
    };
    let mut arriving = Some(download(buffer, 0, Vec::new()));
    let mut leaving: Box<dyn CopyEvent> = Box::new(Ok(Vec::new()));
    let mut spare = Vec::new();
    let mut start = 0;
    while let Some(event) = arriving {
        let mut piece = event.wait()?;
        let next = start + STAGING_LEN;
        arriving = (next < len).then(|| download(buffer, next, std::mem::take(&mut spare)));
        work(&mut piece)?;
        spare = std::mem::replace(&mut leaving, buffer.upload(start, piece)).wait()?;
        start = next;
    }
    leaving.wait().map(drop)
}
