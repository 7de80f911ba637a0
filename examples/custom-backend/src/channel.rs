//! A channel for the router that has no queue and no thread.

use std::sync::Arc;

use burnring::router::burn::DynFut;
use burnring::router::burn::backend::{DTypeUsageSet, Device, DeviceId, DeviceOps, DeviceSettings};
use burnring::router::burn::ir::{OperationIr, TensorId, TensorIr};
use burnring::router::{
    HostBridge, RouterTensor, Runner, RunnerChannel, RunnerClient, client, cpu,
};
use burnring::{DType, Handle, TensorData, TensorError};
use parking_lot::Mutex;

/// Runs each operation on its caller's thread, so that a debugger shows who asked for it.
#[derive(Clone, Debug)]
pub struct Inline;

impl RunnerChannel for Inline {
    type Device = Slot;
    type Bridge = HostBridge<Slot>;
    type Client = InlineClient;
    type FloatElem = f32;
    type IntElem = i32;
    type BoolElem = bool;

    fn name(slot: &Slot) -> String {
        format!("slot {}", slot.0)
    }

    fn init_client(slot: &Slot) -> InlineClient {
        // For another Burn backend, this is `Runner::new::<B>(device)`.
        let runner = cpu().named(Self::name(slot));
        InlineClient { slot: *slot, runner: Arc::new(Mutex::new(runner)) }
    }

    fn get_tensor_handle(tensor: &TensorIr, client: &InlineClient) -> Handle<TensorData> {
        client.runner.lock().read(tensor).into()
    }

    fn register_tensor(
        client: &InlineClient,
        handle: Handle<TensorData>,
        shape: Vec<usize>,
        dtype: DType,
    ) -> RouterTensor<InlineClient> {
        RouterTensor::from_handle(handle, shape, dtype, client)
    }
}

/// A device of the [`Inline`] channel. Each has tensors of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub u16);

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
        client::<Inline>(self).runner.lock().settings()
    }
}

/// Takes the work for one [`Slot`].
#[derive(Clone, Debug)]
pub struct InlineClient {
    slot: Slot,
    runner: Arc<Mutex<Runner>>,
}

impl RunnerClient for InlineClient {
    type Device = Slot;

    fn device(&self) -> Slot {
        self.slot
    }

    fn execute(&self, operation: OperationIr) {
        self.runner.lock().execute(operation);
    }

    fn upload(&self, id: TensorId, data: Handle<TensorData>) {
        self.runner.lock().upload(id, data);
    }

    fn read(&self, tensor: TensorIr) -> DynFut<Result<TensorData, TensorError>> {
        // Not inside the future: later work may change the tensor before that is polled.
        let data = self.runner.lock().read(&tensor);
        Box::pin(std::future::ready(data))
    }

    fn sync(&self) -> Result<(), TensorError> {
        self.runner.lock().sync()
    }

    fn seed(&self, seed: u64) {
        self.runner.lock().seed(seed);
    }

    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        self.runner.lock().dtype_usage(dtype)
    }

    fn live_handles(&self) -> Result<usize, TensorError> {
        Ok(self.runner.lock().live_handles())
    }
}
