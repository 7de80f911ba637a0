//! Reductions on a backend, with the mean built from its sum.

use burn_std::{DType, bf16, f16};
use burnring_core::{
    Backend, Call, CommResult, DeviceBuffer, Rank, ReduceOp, Reduction, through_host,
};
use bytemuck::Pod;

/// How many elements are widened at a time.
const CHUNK: usize = 128 << 10;

/// A [`ReduceOp`] on one dtype, known to be possible.
#[derive(Clone, Copy)]
pub(crate) enum Reducer {
    Plain(Reduction),
    /// A sum, which the function then divides by the group's size.
    Divided(Reduction, fn(&mut [u8], usize)),
    /// A mean of elements whose sum might overflow, taken in a wider type.
    Widened(Reduction, Widening),
}

#[derive(Clone, Copy)]
pub(crate) struct Widening {
    width: usize,
    widen: fn(&[u8], &mut Vec<u8>),
    divide_and_narrow: fn(&[u8], usize, &mut [u8]),
}

impl Reducer {
    #[inline]
    pub(crate) fn new(dtype: DType, op: ReduceOp) -> CommResult<Self> {
        match op {
            ReduceOp::Mean => Self::mean(dtype),
            _ => Reduction::new(dtype, op).map(Self::Plain),
        }
    }

    fn mean(dtype: DType) -> CommResult<Self> {
        let divided = |divide| Ok(Self::Divided(Reduction::new(dtype, ReduceOp::Sum)?, divide));
        let widened =
            |wide, widening| Ok(Self::Widened(Reduction::new(wide, ReduceOp::Sum)?, widening));
        match dtype {
            DType::F64 => divided(|bytes, size| update(bytes, |sum: f64| sum / size as f64)),
            DType::F32 | DType::Flex32 => {
                divided(|bytes, size| update(bytes, |sum: f32| sum / size as f32))
            }
            DType::BF16 => divided(|bytes, size| {
                update(bytes, |sum: bf16| bf16::from_f32(sum.to_f32() / size as f32));
            }),
            DType::F16 => widened(DType::F32, Widening::HALF),
            DType::I64 => widened(DType::I64, Widening::integer::<i64>()),
            DType::I32 => widened(DType::I64, Widening::integer::<i32>()),
            DType::I16 => widened(DType::I64, Widening::integer::<i16>()),
            DType::I8 => widened(DType::I64, Widening::integer::<i8>()),
            DType::U64 => widened(DType::I64, Widening::integer::<u64>()),
            DType::U32 => widened(DType::I64, Widening::integer::<u32>()),
            DType::U16 => widened(DType::I64, Widening::integer::<u16>()),
            DType::U8 => widened(DType::I64, Widening::integer::<u8>()),
            DType::Bool(_) | DType::QFloat(_) => {
                Reduction::new(dtype, ReduceOp::Mean).map(Self::Plain)
            }
        }
    }

    /// Reduces `data` on `root`, or with no root on every rank.
    pub(crate) fn reduce(
        self,
        backend: &dyn Backend,
        call: &Call,
        data: &mut [u8],
        root: Option<Rank>,
    ) -> CommResult<()> {
        let receives = root.is_none_or(|root| root == backend.rank());
        let combine = |data: &mut [u8], reduction| match root {
            Some(root) => backend.reduce(call, data, reduction, root),
            None => backend.all_reduce(call, data, reduction),
        };
        match self {
            Self::Plain(reduction) => combine(data, reduction),
            Self::Divided(sum, divide) => {
                combine(data, sum)?;
                divide(if receives { data } else { &mut [] }, backend.world_size());
                Ok(())
            }
            Self::Widened(sum, _) if data.is_empty() => combine(data, sum),
            Self::Widened(sum, Widening { width, widen, divide_and_narrow }) => {
                let mut wide = Vec::new();
                data.chunks_mut(CHUNK * width).try_for_each(|chunk| {
                    wide.clear();
                    widen(chunk, &mut wide);
                    combine(&mut wide, sum)?;
                    divide_and_narrow(
                        &wide,
                        backend.world_size(),
                        if receives { chunk } else { &mut [] },
                    );
                    Ok(())
                })
            }
        }
    }

