//! Operations, autodiff, optimizers, moves and failures.

use burn::module::Param;
use burn::nn::Linear;
use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::tensor::activation::{gelu, log_softmax, relu, sigmoid};
use burn::tensor::module::{adaptive_avg_pool2d, attention, conv2d, embedding, max_pool2d};
use burn::tensor::ops::{ConvOptions, MaxPoolOptions};
use burn::tensor::{DType, Tolerance};
use burnring_gateway::Gateway;
use burnring_testkit::on_processes;

use crate::support::{drive, error_of, failed, linear, local, open, values, within_deadline};

#[test]
fn tensors_work_on_local_devices() {
    within_deadline(|| {
        let routed = local::<3>();
        let gateway = open(&routed);
        check(&gateway, ["on cpu 0", "on cpu 1", "on cpu 2"]);

        for (device, routed) in std::iter::zip(gateway.devices(), routed) {
            device.sync().unwrap();
            assert_eq!(routed.live_handles(), Ok(0));
        }
    });
}

#[test]
fn tensors_work_on_worker_processes() {
    on_processes(3, |group| {
        drive(&group, |gateway| check(gateway, ["on cpu 0", "on rank 1", "on rank 2"]));
    });
}

/// All on one gateway, since Burn keeps a thread for every device that it has ever connected to.
fn check(gateway: &Gateway, origins: [&str; 3]) {
    let devices: [Device; 3] = gateway.devices().to_vec().try_into().unwrap();
    let flex = [(); 3].map(|()| Device::flex());

    for (found, expected) in std::iter::zip(train(&devices), train(&flex)) {
        found.assert_approx_eq::<f32>(&expected, Tolerance::absolute(1e-5));
    }
    moves_stay_behind_the_gateway(gateway, &devices);
    a_source_may_be_used_while_it_moves(&devices);
    for (position, origin) in origins.into_iter().enumerate() {
        a_failure_reaches_only_its_dependants(
            &devices[position],
            &devices[(position + 1) % 3],
            origin,
        );
    }
}

#[derive(Module, Debug)]
struct Net {
    table: Param<Tensor<2>>,
    kernel: Param<Tensor<4>>,
    head: Linear,
}

/// Trains a model with a part on each device, and returns its losses, gradients and weights.
fn train(devices: &[Device; 3]) -> Vec<TensorData> {
    let [first, second, third] = devices.clone().map(Device::autodiff);
    let mut net = Net {
        table: Param::from_tensor(values([5, 6], 0, &first)),
        kernel: Param::from_tensor(values([2, 1, 2, 3], 1, &second)),
        head: linear(4, 3, 2, &third),
    };
    let mut optimizer = AdamConfig::new().init();
    let mut results = Vec::new();
    for _ in 0..3 {
        let tokens = Tensor::<2, Int>::from_ints([[0, 3, 1, 4], [2, 2, 4, 1]], &first);
        let x = embedding(net.table.val(), tokens).unsqueeze_dim::<4>(1);
        let x = attention(x.clone(), x.clone(), gelu(x), None, None, Default::default());

        let options = ConvOptions::new([1, 1], [1, 1], [1, 1], 1);
        let x = conv2d(x.to_device(&second), net.kernel.val(), None, options);
        let x = max_pool2d(relu(x.clone()) + sigmoid(x), MaxPoolOptions::new([2, 2]));
        let x = adaptive_avg_pool2d(x, [1, 2]).reshape([2, 4]);

        let scores = log_softmax(net.head.forward(x.to_device(&third)), 1);
        let loss = -scores.gather(1, Tensor::from_ints([[2], [0]], &third)).mean();
        let grads = loss.backward();
        results.push(loss.into_data());
        results.push(net.table.grad(&grads).unwrap().into_data());
        results.push(net.kernel.grad(&grads).unwrap().into_data());
        let grads = GradientsParams::from_grads(grads, &net);
        net = optimizer.step(0.01, net, grads);
    }
    results.extend([net.table.val().into_data(), net.head.weight.val().into_data()]);
    results
}

fn moves_stay_behind_the_gateway(gateway: &Gateway, devices: &[Device; 3]) {
    let before = gateway.bytes_passed();
    let ints = Tensor::<1, Int>::from_ints([3, 4, 5], &devices[0]).repeat_dim(0, 100_000);
    let mut tensors = (ints.clone().float().cast(DType::F64), ints.clone().greater_elem(3), ints);
    for device in [&devices[1], &devices[2], &devices[0], &devices[2]] {
        tensors =
            (tensors.0.to_device(device), tensors.1.to_device(device), tensors.2.to_device(device));
    }

    assert_eq!(tensors.0.device(), devices[2]);
    assert_eq!(tensors.0.sum().into_scalar::<f64>(), 1_200_000.0);
    assert_eq!(tensors.1.int().sum().into_scalar::<i32>(), 200_000);
    assert_eq!(tensors.2.cast(DType::I64).sum().into_scalar::<i64>(), 1_200_000);
    assert_eq!(gateway.bytes_passed() - before, 3 * 4 + 8 + 4 + 8);
}

/// The target's session makes the move, while the source's goes on.
fn a_source_may_be_used_while_it_moves([source, target, _]: &[Device; 3]) {
    let (mut counter, mut total) = (Tensor::<1>::zeros([1], source), Tensor::zeros([1], target));
    for _ in 0..500 {
        total = total + counter.clone().to_device(target);
        counter = counter + 1.0;
    }
    assert_eq!(total.into_scalar::<f32>(), (0..500).sum::<i32>() as f32);
}

fn a_failure_reaches_only_its_dependants(device: &Device, other: &Device, origin: &str) {
    let sound = Tensor::<1>::from_floats([1.0, 2.0], device);
    let dependant = (failed(device) + sound.clone()).to_device(other).exp();

    let error = error_of(dependant);
    assert!(["77", "in select", origin].iter().all(|part| error.contains(part)), "{error}");
    assert_eq!((sound * 2.0).to_device(other).into_data(), TensorData::from([2.0_f32, 4.0]));
    device.sync().unwrap();
}
