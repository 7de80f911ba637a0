//! Our channels, clients and bridges as Burn's router wants them.

use std::marker::PhantomData;

use burn_backend::{DType, DTypeUsageSet, ExecutionError, Shape, TensorData};
use burn_ir::{GraphBindings, GraphId, OperationIr, TensorId, TensorIr};
use burn_router::{RouterChannel, RouterClient};
use burn_std::future::DynFut;

use crate::tensor::{Recorded, new_id};
use crate::{MultiBackendBridge, RouterTensor, RunnerChannel, RunnerClient, TensorHandle, client};

/// The backend that describes operations to the clients of `C`.
pub(super) type Recorder<C> = burn_router::BackendRouter<ChannelAdapter<C>>;

#[derive(Clone)]
pub(crate) struct Adapter<C>(pub(crate) C);

/// Only Burn's fusion layer calls the methods that end here, and [`Recorder`] is not exported.
fn only_for_fusion() -> ! {
    unreachable!("no fusion layer is ever put on the recorder")
}

impl<C: RunnerClient> RouterClient for Adapter<C> {
    type Device = C::Device;

    fn register_op(&self, operation: OperationIr) {
        self.0.execute(operation);
    }

    fn read_tensor_async(&self, tensor: TensorIr) -> DynFut<Result<TensorData, ExecutionError>> {
        Box::pin(super::read(self.0.read(tensor)))
    }

    fn sync(&self) -> Result<(), ExecutionError> {
        self.0.sync().map_err(super::for_burn)
    }

    fn flush(&self) {
        self.0.flush();
    }

    fn create_empty_handle(&self) -> TensorId {
        new_id()
    }

    fn register_tensor_data(&self, data: TensorData) -> Recorded<C> {
        RouterTensor::from_data(data, &self.0).0
    }

    fn device(&self) -> C::Device {
        self.0.device()
    }

    fn seed(&self, seed: u64) {
        self.0.seed(seed);
    }

    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet {
        self.0.dtype_usage(dtype)
    }

    fn register_and_execute_graph(&self, _: GraphId, _: Vec<OperationIr>, _: GraphBindings) {
        only_for_fusion()
    }

    fn execute_graph(&self, _: GraphId, _: GraphBindings) {
        only_for_fusion()
    }

    fn register_alias(&self, _: TensorId, _: TensorId) {
        only_for_fusion()
    }
}

#[derive(Clone)]
pub(super) struct ChannelAdapter<C>(PhantomData<C>);

impl<C: RunnerChannel> RouterChannel for ChannelAdapter<C> {
    type Device = C::Device;
    type Bridge = Self;
    type Client = Adapter<C::Client>;

    fn name(device: &C::Device) -> String {
        C::name(device)
    }

    fn init_client(device: &C::Device) -> Self::Client {
        Adapter(client::<C>(device))
    }

    fn get_tensor_handle(tensor: &TensorIr, client: &Self::Client) -> TensorHandle<C::Bridge> {
        C::get_tensor_handle(tensor, &client.0)
    }

    fn register_tensor(
        client: &Self::Client,
        handle: TensorHandle<C::Bridge>,
        shape: Shape,
        dtype: DType,
    ) -> Recorded<C::Client> {
        C::register_tensor(&client.0, handle, shape.to_vec(), dtype).0
    }
}

macro_rules! one_bridge {
    ($($method:ident),*) => {$(
        fn $method(handle: Self::TensorHandle, _: Shape, target: &C::Device) -> Self::TensorHandle {
            C::Bridge::change_backend(handle, target)
        }
    )*};
}

impl<C: RunnerChannel> burn_router::MultiBackendBridge for ChannelAdapter<C> {
    type TensorHandle = TensorHandle<C::Bridge>;
    type Device = C::Device;

    one_bridge!(change_backend_float, change_backend_int, change_backend_bool);
}
