use std::sync::Arc;
use std::time::Duration;

use burn_flex::{Flex, FlexDevice};
use burnring_group::ProcessGroup;
use burnring_router::burn::backend::distributed::{DistributedOps, ReduceOperation};
use burnring_router::burn::backend::ops::FloatTensorOps;
use burnring_router::burn::backend::{DeviceOps, TensorData, TensorMetadata};
use burnring_router::{
    Channel, Client, Router, RouterDevice, RouterTensor, Runner, Workers, serve,
};
use burnring_testkit::Ranks;
use parking_lot::{Condvar, Mutex};

pub(crate) type Tensor = RouterTensor<Client>;
pub(crate) type B = Router<Channel>;

/// Long enough for any test on a busy machine, and short enough that a hang fails it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) fn flex(name: &str) -> Runner {
    Runner::new::<Flex>(FlexDevice).named(name).in_host_memory()
}

pub(crate) fn local(runner: Runner) -> RouterDevice {
    let device = RouterDevice::local(runner);
    device.set_timeout(PATIENCE);
    device
}

/// Rank 0 runs `test` on a device of its own and then the workers'. The others serve `runners`.
pub(crate) fn drive(
    group: &ProcessGroup,
    runners: Vec<Runner>,
    test: impl FnOnce(&[RouterDevice]),
) {
    if group.rank() > 0 {
        return serve(group, runners).unwrap();
    }
    let workers = Workers::connect(group).unwrap();
    let devices = [&[local(flex("home"))], workers.devices()].concat();
    devices.iter().for_each(|device| device.set_timeout(PATIENCE));
    test(&devices);
}

/// Runs `test` on five local devices. Then on one, and two in each of two workers. Either way it
/// must leave no handle behind.
pub(crate) fn everywhere(test: impl Fn([RouterDevice; 5]) + Sync) {
    let checked = |devices: &[RouterDevice]| {
        test(devices.try_into().unwrap());
        devices.iter().for_each(|device| assert_eq!(device.live_handles(), Ok(0), "on {device}"));
    };
    checked(&["home", "a1", "b1", "a2", "b2"].map(|name| local(flex(name))));
    Ranks::new(3).on_threads(|group| {
        let runners = ["a", "b"].map(|name| flex(&format!("{name}{}", group.rank())));
        drive(&group, runners.into(), checked);
    });
}

pub(crate) fn floats(values: &[f32], device: RouterDevice) -> Tensor {
    B::float_from_data(TensorData::new(values.to_vec(), [values.len()]), &device)
}

pub(crate) fn values(tensor: Tensor) -> Vec<f32> {
    tensor.into_data().unwrap().try_into_vec().unwrap()
}

pub(crate) fn cause(tensor: Tensor) -> String {
    tensor.into_data().unwrap_err().root_cause().to_owned()
}

pub(crate) fn moved(tensor: Tensor, device: RouterDevice) -> Tensor {
    tensor.to_device::<Channel>(&device)
}

pub(crate) fn plus(tensor: Tensor, number: f32) -> Tensor {
    B::float_add_scalar(tensor, number.into())
}

pub(crate) fn all_reduce(tensor: Tensor, op: ReduceOperation, devices: &[RouterDevice]) -> Tensor {
    B::all_reduce(tensor, op, devices.iter().map(DeviceOps::id).collect()).resolve()
}

/// Runs the custom operation `name`, whose output is like its input.
pub(crate) fn custom(name: &str, tensor: Tensor) -> Tensor {
    let (client, output) = (tensor.client().clone(), (tensor.shape(), tensor.dtype()));
    Tensor::custom(&client, name, vec![tensor], &[output], Vec::new()).remove(0)
}

/// Adds a custom operation that calls `effect` and passes its input on.
pub(crate) fn with_effect(
    runner: Runner,
    name: &str,
    effect: impl Fn() + Send + 'static,
) -> Runner {
    runner.with_custom_op::<Flex>(name, move |handles, call, _| {
        effect();
        let tensor = handles.get_float_tensor::<Flex>(&call.inputs[0]);
        handles.register_float_tensor::<Flex>(&call.outputs[0].id, tensor);
    })
}

/// Holds up a device in the custom operation `wait`, until it is opened.
#[derive(Clone, Default)]
pub(crate) struct Gate(Arc<(Mutex<bool>, Condvar)>);

impl Gate {
    pub(crate) fn before(&self, runner: Runner) -> Runner {
        let gate = self.0.clone();
        with_effect(runner, "wait", move || {
            let wait = gate.1.wait_while_for(&mut gate.0.lock(), |is_open| !*is_open, PATIENCE);
            assert!(!wait.timed_out(), "the gate was never opened");
        })
    }

    pub(crate) fn open(&self) {
        *self.0.0.lock() = true;
        self.0.1.notify_all();
    }
}
