//! What one launch asks of NCCL.

use std::ops::Range;

use burn_std::DType;
use burnring_core::{Rank, ReduceOp};
use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t};

/// A call that works in place, on one region of a card's memory.
#[derive(Clone, Copy)]
pub(crate) enum Step<'a> {
    AllReduce(Arithmetic),
    Reduce(Arithmetic, Rank),
    Broadcast(Rank),
    /// The region has an equal block for each rank, and this rank's is its input.
    AllGather,
    /// The region has an equal block for each rank, and this rank's gets its result.
    ReduceScatter(Arithmetic),
    Exchange {
        sends: &'a [Message],
        receives: &'a [Message],
    },
}

/// A peer, and where in the region the bytes for it or from it lie.
pub(crate) type Message = (Rank, Range<usize>);

/// A reduction in NCCL's terms.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub(crate) dtype: ncclDataType_t,
    pub(crate) op: ncclRedOp_t,
    pub(crate) width: usize,
}

impl Arithmetic {
    /// `None` where NCCL has no such reduction, or gives it another meaning than burnring does.
    pub(crate) fn new(dtype: DType, op: ReduceOp) -> Option<Self> {
        use {ncclDataType_t::*, ncclRedOp_t::*};
        let op = match op {
            ReduceOp::Sum => ncclSum,
            ReduceOp::Product => ncclProd,
            // Between floats, NCCL's pass over a NaN.
            ReduceOp::Min if !dtype.is_float() => ncclMin,
            ReduceOp::Max if !dtype.is_float() => ncclMax,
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
            _ => return None,
        };
        Some(Self { dtype: element, op, width: dtype.size() })
    }
}
