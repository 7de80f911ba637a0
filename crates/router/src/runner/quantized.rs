//! The operations on quantized tensors, which Burn's interpreter does not hold.

use burn_backend::quantization::QuantizationParametersPrimitive;
use burn_ir::{BackendIr, BaseOperationIr, FloatOperationIr, HandleContainer, OperationIr};
use burnring_ir::TensorError;

pub(super) fn run<B: BackendIr>(
    operation: &OperationIr,
    handles: &mut HandleContainer<B::Handle>,
) -> Result<(), TensorError> {
    use BaseOperationIr::{Flip, Permute, Reshape, SwapDims};
    let mut quantized = |tensor| handles.get_quantized_tensor::<B>(tensor);
    let (out, result) = match operation {
        OperationIr::Float(_, FloatOperationIr::Dequantize(call)) => {
            let result = B::dequantize(quantized(&call.input), call.out.dtype.into());
            handles.register_float_tensor::<B>(&call.out.id, result);
            return Ok(());
        }
        OperationIr::Float(_, FloatOperationIr::Quantize(call)) => {
            let mut float = |tensor| handles.get_float_tensor::<B>(tensor);
            let (tensor, scales) = (float(&call.tensor), float(&call.qparams.scales));
            let global = call.qparams.global.as_ref().map(float);
            let parameters = QuantizationParametersPrimitive { scales, global };
            (&call.out, B::quantize(tensor, &call.scheme, parameters))
        }
        OperationIr::BaseFloat(Reshape(call)) => {
            (&call.out, B::q_reshape(quantized(&call.input), call.out.shape.clone()))
        }
        OperationIr::BaseFloat(SwapDims(call)) => {
            (&call.out, B::q_swap_dims(quantized(&call.input), call.dim1, call.dim2))
        }
        OperationIr::BaseFloat(Permute(call)) => {
            (&call.out, B::q_permute(quantized(&call.input), &call.axes))
        }
        OperationIr::BaseFloat(Flip(call)) => {
            (&call.out, B::q_flip(quantized(&call.input), &call.axes))
        }
        _ => return Err(TensorError::new("it takes no quantized tensor; dequantize it first")),
    };
    handles.register_quantized_tensor::<B>(&out.id, result);
    Ok(())
}
