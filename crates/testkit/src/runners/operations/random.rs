//! Random tensors, whose values each backend is free to choose.

use std::collections::BTreeSet;

use burn_backend::{Backend, DeviceOps, Distribution, Shape, read_sync};

const COUNT: usize = 256;

/// What is wrong with the random numbers of `device`.
pub(super) fn check<B: Backend>(device: &B::Device) -> Vec<String> {
    let (dtypes, range) = (device.defaults(), Distribution::Uniform(10.0, 50.0));
    let floats = B::float_random(Shape::new([COUNT]), range, device, dtypes.float_dtype);
    let ints = B::int_random(Shape::new([COUNT]), range, device, dtypes.int_dtype);
    let draws = [
        ("float_random", read_sync(B::float_into_data(floats))),
        ("int_random", read_sync(B::int_into_data(ints))),
    ];
    let judge = |(name, draw): (_, Result<burn_backend::TensorData, _>)| match draw {
        Err(error) => Some(format!("{name}: {error}")),
        Ok(data) => {
            let distinct: BTreeSet<i64> = data.iter::<f64>().map(|value| value as i64).collect();
            let is_fair = data.num_elements() == COUNT
                && distinct.len() > 20
                && distinct.iter().all(|value| (10..=50).contains(value));
            (!is_fair).then(|| format!("{name}: {data} is not uniform from 10 to 50"))
        }
    };
    draws.into_iter().filter_map(judge).collect()
}
