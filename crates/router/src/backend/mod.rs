//! A Burn backend for any channel.
//!
//! Burn's own router turns each call into an `OperationIr`. [`Router`] wraps it, to keep operands
//! alive until they are queued and to add the quantized operations, which it lacks.

mod adapter;
mod operations;
mod quantized;

use std::fmt;
use std::marker::PhantomData;

use burn_backend::distributed::{CollectiveTensor, DistributedOps, ReduceOperation};
use burn_backend::ops::TransactionOps;
use burn_backend::{
    Backend, BackendTypes, DType, DTypeUsageSet, DeviceId, ExecutionError, GraphUnsupported,
};
use burn_ir::{
    AllReduceOpIr, BackendIr, DistributedOperationIr, OperationIr, TensorHandle, TensorIr,
};

use crate::tensor::{for_burn, read};
use crate::tensor_ir::new_id;
use crate::{Channel, RouterTensor, RunnerChannel, RunnerClient, client};

/// The Burn backend whose devices are those of the channel `C`.
///
/// It has the quantized operations that Burn requires of a backend, and Burn composes the others
/// from them. It has no graph capture, and profiles by the system's clock.
pub struct Router<C: RunnerChannel = Channel>(PhantomData<C>);

type Tensor<C> = RouterTensor<<C as RunnerChannel>::Client>;

impl<C: RunnerChannel> BackendTypes for Router<C> {
    type Device = C::Device;
    type FloatTensorPrimitive = Tensor<C>;
    type IntTensorPrimitive = Tensor<C>;
    type BoolTensorPrimitive = Tensor<C>;
    type QuantizedTensorPrimitive = Tensor<C>;
    type GraphPrimitive = GraphUnsupported;
}

impl<C: RunnerChannel> Backend for Router<C> {
    fn name(device: &C::Device) -> String {
        format!("router<{}>", C::name(device))
    }

    fn seed(device: &C::Device, seed: u64) {
        client::<C>(device).seed(seed);
    }

    fn sync(device: &C::Device) -> Result<(), ExecutionError> {
        client::<C>(device).sync().map_err(for_burn)
    }

    fn flush(device: &C::Device) -> Result<(), ExecutionError> {
        client::<C>(device).flush();
        Ok(())
    }

    fn dtype_usage(device: &C::Device, dtype: DType) -> DTypeUsageSet {
        client::<C>(device).dtype_usage(dtype)
    }

    /// A channel's devices cannot be counted by type, so this is the one that every backend has.
    fn device_count(_: u16) -> usize {
        1
    }
}

impl<C: RunnerChannel> TransactionOps<Self> for Router<C> {}

impl<C: RunnerChannel> DistributedOps<Self> for Router<C> {
    fn all_reduce(
        tensor: Tensor<C>,
        op: ReduceOperation,
        devices: Vec<DeviceId>,
    ) -> CollectiveTensor<Self> {
        CollectiveTensor::new(unary::<C>(tensor, |tensor| {
            let devices = devices.into_iter().map(Into::into).collect();
            let call = AllReduceOpIr::create(tensor, op, devices, new_id);
            (call.out.clone(), OperationIr::Distributed(DistributedOperationIr::AllReduce(call)))
        }))
    }

    fn sync_collective(device: &C::Device) {
        client::<C>(device)
            .execute(OperationIr::Distributed(DistributedOperationIr::SyncCollective));
    }
}

macro_rules! same_handle {
    ($($to_tensor:ident, $to_handle:ident;)*) => {$(
        fn $to_tensor(handle: TensorHandle<Tensor<C>>) -> Tensor<C> {
            handle.handle
        }

        fn $to_handle(tensor: Tensor<C>) -> Tensor<C> {
            tensor
        }
    )*};
}

impl<C: RunnerChannel> BackendIr for Router<C> {
    type Handle = Tensor<C>;

    same_handle! {
        float_tensor, float_tensor_handle;
        int_tensor, int_tensor_handle;
        bool_tensor, bool_tensor_handle;
        quantized_tensor, quantized_tensor_handle;
    }
}

impl<C: RunnerChannel> Clone for Router<C> {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl<C: RunnerChannel> Default for Router<C> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<C: RunnerChannel> fmt::Debug for Router<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Router")
    }
}

/// Runs the operation on `tensor` that `describe` makes, and returns the output that it names.
fn unary<C: RunnerChannel>(
    tensor: Tensor<C>,
    describe: impl FnOnce(TensorIr) -> (TensorIr, OperationIr),
) -> Tensor<C> {
    tensor.with_ir(|input, client| {
        let (output, operation) = describe(input);
        client.execute(operation);
        RouterTensor::adopt(&output, client)
    })
}

/// The methods that take a tensor of one kind to and from a device.
macro_rules! movement {
    ($from_data:ident, $to_device:ident, $into_data:ident) => {
        fn $from_data(data: burn_backend::TensorData, device: &C::Device) -> Tensor<C> {
            $crate::RouterTensor::from_data(data, &$crate::client::<C>(device))
        }

        fn $to_device(tensor: Tensor<C>, device: &C::Device) -> Tensor<C> {
            tensor.to_device::<C>(device)
        }

        fn $into_data(
            tensor: Tensor<C>,
        ) -> impl Future<Output = Result<burn_backend::TensorData, burn_backend::ExecutionError>> + Send
        {
            super::read(tensor.into_data_async())
        }
    };
}
use movement;
