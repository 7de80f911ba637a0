//! The traits that a channel implements, and the registry of their clients.

use std::any::{Any, TypeId};
use std::marker::PhantomData;
use std::sync::{Arc, LazyLock, OnceLock};

use burn_backend::{DType, DTypeUsageSet, DeviceId, DeviceOps, Element, TensorData};
use burn_ir::{OperationIr, TensorId, TensorIr};
use burn_std::future::DynFut;
use burnring_ir::{Handle, TensorError};
use dashmap::DashMap;

use crate::RouterTensor;

/// A way to reach devices. [`Router`](crate::Router) makes a Burn backend of it.
///
/// [`Channel`](crate::Channel) reaches any backend in this process or in workers. A channel of your
/// own needs a device type and a [`RunnerClient`], which may leave the work to a
/// [`Runner`](crate::Runner), and can move tensors with the [`HostBridge`].
pub trait RunnerChannel: Clone + Send + Sync + 'static + Sized {
    /// What names a device.
    type Device: DeviceOps;
    /// What moves tensors between devices.
    type Bridge: MultiBackendBridge<Device = Self::Device>;
    /// What takes the work for one device.
    type Client: RunnerClient<Device = Self::Device>;
    /// The usual type of floats. Each tensor carries its own dtype, and each device has defaults.
    type FloatElem: Element;
    /// The usual type of integers.
    type IntElem: Element;
    /// The usual type of bools.
    type BoolElem: Element;

    /// The name of `device` in messages.
    fn name(device: &Self::Device) -> String;

    /// Makes the client of `device`. [`client`] calls it once for each device.
    fn init_client(device: &Self::Device) -> Self::Client;

    /// Starts to take `tensor` from its device. If its status is `ReadWrite`, this is its last use.
    fn get_tensor_handle(tensor: &TensorIr, client: &Self::Client) -> TensorHandle<Self::Bridge>;

    /// Makes a tensor of `handle` on the device of `client`.
    fn register_tensor(
        client: &Self::Client,
        handle: TensorHandle<Self::Bridge>,
        shape: Vec<usize>,
        dtype: DType,
    ) -> RouterTensor<Self::Client>;

    /// Moves `tensor` to `device`, through the bridge.
    fn change_client_backend(
        tensor: RouterTensor<Self::Client>,
        device: &Self::Device,
    ) -> RouterTensor<Self::Client> {
        tensor.with_ir(|tensor, source| {
            let handle =
                Self::Bridge::change_backend(Self::get_tensor_handle(&tensor, source), device);
            Self::register_tensor(
                &client::<Self>(device),
                handle,
                tensor.shape.to_vec(),
                tensor.dtype,
            )
        })
    }
}

/// Takes the work for one device. Calls take effect in the order made, from whichever thread.
///
/// A failure lives on the tensor: work that fails, or reads an errored tensor, leaves its outputs
/// errored, and only [`read`](Self::read) reports that. An input whose status is `ReadWrite` is used
/// for the last time, and is freed whether or not the work runs.
pub trait RunnerClient: Clone + Send + Sync + 'static {
    /// What names a device.
    type Device: DeviceOps;

    /// The device that does the work.
    fn device(&self) -> Self::Device;

    /// Runs or queues `operation`, which may be a drop or a collective.
    fn execute(&self, operation: OperationIr);

    /// Makes the tensor `id` of `data`, or of the error in its place.
    fn upload(&self, id: TensorId, data: Handle<TensorData>);

    /// Reads `tensor`. The read takes its place in the order now, and not when it is first polled.
    fn read(&self, tensor: TensorIr) -> DynFut<Result<TensorData, TensorError>>;

    /// Waits for all earlier work. It fails only if the device itself has.
    fn sync(&self) -> Result<(), TensorError>;

    /// Starts the work that has been held back for a batch.
    fn flush(&self) {}

    /// Seeds the device's random numbers.
    fn seed(&self, seed: u64);

    /// What the device can do with `dtype`.
    fn dtype_usage(&self, dtype: DType) -> DTypeUsageSet;

    /// How many tensors the device holds after all earlier work, errored ones included.
    fn live_handles(&self) -> Result<usize, TensorError>;
}

/// Moves tensors between the devices of a channel.
pub trait MultiBackendBridge: Send + Sync + 'static {
    /// A tensor of any dtype between two devices. It must be able to carry an error.
    type TensorHandle;
    /// What names a device.
    type Device: DeviceOps;

    /// Makes `handle` fit for `target`.
    fn change_backend(handle: Self::TensorHandle, target: &Self::Device) -> Self::TensorHandle;
}

/// A tensor on its way over the bridge `B`.
pub type TensorHandle<B> = <B as MultiBackendBridge>::TensorHandle;

/// The plainest bridge: a tensor crosses as data in host memory, which suits every device.
#[derive(Debug)]
pub struct HostBridge<D>(PhantomData<D>);

impl<D: DeviceOps> MultiBackendBridge for HostBridge<D> {
    type TensorHandle = Handle<TensorData>;
    type Device = D;

    fn change_backend(handle: Handle<TensorData>, _: &D) -> Handle<TensorData> {
        handle
    }
}

type Registration = Arc<OnceLock<Box<dyn Any + Send + Sync>>>;

/// The client of `device`, which is made on first use and then shared by all threads.
pub fn client<C: RunnerChannel>(device: &C::Device) -> C::Client {
    static CLIENTS: LazyLock<DashMap<(TypeId, DeviceId), Registration>> =
        LazyLock::new(DashMap::new);

    // No shard is locked while a client is made, since that may ask for another channel's.
    let registration = CLIENTS.entry((TypeId::of::<C>(), device.id())).or_default().clone();
    let client = registration.get_or_init(|| Box::new(C::init_client(device)));
    client.downcast_ref::<C::Client>().expect("clients are filed by their channel's type").clone()
}
