//! Reductions as NCCL's kernels do them, with the numbers that `nccl.h` gives their names.

use std::ffi::c_int;

use crate::broken;

const SUM: c_int = 0;
const PRODUCT: c_int = 1;
const MAX: c_int = 2;
const MIN: c_int = 3;

pub(crate) fn width(dtype: c_int) -> usize {
    match dtype {
        0 | 1 => 1,
        6 | 9 => 2,
        2 | 3 | 7 => 4,
        4 | 5 | 8 => 8,
        _ => broken(&format!("there is no dtype {dtype}")),
    }
}

pub(crate) fn reduce(dtype: c_int, op: c_int, inputs: Vec<Vec<u8>>) -> Vec<u8> {
    macro_rules! integers {
        ($integer:ty) => {
            fold(&inputs, <$integer>::from_le_bytes, <$integer>::to_le_bytes, |a, b| match op {
                SUM => a.wrapping_add(b),
                PRODUCT => a.wrapping_mul(b),
                MAX => a.max(b),
                MIN => a.min(b),
                _ => broken(&format!("op {op} is not for integers here")),
            })
        };
    }
    match dtype {
        0 => integers!(i8),
        1 => integers!(u8),
        2 => integers!(i32),
        3 => integers!(u32),
        4 => integers!(i64),
        5 => integers!(u64),
        6 => floats(&inputs, op, from_half, to_half),
        7 => floats(&inputs, op, |bytes| f32::from_le_bytes(bytes).into(), to_single),
        8 => floats(&inputs, op, f64::from_le_bytes, f64::to_le_bytes),
        _ => floats(&inputs, op, |[a, b]| f32::from_le_bytes([0, 0, a, b]).into(), to_brain),
    }
}

/// The least and the greatest pass over a NaN.
fn floats<const N: usize>(
    inputs: &[Vec<u8>],
    op: c_int,
    decode: impl Fn([u8; N]) -> f64 + Copy,
    encode: impl Fn(f64) -> [u8; N] + Copy,
) -> Vec<u8> {
    let round = move |value| decode(encode(value));
    let combine = |a: f64, b| match op {
        SUM => round(a + b),
        PRODUCT => round(a * b),
        MAX => a.max(b),
        MIN => a.min(b),
        _ => broken(&format!("there is no op {op}")),
    };
    fold(inputs, decode, encode, combine)
}

fn fold<T, const N: usize>(
    inputs: &[Vec<u8>],
    decode: impl Fn([u8; N]) -> T,
    encode: impl Fn(T) -> [u8; N],
    combine: impl Fn(T, T) -> T,
) -> Vec<u8> {
    let element = |index: usize| {
        let values = inputs.iter().map(|input| decode(input.as_chunks().0[index]));
        encode(values.reduce(&combine).unwrap())
    };
    (0..inputs[0].len() / N).map(element).collect::<Vec<_>>().into_flattened()
}

fn to_single(value: f64) -> [u8; 4] {
    (value as f32).to_le_bytes()
}

fn to_brain(value: f64) -> [u8; 2] {
    (shortened((value as f32).to_bits(), 16) as u16).to_le_bytes()
}

/// An f16's bits, moved to where an f32 has them, stand for its value over 2¹¹².
const HALF_SCALE: f64 = (1_u128 << 112) as f64;

pub(crate) fn from_half(bytes: [u8; 2]) -> f64 {
    let bits = u32::from(u16::from_le_bytes(bytes));
    let moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
    let beyond_numbers = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f64::from(f32::from_bits(moved | beyond_numbers)) * HALF_SCALE
}

pub(crate) fn to_half(value: f64) -> [u8; 2] {
    let size = shortened(((value.abs() / HALF_SCALE) as f32).to_bits(), 13).min(0x7c00) as u16;
    let sign = u16::from(value.is_sign_negative()) << 15;
    if value.is_nan() { 0x7fff } else { sign | size }.to_le_bytes()
}

/// Drops the last `count` bits, rounding to even.
fn shortened(bits: u32, count: u32) -> u32 {
    bits.wrapping_add((1 << (count - 1)) - 1 + (bits >> count & 1)) >> count
}
