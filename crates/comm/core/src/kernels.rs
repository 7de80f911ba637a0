//! The loops that combine two buffers, compiled for several instruction sets and chosen at run time.
//!
//! Two ranks may combine the same two values in opposite order, so each kernel is commutative down
//! to the bit: every NaN comes out as one and the same NaN, and the zeros are ordered.

use burn_std::{BoolStore, DType};
use bytemuck::Pod;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use multiversion::multiversion;

use crate::ReduceOp;

pub(crate) type Kernel = fn(&mut [u8], &[u8]);

macro_rules! float_kernel {
    ($op:expr, $float:ty, $combine:expr) => {{
        #[inline(always)]
        fn settled(value: $float) -> $float {
            if value.is_nan() { <$float>::NAN } else { value }
        }
        #[inline(always)]
        fn least(a: $float, b: $float) -> $float {
            let (one, other) = (if a < b { a } else { b }, if b < a { b } else { a });
            // The two differ only for zeros, where a sign bit wins, and when one is a NaN.
            settled(<$float>::from_bits(one.to_bits() | other.to_bits()))
        }
        match $op {
            ReduceOp::Sum => |into, from| $combine(into, from, |a, b| settled(a + b)),
            ReduceOp::Product => |into, from| $combine(into, from, |a, b| settled(a * b)),
            ReduceOp::Min => |into, from| $combine(into, from, least),
            ReduceOp::Max => |into, from| $combine(into, from, |a, b| settled(-least(-a, -b))),
            _ => return None,
        }
    }};
}

macro_rules! integer_kernel {
    ($op:expr, $integer:ty) => {
        match $op {
            ReduceOp::Sum => |into, from| combine(into, from, <$integer>::wrapping_add),
            ReduceOp::Product => |into, from| combine(into, from, <$integer>::wrapping_mul),
            ReduceOp::Min => |into, from| combine(into, from, <$integer>::min),
            ReduceOp::Max => |into, from| combine(into, from, <$integer>::max),
            // Bits do not care how wide their element is.
            ReduceOp::BitAnd => |into, from| combine::<u8>(into, from, |a, b| a & b),
            ReduceOp::BitOr => |into, from| combine::<u8>(into, from, |a, b| a | b),
            ReduceOp::BitXor => |into, from| combine::<u8>(into, from, |a, b| a ^ b),
            ReduceOp::Mean => return None,
        }
    };
}

macro_rules! bool_kernel {
    ($op:expr, $store:ty) => {
        match $op {
            ReduceOp::Sum | ReduceOp::Max | ReduceOp::BitOr => {
                |into, from| combine::<$store>(into, from, |a, b| ((a != 0) | (b != 0)).into())
            }
            ReduceOp::Product | ReduceOp::Min | ReduceOp::BitAnd => {
                |into, from| combine::<$store>(into, from, |a, b| ((a != 0) & (b != 0)).into())
            }
            ReduceOp::BitXor => {
                |into, from| combine::<$store>(into, from, |a, b| ((a != 0) ^ (b != 0)).into())
            }
            ReduceOp::Mean => return None,
        }
    };
}

