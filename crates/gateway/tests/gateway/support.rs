//! Devices, data and deadlines.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use burn::module::Param;
use burn::nn::Linear;
use burn::prelude::*;
use burnring_cpu::cpu;
use burnring_gateway::Gateway;
use burnring_group::ProcessGroup;
use burnring_router::{Channel, RouterDevice, Workers, serve};

const DEADLINE: Duration = Duration::from_secs(240);

/// Devices named `cpu 0`, `cpu 1` and so on.
pub(crate) fn local<const N: usize>() -> [RouterDevice; N] {
    std::array::from_fn(|index| RouterDevice::local(cpu().named(format!("cpu {index}"))))
}

pub(crate) fn open(routed: &[RouterDevice]) -> Gateway {
    Gateway::open::<Channel>(routed.iter().copied()).unwrap()
}

/// Runs `test` on rank 0, with a local device and one of each other rank.
pub(crate) fn drive(group: &ProcessGroup, test: impl FnOnce(&Gateway)) {
    if group.rank() > 0 {
        return serve(group, [cpu()]).unwrap();
    }
    let workers = Workers::connect(group).unwrap();
    test(&open(&[&local::<1>(), workers.devices()].concat()));
}

/// Values that differ with the position and the seed, with no use of Burn's shared generator.
pub(crate) fn values<const D: usize>(shape: [usize; D], seed: usize, device: &Device) -> Tensor<D> {
    let value = |index: usize| ((index * 7 + seed * 131) as f32).sin() / 2.0;
    let values = (0..shape.iter().product()).map(value).collect();
    Tensor::from_data(TensorData::new::<f32, _>(values, shape), device)
}

pub(crate) fn linear(inputs: usize, outputs: usize, seed: usize, device: &Device) -> Linear {
    let weight = Param::from_tensor(values([inputs, outputs], seed, device));
    Linear { weight, bias: Some(Param::from_tensor(values([outputs], seed + 1, device))) }
}

/// A tensor whose operation panics on its device.
pub(crate) fn failed(device: &Device) -> Tensor<1> {
    Tensor::<1>::ones([2], device).select(0, Tensor::from_ints([0, 77], device))
}

/// The text of the error that reading `tensor` gives.
#[track_caller]
pub(crate) fn error_of<const D: usize>(tensor: Tensor<D>) -> String {
    tensor.try_into_data().unwrap_err().to_string()
}

/// Fails the test if `test` hangs.
pub(crate) fn within_deadline(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || (test(), drop(running)));
    assert_eq!(ended.recv_timeout(DEADLINE), Err(RecvTimeoutError::Disconnected), "it hangs");
    thread.join().unwrap();
}

#[track_caller]
pub(crate) fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}
