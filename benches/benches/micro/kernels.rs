use std::hint::black_box;

use burn_std::{Element, bf16, f16};
use burnring_core::{ReduceOp, Reduction};
use bytemuck::Pod;
use criterion::{BenchmarkId, Criterion, Throughput};

/// Within the first cache, within the last, and beyond it.
const SIZES: [(&str, usize); 3] = [("16 KiB", 16 << 10), ("1 MiB", 1 << 20), ("64 MiB", 64 << 20)];

pub(crate) fn reduce(criterion: &mut Criterion) {
    for op in [ReduceOp::Sum, ReduceOp::Max] {
        kernel::<f32>(criterion, op);
        kernel::<f64>(criterion, op);
        kernel::<f16>(criterion, op);
        kernel::<bf16>(criterion, op);
        kernel::<i32>(criterion, op);
    }
}

fn kernel<E: Element + Pod>(criterion: &mut Criterion, op: ReduceOp) {
    let reduction = Reduction::new(E::dtype(), op).expect("every type has a sum and a maximum");
    let mut group = criterion.benchmark_group(format!("kernel/{op}"));
    for (size, bytes) in SIZES {
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(BenchmarkId::new(E::dtype().name(), size), |bencher| {
            // A float stops growing once these are below its precision, so no sum overflows.
            let values = (1..=7).cycle().map(|value: i32| E::from_elem(value));
            let from: Vec<E> = values.take(bytes / size_of::<E>()).collect();
            let mut into = from.clone();
            let (into, from) = (bytemuck::cast_slice_mut(&mut into), bytemuck::cast_slice(&from));
            bencher.iter(|| reduction.apply(black_box(&mut *into), black_box(from)));
        });
    }
}
