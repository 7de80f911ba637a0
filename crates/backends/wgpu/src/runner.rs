use burn::tensor::Device;
use burn_cubecl::Cube;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_cube::cube_device;
use burnring_router::Runner;

use crate::gpu::Gpu;

/// A runner for a GPU that `burnring::device` has opened through wgpu.
///
/// Running out of memory errors the tensors that needed it. A call that wgpu refuses, or a lost
/// device, errors all of the GPU's tensors.
///
/// A GPU reports failures late, so an error shows only when its tensor, or one computed from it, is
/// read or moved.
pub fn runner(device: &Device) -> CommResult<Runner> {
    let gpu = Gpu::of(device).ok_or_else(|| {
        let message = format!("{device:?} is no wgpu device of burnring::device: pick or open one");
        CommError::new(ErrorKind::InvalidCall, message)
    })?;
    let runner = Runner::new::<Cube>(cube_device(gpu.device()).clone());
    let runner = runner.named(&gpu.queue.name).lost_on(gpu.queue.loss.clone());
    Ok(runner.explained_by(move |error| gpu.queue.blame(error)))
}
