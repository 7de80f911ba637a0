//! A channel from outside, which passes the suite until it is given a fault.

use std::panic::catch_unwind;
use std::sync::{Arc, Mutex};

use burn_backend::{DType, DTypeUsageSet, Device, DeviceId, DeviceOps, TensorData};
use burn_flex::FlexDevice;
use burn_ir::{ActivationOperationIr, OperationIr, TensorId, TensorIr};
use burn_std::DeviceSettings;
use burn_std::future::{DynFut, block_on};
use burnring_ir::{Handle, TensorError};
use burnring_router::{HostBridge, RouterTensor, Runner, RunnerChannel, RunnerClient};
use burnring_testkit::runners::{self, Options};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    WrongBackward,
    NeverFrees,
    HidesCause,
    NarrowsDoubles,
}

#[test]
fn the_suite_passes_a_sound_channel_and_names_each_fault() {
    let run = |fault| {
        let options = Options::new().dtypes([DType::F64]).seeds(0..20).without_all_reduce();
        runners::check::<Inline>(&[Place(fault, 0), Place(fault, 1)], &options);
    };
    run(Fault::None);
    for (fault, expected) in [
        (Fault::WrongBackward, "gelu_backward(x(), grad()) on f64: the values are"),
        (Fault::NeverFrees, "handles remain"),
        (Fault::HidesCause, "a move changed an error's root cause"),
        (Fault::NarrowsDoubles, "a copy of F64"),
    ] {
        let message = catch_unwind(|| run(fault)).unwrap_err().downcast::<String>().unwrap();
        assert!(message.contains(expected), "{fault:?}: {message}");
    }
    let graphs = || {
        let devices = [Place(Fault::HidesCause, 0), Place(Fault::HidesCause, 1)];
        runners::check_graphs::<Inline>(&devices, &Options::new().without_all_reduce());
    };
    let message = catch_unwind(graphs).unwrap_err().downcast::<String>().unwrap();
    assert!(message.contains("but says: the transfer failed"), "{message}");
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Place(Fault, u16);

impl Device for Place {
    fn from_id(_: DeviceId) -> Self {
        unreachable!("the router keeps the devices themselves")
    }

    fn to_id(&self) -> DeviceId {
        DeviceId { type_id: self.0 as u16, index_id: self.1 }
    }
}

impl DeviceOps for Place {
    fn defaults(&self) -> DeviceSettings {
        FlexDevice.defaults()
    }
}

/// Does the work on the caller's thread.
#[derive(Clone)]
struct Inline(Place, Arc<Mutex<Runner>>);

impl RunnerChannel for Inline {
    type Device = Place;
    type Bridge = HostBridge<Place>;
    type Client = Self;
    type FloatElem = f32;
    type IntElem = i32;
    type BoolElem = bool;

    fn name(device: &Place) -> String {
        format!("{device:?}")
    }

    fn init_client(device: &Place) -> Self {
        Self(*device, Arc::new(Mutex::new(super::flex())))
    }

    fn get_tensor_handle(tensor: &TensorIr, client: &Self) -> Handle<TensorData> {
        match (block_on(client.read(tensor.clone())), client.0.0) {
            (Ok(data), Fault::NarrowsDoubles) if data.dtype() == DType::F64 => {
                Handle::Existing(data.convert::<f32>().convert::<f64>())
            }
            (Ok(data), _) => Handle::Existing(data),
            (Err(_), Fault::HidesCause) => Handle::Errored(TensorError::new("the transfer failed")),
            (Err(error), _) => Handle::Errored(error),
        }
    }

    fn register_tensor(
        client: &Self,
        handle: Handle<TensorData>,
        shape: Vec<usize>,
        dtype: DType,
    ) -> RouterTensor<Self> {
        RouterTensor::from_handle(handle, shape, dtype, client)
    }
}

impl RunnerClient for Inline {
    type Device = Place;

    fn device(&self) -> Place {
        self.0
    }

    fn execute(&self, operation: OperationIr) {
        use ActivationOperationIr::{GeluBackward, SigmoidBackward};
        let operation = match (operation, self.0.0) {
            (OperationIr::Drop(_), Fault::NeverFrees) => return,
            (OperationIr::Activation(GeluBackward(call)), Fault::WrongBackward) => {
                OperationIr::Activation(SigmoidBackward(call))
            }
            (operation, _) => operation,
        };
        self.1.lock().unwrap().execute(operation);
    }

    fn upload(&self, id: TensorId, data: Handle<TensorData>) {
        self.1.lock().unwrap().upload(id, data);
    }

    fn read(&self, tensor: TensorIr) -> DynFut<Result<TensorData, TensorError>> {
        Box::pin(std::future::ready(self.1.lock().unwrap().read(&tensor)))
    }

    fn sync(&self) -> Result<(), TensorError> {
        self.1.lock().unwrap().sync()
    }

    fn seed(&self, seed: u64) {
        self.1.lock().unwrap().seed(seed);
    }

    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        self.1.lock().unwrap().dtype_usage(dtype)
    }

    fn live_handles(&self) -> Result<usize, TensorError> {
        Ok(self.1.lock().unwrap().live_handles())
    }
}
