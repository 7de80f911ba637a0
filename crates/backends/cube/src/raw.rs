//! From a Burn tensor to the memory behind it and back, with or without Burn's `fusion`.
//!
//! That feature changes the type `Cube`, and no crate can ask whether another's feature is on. So
//! [`Layer`] is implemented for both types that `Cube` can be.

use burn::tensor::Tensor;
use burn_backend::{Backend, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend, CubeDevice};
use burn_fusion::{Fusion, FusionBackend, FusionRuntime, NoOp, get_client};
use burn_ir::{InitOperationIr, OperationIr, OperationOutput};
use burn_std::id::StreamId;
use burnring_ir::TensorError;

/// Queues all that computes `tensor`, which has no autodiff, and gives it with no gaps.
pub fn into_raw(tensor: Tensor<1>) -> Result<CubeTensor, TensorError> {
    let primitive = tensor.try_into_primitive::<Cube>();
    let primitive = primitive.map_err(|error| TensorError::new(format_args!("{error:?}")))?;
    Ok(burn_cubecl::kernel::into_contiguous(Cube::peel(primitive)))
}

/// Makes a tensor with no autodiff of one of CubeCL's.
pub fn from_raw(tensor: CubeTensor) -> Tensor<1> {
    Tensor::from_primitive::<Cube>(Cube::wrap(tensor))
}

/// What lies between Burn's tensors and CubeCL's.
trait Layer: Backend {
    fn peel(tensor: Self::FloatTensorPrimitive) -> CubeTensor;
    fn wrap(tensor: CubeTensor) -> Self::FloatTensorPrimitive;
}

impl Layer for CubeBackend {
    fn peel(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn wrap(tensor: CubeTensor) -> CubeTensor {
        tensor
    }
}

impl<B> Layer for Fusion<B>
where
    B: FusionBackend<FloatTensorPrimitive = CubeTensor>,
    B::FusionRuntime: FusionRuntime<FusionDevice = CubeDevice>,
{
    fn peel(tensor: Self::FloatTensorPrimitive) -> CubeTensor {
        tensor.client.clone().resolve_tensor_float::<B>(tensor)
    }

    fn wrap(tensor: CubeTensor) -> Self::FloatTensorPrimitive {
        let client = get_client::<B>(&tensor.device);
        let (shape, dtype) = (tensor.shape(), tensor.dtype);
        let handle = B::float_tensor_handle(tensor);
        let init = InitOperationIr::create(shape, dtype, || client.register_tensor_handle(handle));
        client.register(StreamId::current(), OperationIr::Init(init), NoOp::<B>::new()).output()
    }
}
