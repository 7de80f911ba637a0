//! The reductions for which MPI gives burnring's answers.

#![allow(unsafe_code)]

use burn_std::DType;
use burnring_core::{ReduceOp, Reduction};
use mpi::ffi;

/// A reduction in MPI's terms.
#[derive(Clone, Copy)]
pub(crate) struct Arithmetic {
    pub(crate) datatype: ffi::MPI_Datatype,
    pub(crate) op: ffi::MPI_Op,
    /// The size of an element of `datatype`.
    pub(crate) width: usize,
}

impl Arithmetic {
    /// MPI has no half floats and no bools of burnring's kinds. It also does not say what the least
    /// of a NaN and a number is. Open MPI 4.1's vector sums of narrow integers saturate where they
    /// should wrap, and MPICH 4.0 compares unsigned integers as if they had a sign.
    pub(crate) fn of(reduction: Reduction) -> Option<Self> {
        use ReduceOp::{BitAnd, BitOr, BitXor, Max, Min, Product, Sum};

        let dtype = reduction.dtype();
        // SAFETY: These are constants, which nothing writes.
        unsafe {
            let datatype = match (dtype, reduction.op()) {
                (DType::F64, Sum | Product) => ffi::RSMPI_DOUBLE,
                (DType::F32 | DType::Flex32, Sum | Product) => ffi::RSMPI_FLOAT,
                (DType::I64, Min | Max) => ffi::RSMPI_INT64_T,
                (DType::I32, Min | Max) => ffi::RSMPI_INT32_T,
                (DType::I16, Min | Max) => ffi::RSMPI_INT16_T,
                (DType::I8, Min | Max) => ffi::RSMPI_INT8_T,
                (_, Min | Max) => return None,
                // In C only unsigned integers wrap around, and the bits are the same.
                (DType::I64 | DType::U64, _) => ffi::RSMPI_UINT64_T,
                (DType::I32 | DType::U32, _) => ffi::RSMPI_UINT32_T,
                (DType::I16 | DType::U16, BitAnd | BitOr | BitXor) => ffi::RSMPI_UINT16_T,
                (DType::I8 | DType::U8, BitAnd | BitOr | BitXor) => ffi::RSMPI_UINT8_T,
                _ => return None,
            };
            let op = match reduction.op() {
                Sum => ffi::RSMPI_SUM,
                Product => ffi::RSMPI_PROD,
                Min => ffi::RSMPI_MIN,
                Max => ffi::RSMPI_MAX,
                BitAnd => ffi::RSMPI_BAND,
                BitOr => ffi::RSMPI_BOR,
                BitXor => ffi::RSMPI_BXOR,
                _ => return None,
            };
            Some(Self { datatype, op, width: dtype.size() })
        }
    }

    /// How many elements `len` bytes of one piece hold.
    pub(crate) fn count(self, len: usize) -> i32 {
        (len / self.width) as i32
    }
}
