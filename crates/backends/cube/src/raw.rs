//! From a Burn tensor to the memory behind it and back, with or without Burn's `fusion`.
//!
//! That feature changes the type `Cube`, and no crate can ask whether another's feature is on. So
//! [`Layer`] is implemented for both types that `Cube` can be.

use burn::backend::{BackendTensor, DispatchKindConversion, DispatchTensor};
use burn_backend::{Backend, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend, CubeDevice};
use burn_fusion::{Fusion, FusionBackend, FusionRuntime, NoOp, get_client};
use burn_ir::{InitOperationIr, OperationIr, OperationOutput};
use burn_std::DType;
use burn_std::id::StreamId;
use burnring_ir::TensorError;

/// Queues all that computes `tensor`, which has no autodiff, and gives it with no gaps.
pub fn into_raw(tensor: DispatchTensor) -> Result<CubeTensor, TensorError> {
    let tensor = <DispatchTensor as DispatchKindConversion<Cube>>::try_into_backend(tensor);
    let raw = Cube::peel(tensor.map_err(TensorError::new)?);
    let raw = raw.ok_or_else(|| TensorError::new("a quantized tensor has no plain memory"))?;
    Ok(burn_cubecl::kernel::into_contiguous(raw))
}

/// Makes a tensor with no autodiff of one of CubeCL's.
pub fn from_raw(tensor: CubeTensor) -> DispatchTensor {
    <DispatchTensor as DispatchKindConversion<Cube>>::from_backend(Cube::wrap(tensor))
}

/// The tensor that starts `offset` bytes into `whole`, which has no gaps. It is a copy unless kernels
/// could work on it where it is.
pub fn view(whole: &CubeTensor, offset: usize, dtype: DType, shape: &[usize]) -> CubeTensor {
    let shaped = |tensor: &CubeTensor, shape: &[usize]| {
        let (client, device) = (tensor.client.clone(), tensor.device.clone());
        CubeTensor::new_contiguous(client, device, shape.into(), tensor.handle.clone(), dtype)
    };
    let len = whole.meta.num_elements() * whole.elem_size() / dtype.size();
    let start = offset / dtype.size();
    let part = start..start + shape.iter().product::<usize>();
    shaped(&burn_cubecl::kernel::slice(shaped(whole, &[len]), &[part]), shape)
}

/// What lies between Burn's tensors and CubeCL's.
trait Layer: Backend {
    fn peel(tensor: BackendTensor<Self>) -> Option<CubeTensor>;
    fn wrap(tensor: CubeTensor) -> BackendTensor<Self>;
}

impl Layer for CubeBackend {
    fn peel(tensor: BackendTensor<Self>) -> Option<CubeTensor> {
        use BackendTensor::{Bool, Float, Int};
        if let Float(raw) | Int(raw) | Bool(raw) = tensor { Some(raw) } else { None }
    }

    fn wrap(tensor: CubeTensor) -> BackendTensor<Self> {
        match tensor.dtype {
            DType::Bool(_) => BackendTensor::Bool(tensor),
            dtype if dtype.is_float() => BackendTensor::Float(tensor),
            _ => BackendTensor::Int(tensor),
        }
    }
}

impl<B> Layer for Fusion<B>
where
    B: FusionBackend<
            FloatTensorPrimitive = CubeTensor,
            IntTensorPrimitive = CubeTensor,
            BoolTensorPrimitive = CubeTensor,
        >,
    B::FusionRuntime: FusionRuntime<FusionDevice = CubeDevice>,
{
    fn peel(tensor: BackendTensor<Self>) -> Option<CubeTensor> {
        match tensor {
            BackendTensor::Float(it) => Some(it.client.clone().resolve_tensor_float::<B>(it)),
            BackendTensor::Int(it) => Some(it.client.clone().resolve_tensor_int::<B>(it)),
            BackendTensor::Bool(it) => Some(it.client.clone().resolve_tensor_bool::<B>(it)),
            _ => None,
        }
    }

    fn wrap(tensor: CubeTensor) -> BackendTensor<Self> {
        let client = get_client::<B>(&tensor.device);
        let (shape, dtype) = (tensor.shape(), tensor.dtype);
        let (handle, of_kind): (_, fn(_) -> _) = match dtype {
            DType::Bool(_) => (B::bool_tensor_handle(tensor), BackendTensor::Bool),
            _ if dtype.is_float() => (B::float_tensor_handle(tensor), BackendTensor::Float),
            _ => (B::int_tensor_handle(tensor), BackendTensor::Int),
        };
        let init = InitOperationIr::create(shape, dtype, || client.register_tensor_handle(handle));
        of_kind(
            client
                .register(StreamId::current(), OperationIr::Init(init), NoOp::<B>::new())
                .output(),
        )
    }
}
