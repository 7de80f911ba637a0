//! Tensors as one stretch of a card's memory. Burn's own kernels lay them end to end and split them.

use std::time::Duration;

use burn::tensor::{Device, Tensor};
use burn_std::future::{DynFut, block_on};
use burnring_core::{AnyTensor, ErrorKind, wait_for};
use burnring_cube::{CubeTensor, Layout, concatenated, from_raw, into_raw, one_line};
use burnring_ir::TensorError;
use burnring_nccl::{CudaBuffer, Producer};
use cubecl::cuda::CudaRuntime;
use cubecl::server::ServerError;
use cubecl_runtime::runtime::Runtime;

/// Queues the packing and returns without waiting for the card.
#[allow(unsafe_code)]
pub(crate) fn pack(tensors: Vec<AnyTensor>, device: &Device) -> Result<CudaBuffer, TensorError> {
    let (tensors, layout) = Layout::of(tensors)?;
    let (len, dtype) = (layout.lens().iter().sum(), layout.dtype());
    let mut bucket =
        Bucket { whole: None, layout, device: device.clone(), filling: None, filled: Ok(()) };
    let mut address = 0;
    if len > 0 {
        let tensor = unshared(into_raw(concatenated(tensors))?).map_err(failure)?;
        let (client, handle) = (&tensor.client, &tensor.handle);
        // This also makes the current stream wait for the one that the memory belongs to.
        let pin = client.get_resource::<<CudaRuntime as Runtime>::Server>(handle.clone());
        let pin = pin.map_err(failure)?;
        address = pin.resource().ptr;
        // Burn keeps its streams to itself, but gives out fences on them.
        bucket.filling = Some(client.sync_buffers([handle]));
        bucket.whole = Some((tensor, Box::new(pin)));
    }
    // SAFETY: The bucket holds the only tensor on the memory and pins it, and waits for its kernels.
    unsafe { CudaBuffer::with_producer(address, len, dtype, Box::new(bucket)) }.map_err(failure)
}

/// NCCL writes over the tensor, so one that something else still holds is copied first.
fn unshared(tensor: CubeTensor) -> Result<CubeTensor, ServerError> {
    let handle = &tensor.handle;
    // On Burn's thread, where the launches that were queued with the memory have let go of it.
    let is_ours = tensor.client.exclusive(|| handle.can_mut() && !handle.memory.is_bound())?;
    Ok(if is_ours { tensor } else { tensor.copy() })
}

fn failure(error: impl std::fmt::Display) -> TensorError {
    TensorError::new(one_line(error))
}

struct Bucket {
    /// With what keeps Burn from moving its memory. An empty bucket has neither.
    whole: Option<(CubeTensor, Box<dyn Send>)>,
    layout: Layout,
    device: Device,
    filling: Option<DynFut<Result<(), ServerError>>>,
    filled: Result<(), TensorError>,
}

impl Producer for Bucket {
    fn wait(&mut self, timeout: Option<Duration>) -> Result<(), TensorError> {
        if let Some(fence) = self.filling.take() {
            // Burn's fence blocks, with no deadline.
            let (what, limit) = ("Burn's work on the card", timeout.unwrap_or(Duration::MAX));
            self.filled = match wait_for(what, limit, || Ok(()), || Ok(block_on(fence))) {
                Ok(outcome) => outcome.map_err(failure),
                Err(error) if error.kind() == ErrorKind::Timeout => {
                    Err(failure(format_args!("{what} did not finish within {limit:?}")))
                }
                Err(error) => Err(failure(error)),
            };
        }
        self.filled.clone()
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        let Self { whole, layout, device, filled, .. } = *self;
        filled?;
        TensorError::catching(|| {
            let whole = match whole {
                Some((tensor, _pin)) => from_raw(tensor),
                None => Tensor::empty([0], (&device, layout.dtype())),
            };
            Ok(layout.restore(layout.split(&whole)))
        })
    }
}
