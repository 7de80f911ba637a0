//! Weights and data that are the same on every device, and the comparison of what comes of them.

use burn::prelude::*;

/// Draws a model's weights on the CPU, since each device has a random generator of its own.
pub(crate) fn drawn_on_cpu<M: Module>(device: &Device, init: impl FnOnce(&Device) -> M) -> M {
    let cpu = Device::flex().autodiff();
    cpu.seed(0);
    // Burn draws a weight when it is first read, which `valid` does.
    init(&cpu).valid().fork(&device.clone().without_autodiff()).train()
}

/// Values that look random. Each `seed` gives others.
pub(crate) fn noise<const D: usize>(seed: usize, shape: [usize; D], device: &Device) -> Tensor<D> {
    let len: usize = shape.iter().product();
    let values = (seed * len..(seed + 1) * len).map(|at| (at as f64).powi(2).sin() as f32);
    Tensor::from_data(TensorData::new(values.collect(), shape), device)
}

/// The largest relative difference, or NaN if either has one.
pub(crate) fn largest_gap(found: &[f64], expected: &[f64]) -> f64 {
    let gaps = found.iter().zip(expected).map(|(own, theirs)| (own / theirs - 1.0).abs());
    gaps.max_by(f64::total_cmp).unwrap_or(f64::NAN)
}
