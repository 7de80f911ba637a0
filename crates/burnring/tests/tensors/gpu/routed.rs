//! A GPU behind the router. Each test has a process of its own, since some end the device.

use burnring::device::Options;
use burnring::router::burn::backend::ops::FloatTensorOps;
use burnring::router::burn::backend::{FloatDType, Shape};
use burnring::router::{self, Client, Router, RouterDevice, RouterTensor};
use burnring::testkit::on_processes;
use burnring::{ErrorKind, TensorData};
use burnring_wgpu::wgpu;

use super::{adapter, make_invalid_call, with_wgpu};

fn one_two(device: &RouterDevice) -> RouterTensor<Client> {
    <Router>::float_from_data(TensorData::from([1.0_f32, 2.0]), device)
}

fn doubled(tensor: RouterTensor<Client>) -> RouterTensor<Client> {
    <Router>::float_add(tensor.clone(), tensor)
}

#[test]
fn a_late_error_follows_its_tensor_to_the_cpu_and_spares_the_others() {
    let Some(adapter) = adapter() else { return };
    on_processes(1, |_| {
        let gpu =
            RouterDevice::local(router::wgpu(&Options::new().open(&adapter).unwrap()).unwrap());
        let cpu = RouterDevice::local(router::cpu());
        let huge = <Router>::float_empty(Shape::from([1_usize << 38]), &gpu, FloatDType::F32);
        let broken = doubled(<Router>::float_slice(huge, &[(0..8).into()]));
        let sound = doubled(<Router>::float_to_device(doubled(one_two(&cpu)), &gpu));

        let error = <Router>::float_to_device(broken, &cpu).into_data().unwrap_err();
        assert!(error.root_cause().starts_with("the GPU is out of memory"), "{error}");
        assert_eq!(error.device(), Some(&*adapter.name));
        let sound = <Router>::float_to_device(sound, &cpu);
        assert_eq!(sound.into_data().unwrap(), TensorData::from([4.0_f32, 8.0]));
        gpu.sync().unwrap();
    });
}

#[test]
fn a_device_that_ends_errors_all_its_tensors() {
    let Some(adapter) = adapter() else { return };
    let ends = [
        (wgpu::Device::destroy as fn(&_), "the device was lost"),
        (make_invalid_call, "Invalid usage flags"),
    ];
    on_processes(1, |_| {
        for (end, cause) in ends {
            let device = Options::new().open(&adapter).unwrap();
            let gpu = RouterDevice::local(router::wgpu(&device).unwrap());
            let earlier = doubled(one_two(&gpu));
            gpu.sync().unwrap();
            with_wgpu(&device, end);

            let later = doubled(one_two(&gpu));
            let errors = [later.into_data().map(drop), earlier.into_data().map(drop), gpu.sync()];
            for error in errors.map(Result::unwrap_err) {
                assert!(error.root_cause().contains(cause), "{error}");
            }
        }
    });
}

#[test]
fn only_a_wgpu_device_makes_a_wgpu_runner() {
    let error = router::wgpu(&burn::tensor::Device::flex()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidCall);
}
