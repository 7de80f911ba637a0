//! A channel as someone outside this repository would write it: it works on the caller's thread.

use std::sync::Arc;

use burnring_ir::{Handle, TensorError};
use burnring_router::burn::DynFut;
use burnring_router::burn::backend::ops::FloatTensorOps;
use burnring_router::burn::backend::{
    DType, DTypeUsageSet, Device, DeviceId, DeviceOps, DeviceSettings, TensorData,
};
use burnring_router::burn::ir::{OperationIr, TensorId, TensorIr};
use burnring_router::{
    HostBridge, Router, RouterTensor, Runner, RunnerChannel, RunnerClient, client,
};
use parking_lot::Mutex;

use crate::support::flex;

#[derive(Clone)]
struct Inline;

impl RunnerChannel for Inline {
    type Device = Slot;
    type Bridge = HostBridge<Slot>;
    type Client = Locked;
    type FloatElem = f32;
    type IntElem = i32;
    type BoolElem = bool;

    fn name(slot: &Slot) -> String {
        format!("slot {}", slot.0)
    }

    fn init_client(slot: &Slot) -> Locked {
        Locked(*slot, Arc::new(Mutex::new(flex(&Self::name(slot)))))
    }

    fn get_tensor_handle(tensor: &TensorIr, client: &Locked) -> Handle<TensorData> {
        client.1.lock().read(tensor).into()
    }

    fn register_tensor(
        client: &Locked,
        handle: Handle<TensorData>,
        shape: Vec<usize>,
        dtype: DType,
    ) -> RouterTensor<Locked> {
        RouterTensor::from_handle(handle, shape, dtype, client)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Slot(u16);

impl Device for Slot {
    fn from_id(id: DeviceId) -> Self {
        Self(id.index_id)
    }

    fn to_id(&self) -> DeviceId {
        DeviceId::new(0, self.0)
    }
}

impl DeviceOps for Slot {
    fn defaults(&self) -> DeviceSettings {
        client::<Inline>(self).1.lock().settings()
    }
}

#[derive(Clone)]
struct Locked(Slot, Arc<Mutex<Runner>>);

impl RunnerClient for Locked {
    type Device = Slot;

    fn device(&self) -> Slot {
        self.0
    }

    fn execute(&self, operation: OperationIr) {
        self.1.lock().execute(operation);
    }

    fn upload(&self, id: TensorId, data: Handle<TensorData>) {
        self.1.lock().upload(id, data);
    }

    fn read(&self, tensor: TensorIr) -> DynFut<Result<TensorData, TensorError>> {
        Box::pin(std::future::ready(self.1.lock().read(&tensor)))
    }

    fn sync(&self) -> Result<(), TensorError> {
        self.1.lock().sync()
    }

    fn seed(&self, seed: u64) {
        self.1.lock().seed(seed);
    }

    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        self.1.lock().dtype_usage(dtype)
    }

    fn live_handles(&self) -> Result<usize, TensorError> {
        Ok(self.1.lock().live_handles())
    }
}

#[test]
fn a_channel_made_of_public_items_is_a_burn_backend_that_carries_errors() {
    type B = Router<Inline>;
    let x = B::float_from_data(TensorData::from([[1f32, 2.0], [3.0, 4.0]]), &Slot(0));
    let failed = B::float_exp(B::float_to_device(x.clone().fail("bad kernel"), &Slot(1)));
    let square = B::float_to_device(B::float_matmul(x.clone(), x), &Slot(1));

    assert_eq!(square.into_data().unwrap(), TensorData::from([[7f32, 10.0], [15.0, 22.0]]));
    assert_eq!(
        failed.into_data().unwrap_err().to_string(),
        "bad kernel (in fail, on slot 0, 1 operation skipped since)"
    );
    assert_eq!([0, 1].map(|slot| client::<Inline>(&Slot(slot)).live_handles()), [Ok(0), Ok(0)]);
}
