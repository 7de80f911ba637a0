//! `burn::Tensor` as a payload, alone or packed with others.

use std::ops::Range;

use burn_std::{BoolStore, DType, TensorData};
use burn_tensor::kind::Basic;
use burn_tensor::{Bool, Device, Float, Int, Tensor};
use burnring_core::{
    AnyTensor, CommError, CommResult, CopyEvent, DeviceBuffer, ErrorKind, device_memory_for,
    dtype_name,
};
use burnring_ir::TensorError;

use super::{HostTensor, Layout, Payload};

/// A result is on the device of the call's input, and is not tracked by autodiff.
impl<const D: usize, K: Basic + 'static> Payload for Tensor<D, K>
where
    Self: Send,
{
    type Placement = Device;

    fn into_host(self) -> Result<(TensorData, Device), TensorError> {
        let device = self.device();
        let unreadable =
            |error| TensorError::from_error(&error).on_device(format_args!("{device:?}"));
        let data = match self.try_into_data().map_err(unreadable)? {
            // Each kind of device stores bools in its own way.
            data if data.dtype().is_bool() => data.convert_dtype(DType::Bool(BoolStore::Native)),
            data => data,
        };
        Ok((data, device))
    }

    fn from_host(data: TensorData, device: Device) -> CommResult<Self> {
        use std::any::TypeId;

        let dtype = data.dtype();
        let (kind, name) = match dtype {
            DType::Bool(_) => (TypeId::of::<Bool>(), "Bool"),
            _ if dtype.is_int() || dtype.is_uint() => (TypeId::of::<Int>(), "Int"),
            _ => (TypeId::of::<Float>(), "Float"),
        };
        if kind != TypeId::of::<K>() || data.rank() != D {
            let (dtype, shape, rank) = (dtype_name(dtype), data.shape().as_slice(), data.rank());
            let message =
                format!("{dtype} {shape:?} arrived, which needs a Tensor<{rank}, {name}>");
            return Err(CommError::new(ErrorKind::Mismatch, message));
        }
        Ok(Self::from_data(data, (&device, dtype)))
    }
}

/// Lays `tensors`, which have one dtype, end to end, so that one collective serves them all.
///
/// They stay on their device if it has registered a [`DeviceMemory`](burnring_core::DeviceMemory),
/// and are otherwise copied to host memory.
pub fn pack(tensors: Vec<Tensor<1>>) -> CommResult<Box<dyn DeviceBuffer>> {
    let dtype = tensors.first().map_or(DType::F32, Tensor::dtype);
    if let Some(odd) =
        tensors.iter().map(Tensor::dtype).find(|odd| *odd != dtype || !odd.is_float())
    {
        let (dtype, odd) = (dtype_name(dtype), dtype_name(odd));
        let message =
            format!("only tensors of one float dtype can be packed, not {dtype} with {odd}");
        return Err(CommError::new(ErrorKind::InvalidCall, message));
    }
    if let Some(memory) = tensors.first().and_then(|first| device_memory_for(first)) {
        return memory
            .pack(tensors.into_iter().map(|tensor| Box::new(tensor) as AnyTensor).collect());
    }
    let parts: Vec<_> = tensors.iter().map(|tensor| (tensor.dims()[0], tensor.device())).collect();
    let mut bytes = Vec::with_capacity(parts.iter().map(|(len, _)| len * dtype.size()).sum());
    for tensor in tensors {
        bytes.extend_from_slice(&HostTensor::new(tensor.into_host()?.0)?.bytes);
    }
    Ok(Box::new(HostBuffer { dtype, bytes, parts }))
}

/// Splits a buffer of [`pack`] back into tensors.
pub fn unpack(buffer: Box<dyn DeviceBuffer>) -> CommResult<Vec<Tensor<1>>> {
    let foreign =
        |_| CommError::new(ErrorKind::InvalidCall, "the buffer does not hold Burn tensors");
    let tensors = buffer.unpack()?.into_iter();
    tensors.map(|tensor| tensor.downcast().map(|tensor| *tensor).map_err(foreign)).collect()
}

struct HostBuffer {
    dtype: DType,
    bytes: Vec<u8>,
    parts: Vec<(usize, Device)>,
}

impl DeviceBuffer for HostBuffer {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn byte_len(&self) -> usize {
        self.bytes.len()
    }

    fn host_bytes(&mut self) -> Option<&mut [u8]> {
        Some(&mut self.bytes)
    }

    fn download(&mut self, range: Range<usize>, mut staging: Vec<u8>) -> Box<dyn CopyEvent> {
        staging.copy_from_slice(&self.bytes[range]);
        Box::new(Ok(staging))
    }

    fn upload(&mut self, offset: usize, staging: Vec<u8>) -> Box<dyn CopyEvent> {
        self.bytes[offset..][..staging.len()].copy_from_slice(&staging);
        Box::new(Ok(staging))
    }

    fn unpack(self: Box<Self>) -> CommResult<Vec<AnyTensor>> {
        let (dtype, mut rest) = (self.dtype, &self.bytes[..]);
        let unpack_one = |(len, device): (usize, Device)| {
            let byte_len = len * dtype.size();
            let mut tensor =
                HostTensor::zeroed(Layout { dtype, shape: vec![len].into(), byte_len })?;
            tensor.bytes.copy_from_slice(&rest[..byte_len]);
            rest = &rest[byte_len..];
            Ok(Box::new(Tensor::<1>::from_host(tensor.into_data()?, device)?) as AnyTensor)
        };
        self.parts.into_iter().map(unpack_one).collect()
    }
}