    pub(crate) fn reduce_scatter(
        self,
        backend: &dyn Backend,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
    ) -> CommResult<()> {
        match self {
            Self::Plain(reduction) => backend.reduce_scatter(call, inputs, output, reduction),
            Self::Divided(sum, divide) => {
                backend.reduce_scatter(call, inputs, output, sum)?;
                divide(output, backend.world_size());
                Ok(())
            }
            Self::Widened(sum, Widening { width, widen, divide_and_narrow }) => {
                let step = CHUNK.div_ceil(inputs.len()) * width;
                let longest = inputs.iter().map(|input| input.len()).max().unwrap_or(0);
                let mut wide = vec![Vec::new(); inputs.len()];
                for start in (0..longest.max(1)).step_by(step) {
                    let piece = |len: usize| len.min(start)..len.min(start + step);
                    for (input, wide) in inputs.iter().zip(&mut wide) {
                        wide.clear();
                        widen(&input[piece(input.len())], wide);
                    }
                    let mut total = vec![0; wide[backend.rank()].len()];
                    let blocks: Vec<_> = wide.iter().map(Vec::as_slice).collect();
                    backend.reduce_scatter(call, &blocks, &mut total, sum)?;
                    let own = piece(output.len());
                    divide_and_narrow(&total, backend.world_size(), &mut output[own]);
                }
                Ok(())
            }
        }
    }

    pub(crate) fn all_reduce_device(
        self,
        backend: &dyn Backend,
        call: &Call,
        buffer: &mut dyn DeviceBuffer,
    ) -> CommResult<()> {
        match self {
            Self::Plain(reduction) => backend.all_reduce_device(call, buffer, reduction),
            _ => through_host(call, buffer, |piece| self.reduce(backend, call, piece, None)),
        }
    }
}

impl Widening {
    const HALF: Self = Self {
        width: 2,
        widen: |bytes, wide| {
            wide.extend(values(bytes).flat_map(|value: f16| value.to_f32().to_ne_bytes()))
        },
        divide_and_narrow: |wide, size, bytes| {
            store(bytes, values(wide).map(|sum: f32| f16::from_f32(sum / size as f32)));
        },
    };

    /// An integer becomes one `i64` for each 32 bits of it, which leaves room for 2³¹ ranks.
    fn integer<T: Pod + Into<i128> + TryFrom<i128>>() -> Self {
        Self {
            width: size_of::<T>(),
            widen: |bytes, wide| {
                for value in values::<T>(bytes).map(Into::<i128>::into) {
                    if size_of::<T>() == 8 {
                        wide.extend(((value >> 32) as i64).to_ne_bytes());
                        wide.extend(i64::from(value as u32).to_ne_bytes());
                    } else {
                        wide.extend((value as i64).to_ne_bytes());
                    }
                }
            },
            divide_and_narrow: |wide, size, bytes| {
                let means = wide.chunks_exact(8 * size_of::<T>().div_ceil(4)).map(|limbs| {
                    let sum = values(limbs)
                        .fold(0, |sum: i128, limb: i64| (sum << 32) + i128::from(limb));
                    T::try_from(sum / size as i128).unwrap_or_else(|_| T::zeroed())
                });
                store(bytes, means);
            },
        }
    }
}

fn values<T: Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

fn store<T: Pod>(bytes: &mut [u8], values: impl Iterator<Item = T>) {
    for (element, value) in bytes.chunks_exact_mut(size_of::<T>()).zip(values) {
        element.copy_from_slice(bytemuck::bytes_of(&value));
    }
}

fn update<T: Pod>(bytes: &mut [u8], change: impl Fn(T) -> T) {
    for element in bytes.chunks_exact_mut(size_of::<T>()) {
        let value = change(bytemuck::pod_read_unaligned(element));
        element.copy_from_slice(bytemuck::bytes_of(&value));
    }
}