pub(crate) fn find(dtype: DType, op: ReduceOp) -> Option<Kernel> {
    Some(match dtype {
        DType::F64 => float_kernel!(op, f64, combine::<f64>),
        DType::F32 | DType::Flex32 => float_kernel!(op, f32, combine::<f32>),
        DType::F16 => float_kernel!(op, f32, combine_f16),
        DType::BF16 => float_kernel!(op, f32, combine_bf16),
        DType::I64 => integer_kernel!(op, i64),
        DType::I32 => integer_kernel!(op, i32),
        DType::I16 => integer_kernel!(op, i16),
        DType::I8 => integer_kernel!(op, i8),
        DType::U64 => integer_kernel!(op, u64),
        DType::U32 => integer_kernel!(op, u32),
        DType::U16 => integer_kernel!(op, u16),
        DType::U8 => integer_kernel!(op, u8),
        DType::Bool(BoolStore::Native | BoolStore::U8) => bool_kernel!(op, u8),
        DType::Bool(BoolStore::U32) => bool_kernel!(op, u32),
        DType::QFloat(_) => return None,
    })
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl+avx512dq", "x86_64+avx2"))]
fn combine<T: Pod>(into: &mut [u8], from: &[u8], op: impl Fn(T, T) -> T) {
    let pairs = into.chunks_exact_mut(size_of::<T>()).zip(from.chunks_exact(size_of::<T>()));
    for (into, from) in pairs {
        let result = op(bytemuck::pod_read_unaligned(into), bytemuck::pod_read_unaligned(from));
        into.copy_from_slice(bytemuck::bytes_of(&result));
    }
}

fn combine_bf16(into: &mut [u8], from: &[u8], op: impl Fn(f32, f32) -> f32) {
    let widen = |value: bf16| f32::from_bits(u32::from(value.to_bits()) << 16);
    combine(into, from, |a, b| bf16::from_f32(op(widen(a), widen(b))));
}

/// Works in blocks, since only `half`'s conversions of whole slices use vector instructions.
fn combine_f16(into: &mut [u8], from: &[u8], op: impl Fn(f32, f32) -> f32) {
    const BLOCK: usize = 256;
    let mut narrow = [f16::ZERO; BLOCK];
    let (mut left, mut right) = ([0.0; BLOCK], [0.0; BLOCK]);
    for (into, from) in into.chunks_mut(2 * BLOCK).zip(from.chunks(2 * BLOCK)) {
        let count = into.len().min(from.len()) / 2;
        let (narrow, left, right) = (&mut narrow[..count], &mut left[..count], &mut right[..count]);
        for (bytes, wide) in [(&*into, &mut *left), (from, &mut *right)] {
            bytemuck::cast_slice_mut(narrow).copy_from_slice(&bytes[..2 * count]);
            narrow.convert_to_f32_slice(wide);
        }
        combine(bytemuck::cast_slice_mut(left), bytemuck::cast_slice(right), &op);
        narrow.convert_from_f32_slice(left);
        into[..2 * count].copy_from_slice(bytemuck::cast_slice(narrow));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reduced<T: Pod>(dtype: DType, op: ReduceOp, a: T, b: T) -> T {
        // Long enough for the vector loop, and one byte off any alignment.
        let padded = |value: T| [&[0][..], bytemuck::cast_slice(&[value; 67])].concat();
        let mut into = padded(a);
        find(dtype, op).unwrap()(&mut into[1..], &padded(b)[1..]);
        let mut results = into[1..].chunks(size_of::<T>());
        let first = results.next().unwrap();
        assert!(results.all(|result| result == first));
        bytemuck::pod_read_unaligned(first)
    }

    #[test]
    fn swapping_the_operands_keeps_the_bits() {
        let odd_nan = f32::from_bits(0xffc1_2345);
        let values = [0.0, -0.0, 1.5, -2.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, odd_nan];
        for op in [ReduceOp::Sum, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max] {
            for (a, b) in values.iter().flat_map(|&a| values.map(|b| (a, b))) {
                let single = |a, b| reduced::<f32>(DType::F32, op, a, b).to_bits();
                let half = |a, b| reduced(DType::F16, op, f16::from_f32(a), f16::from_f32(b));
                let brain = |a, b| reduced(DType::BF16, op, bf16::from_f32(a), bf16::from_f32(b));
                assert_eq!(single(a, b), single(b, a), "{op} of {a} and {b}");
                assert_eq!(half(a, b).to_bits(), half(b, a).to_bits(), "{op} of {a} and {b}");
                assert_eq!(brain(a, b).to_bits(), brain(b, a).to_bits(), "{op} of {a} and {b}");
            }
        }
    }

    #[test]
    fn min_and_max_keep_nan_and_order_the_zeros() {
        let min = |a, b| reduced::<f64>(DType::F64, ReduceOp::Min, a, b);
        let max = |a, b| reduced::<f64>(DType::F64, ReduceOp::Max, a, b);

        assert!(min(1.0, f64::NAN).is_nan() && max(f64::NAN, 1.0).is_nan());
        assert!(min(0.0, -0.0).is_sign_negative() && max(-0.0, 0.0).is_sign_positive());
        assert_eq!((min(3.0, -7.0), max(3.0, -7.0)), (-7.0, 3.0));
    }
}
