use std::fmt;
use std::str::FromStr;

use burn_std::DType;
use serde::{Deserialize, Serialize};

use crate::kernels::{self, Kernel};
use crate::{CommError, CommResult, ErrorKind};

/// How the values of the ranks are combined, element by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap around, and bools give whether any is true.
    Sum,
    /// The sum divided by the size of the group. For integers it is exact, then rounded toward
    /// zero. Bools have no mean.
    Mean,
    /// The product. Integers wrap around, and bools give whether all are true.
    Product,
    /// The least value. A NaN wins, and -0 is less than +0.
    Min,
    /// The greatest value. A NaN wins, and +0 is greater than -0.
    Max,
    /// Bitwise and, for integers and bools.
    BitAnd,
    /// Bitwise or, for integers and bools.
    BitOr,
    /// Bitwise exclusive or, for integers and bools.
    BitXor,
}

impl ReduceOp {
    /// Every operation.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Mean,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Product => "product",
            Self::Min => "min",
            Self::Max => "max",
            Self::BitAnd => "bitand",
            Self::BitOr => "bitor",
            Self::BitXor => "bitxor",
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Reads the names that `Display` writes, and those of PyTorch and NCCL.
impl FromStr for ReduceOp {
    type Err = CommError;

    fn from_str(text: &str) -> CommResult<Self> {
        let name = text.trim().to_ascii_lowercase().replace(['_', '-'], "");
        let name = match name.as_str() {
            "avg" => "mean",
            "prod" => "product",
            "band" => "bitand",
            "bor" => "bitor",
            "bxor" => "bitxor",
            name => name,
        };
        Self::ALL.iter().copied().find(|op| op.name() == name).ok_or_else(|| {
            let names: Vec<_> = Self::ALL.iter().map(|op| op.name()).collect();
            let message = format!("{text:?} is not a reduction: use one of {}", names.join(", "));
            CommError::new(ErrorKind::InvalidSetting, message)
        })
    }
}

/// A [`ReduceOp`] on one dtype, known to be possible. It is never a mean: a group sums and divides.
#[derive(Clone, Copy, Debug)]
pub struct Reduction {
    dtype: DType,
    op: ReduceOp,
    kernel: Kernel,
}

impl Reduction {
    /// Checks that `op` can combine two values of `dtype`.
    #[inline]
    pub fn new(dtype: DType, op: ReduceOp) -> CommResult<Self> {
        let kernel = kernels::find(dtype, op).ok_or_else(|| refusal(dtype, op))?;
        Ok(Self { dtype, op, kernel })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// How they are combined.
    pub fn op(&self) -> ReduceOp {
        self.op
    }

    /// Combines each element of `from` into the one at the same place of `into`, with the vector
    /// instructions of this processor. The bytes need no alignment, and swapping the two operands
    /// gives the same bits.
    pub fn apply(&self, into: &mut [u8], from: &[u8]) {
        (self.kernel)(into, from);
    }
}

#[cold]
fn refusal(dtype: DType, op: ReduceOp) -> CommError {
    let reason = match (dtype, op) {
        (DType::QFloat(_), _) => "quantized values cannot be reduced; dequantize them first",
        (DType::Bool(_), _) => "bools have no mean; convert them to numbers first",
        (_, ReduceOp::Mean) => "a mean is not taken pair by pair; sum, then divide",
        _ => "bitwise reductions take integers and bools",
    };
    let message = format!("cannot take the {op} of {}: {reason}", dtype_name(dtype));
    CommError::new(ErrorKind::InvalidCall, message)
}

/// The name of `dtype` in messages. It tells apart all dtypes that differ.
pub fn dtype_name(dtype: DType) -> String {
    match dtype {
        DType::QFloat(scheme) => format!("quantized {scheme:?}"),
        plain => plain.name().to_owned(),
    }
}
