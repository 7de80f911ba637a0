use burn_std::DType;
use burnring_core::ReduceOp;
use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t};

/// A reduction in NCCL's terms. A mean is a sum, which a kernel of ours then divides.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub(crate) element: ncclDataType_t,
    pub(crate) combine: ncclRedOp_t,
}

impl Arithmetic {
    /// `None` where NCCL has no such reduction, or gives it another meaning than burnring does.
    pub(crate) fn new(dtype: DType, op: ReduceOp) -> Option<Self> {
        use {ReduceOp::*, ncclDataType_t::*, ncclRedOp_t::*};
        let combine = match op {
            Sum | Max | BitOr if dtype.is_bool() => ncclMax,
            Product | Min | BitAnd if dtype.is_bool() => ncclMin,
            Sum => ncclSum,
            Mean if dtype.is_float() => ncclSum,
            Product => ncclProd,
            // Between floats, NCCL's pass over a NaN.
            Min if !dtype.is_float() => ncclMin,
            Max if !dtype.is_float() => ncclMax,
            _ => return None,
        };
        let element = match dtype {
            DType::F64 => ncclFloat64,
            DType::F32 | DType::Flex32 => ncclFloat32,
            DType::F16 => ncclFloat16,
            DType::BF16 => ncclBfloat16,
            DType::I64 => ncclInt64,
            DType::I32 => ncclInt32,
            DType::I8 => ncclInt8,
            DType::U64 => ncclUint64,
            DType::U32 => ncclUint32,
            DType::U8 => ncclUint8,
            DType::Bool(_) if dtype.size() == 1 => ncclUint8,
            _ => return None,
        };
        Some(Self { element, combine })
    }
}
