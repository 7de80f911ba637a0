//! Seeded inputs, and their reductions worked out one element at a time with none of burnring's code.

use burn_std::{BoolStore, DType, TensorData, bf16, f16};
use burnring_core::{Rank, ReduceOp, WorldSize};

/// Every dtype that can be reduced.
pub const DTYPES: &[DType] = &[
    DType::F64,
    DType::F32,
    DType::Flex32,
    DType::F16,
    DType::BF16,
    DType::I64,
    DType::I32,
    DType::I16,
    DType::I8,
    DType::U64,
    DType::U32,
    DType::U16,
    DType::U8,
    DType::Bool(BoolStore::Native),
    DType::Bool(BoolStore::U8),
    DType::Bool(BoolStore::U32),
];

/// One reduction's inputs on all ranks.
///
/// Integers use their whole range. Floats are chosen so that no order of reducing them rounds, for up
/// to 64 ranks, so results can be compared bit for bit.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    dtype: DType,
    op: ReduceOp,
    len: usize,
    seed: u64,
}

impl Case {
    /// Describes `len` elements on each rank.
    pub fn new(dtype: DType, op: ReduceOp, len: usize, seed: u64) -> Self {
        Self { dtype, op, len, seed }
    }

    /// What `rank` passes.
    pub fn input(&self, rank: Rank) -> TensorData {
        self.tensor((0..self.len).map(|index| self.value(rank, index)), 1)
    }

    /// The reduction over `size` ranks, or `None` if it must be refused.
    pub fn result(&self, size: WorldSize) -> Option<TensorData> {
        let (float, bool) = (self.dtype.is_float(), self.dtype.is_bool());
        let combine: fn(i128, i128) -> i128 = match self.op {
            ReduceOp::Mean if bool => return None,
            ReduceOp::Sum if bool => i128::max,
            ReduceOp::Sum | ReduceOp::Mean => |a, b| a + b,
            ReduceOp::Product => i128::wrapping_mul,
            ReduceOp::Min => i128::min,
            ReduceOp::Max => i128::max,
            ReduceOp::BitAnd if !float => |a, b| a & b,
            ReduceOp::BitOr if !float => |a, b| a | b,
            ReduceOp::BitXor if !float => |a, b| a ^ b,
            _ => return None,
        };
        let total = |index| {
            (1..size).fold(self.value(0, index), |sum, rank| combine(sum, self.value(rank, index)))
        };
        let divisor = if self.op == ReduceOp::Mean { size } else { 1 };
        Some(self.tensor((0..self.len).map(total), divisor))
    }

    fn value(&self, rank: Rank, index: usize) -> i128 {
        let bits = noise(self.seed, rank, index);
        let unused = 64 - 8 * self.dtype.size();
        match self.dtype {
            DType::Bool(_) => i128::from(bits >> 63),
            _ if self.dtype.is_int() => i128::from(bits as i64 >> unused),
            _ if self.dtype.is_uint() => i128::from(bits >> unused),
            _ if self.op == ReduceOp::Product && rank >= 12 => [-1, 1][(bits >> 63) as usize],
            _ if self.op == ReduceOp::Product => [-2, -1, 1, 2][(bits >> 62) as usize],
            _ => i128::from(bits >> 61) - 3,
        }
    }

    fn tensor(&self, values: impl Iterator<Item = i128>, divisor: usize) -> TensorData {
        let mut bytes = Vec::with_capacity(self.len * self.dtype.size());
        for value in values {
            let single = || value as f32 / divisor as f32;
            match self.dtype {
                DType::F64 => bytes.extend((value as f64 / divisor as f64).to_le_bytes()),
                DType::F32 | DType::Flex32 => bytes.extend(single().to_le_bytes()),
                DType::F16 => bytes.extend(f16::from_f32(single()).to_le_bytes()),
                DType::BF16 => bytes.extend(bf16::from_f32(single()).to_le_bytes()),
                _ => bytes.extend(&(value / divisor as i128).to_le_bytes()[..self.dtype.size()]),
            }
        }
        TensorData::from_bytes_vec(bytes, [self.len], self.dtype)
    }
}

/// `len` values that differ by `seed`, `rank` and place.
pub(super) fn distinct(seed: usize, rank: Rank, len: usize) -> Vec<u32> {
    let (start, step) =
        (noise(seed as u64, rank, 0) as u32, noise(seed as u64, rank, 1) as u32 | 1);
    (0..len as u32).map(|index| start.wrapping_add(index.wrapping_mul(step))).collect()
}

pub(super) fn noise(seed: u64, rank: Rank, index: usize) -> u64 {
    let stir = |state: u64, input: u64| {
        let state = (state ^ input).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        state ^ (state >> 32)
    };
    [seed, rank as u64, index as u64, 0].into_iter().fold(0, stir)
}
