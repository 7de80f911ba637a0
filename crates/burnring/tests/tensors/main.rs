//! `burn::Tensor` as a payload.

#[cfg(feature = "vulkan")]
mod gpu;
mod picking;

use std::any::Any;
use std::sync::Arc;

use burn::prelude::*;
use burnring::extend::{AnyTensor, DeviceBuffer, DeviceMemory, register_device_memory};
use burnring::testkit::{on_processes, on_threads};
use burnring::{DType, ErrorKind, Handle, ReduceOp, TensorError, pack, unpack};

fn grid(factor: usize) -> Tensor<2> {
    Tensor::<1, Int>::arange(0..12, &Device::flex()).float().reshape([3, 4]) * factor as f32
}

#[test]
fn views_give_what_contiguous_copies_would() {
    let views: [fn(Tensor<2>) -> Tensor<2>; 4] = [
        |grid| grid.transpose(),
        |grid| grid.slice([1..3, 1..4]),
        |grid| grid.slice([0..1, 0..4]).expand([5, 4]),
        |grid| grid.flip([1]),
    ];
    on_processes(3, |group| {
        for view in views {
            let own = || view(grid(group.rank() + 1));
            let sum = group.all_reduce(own(), ReduceOp::Sum).unwrap();
            assert_eq!(sum.into_data(), view(grid(6)).into_data());
            assert_eq!(group.broadcast(own(), 1).unwrap().into_data(), view(grid(2)).into_data());
            assert_eq!(group.all_gather(own()).unwrap()[2].to_data(), view(grid(3)).into_data());
        }
    });
}

#[test]
fn a_clone_of_the_input_is_left_alone() {
    on_threads(3, |group| {
        let kept = grid(group.rank() + 1);
        let sum = group.all_reduce_async(kept.clone(), ReduceOp::Sum).wait().unwrap();
        group.broadcast(kept.clone(), 2).unwrap();

        assert_eq!(sum.into_data(), grid(6).into_data());
        assert_eq!(kept.into_data(), grid(group.rank() + 1).into_data());
    });
}

#[test]
fn every_kind_keeps_its_dtype_and_device() {
    on_threads(3, |group| {
        let (rank, device) = (group.rank(), Device::flex().autodiff());
        for dtype in [DType::F64, DType::F32, DType::F16, DType::BF16] {
            let value = Tensor::<1>::from_data([rank as f32, 1.5], (&device, dtype)).require_grad();
            let mean = group.all_reduce(value, ReduceOp::Mean).unwrap();
            assert_eq!((mean.dtype(), mean.device()), (dtype, device.clone()));
            assert_eq!(mean.into_data().convert::<f32>(), [1.0_f32, 1.5].into());
        }
        for dtype in [DType::I64, DType::I32, DType::I8, DType::U8] {
            let bits = Tensor::<1, Int>::from_data([1 << rank], (&device, dtype));
            let all = group.all_reduce(bits, ReduceOp::BitOr).unwrap();
            assert_eq!((all.dtype(), all.into_data().convert::<i32>()), (dtype, [7].into()));
        }
        let flags = Tensor::<1, Bool>::from_data([rank == 1, false], &device);
        let any = group.all_reduce(flags, ReduceOp::Max).unwrap();
        assert_eq!(any.into_data().convert::<bool>(), [true, false].into());
    });
}

#[test]
fn a_rank_may_get_a_tensor_with_no_rows() {
    on_threads(5, |group| {
        let share = group.reduce_scatter(grid(1), ReduceOp::Sum).unwrap();
        assert_eq!(share.dims(), [usize::from(group.rank() < 3), 4]);
        let shares = group.all_gather(share).unwrap();
        assert_eq!(Tensor::cat(shares, 0).into_data(), grid(5).into_data());
    });
}

#[test]
fn a_quantized_tensor_moves_unchanged() {
    let quantized = |factor| grid(factor).quantize_dynamic(&Default::default());
    on_threads(3, |group| {
        let received = group.broadcast(quantized(group.rank() + 1), 1).unwrap();
        assert_eq!(received.into_data(), quantized(2).into_data());
        let error = group.all_reduce(quantized(1), ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidCall);
    });
}

#[test]
fn a_message_of_another_kind_or_rank_is_an_error() {
    on_threads(2, |group| {
        if group.rank() == 0 {
            (0..3).for_each(|_| group.send_to(grid(1), 1, 0).unwrap());
            let errored = Handle::<Tensor<2>>::Errored(TensorError::new("out of memory"));
            return group.send_to(errored, 1, 0).unwrap();
        }
        let errors = [
            group.recv_from::<Tensor<3>>(0, 0).map(drop).unwrap_err(),
            group.recv_from::<Tensor<2, Int>>(0, 0).map(drop).unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.to_string().contains("needs a Tensor<2, Float>")));
        assert_eq!(group.recv_from::<Tensor<2>>(0, 0).unwrap().into_data(), grid(1).into_data());
        let errored: Handle<Tensor<2>> = group.recv_from(0, 0).unwrap();
        assert_eq!(errored.error().map(TensorError::root_cause), Some("out of memory"));
    });
}

struct FullDevice;

impl DeviceMemory for FullDevice {
    fn handles(&self, device: &dyn Any) -> bool {
        device.downcast_ref() == Some(&Device::flex())
    }

    fn pack(&self, tensors: Vec<AnyTensor>) -> Result<Box<dyn DeviceBuffer>, TensorError> {
        Err(TensorError::new(format_args!("no room for {}", tensors.len())))
    }
}

#[test]
fn a_device_that_cannot_pack_fails_the_call_on_every_rank() {
    on_processes(3, |group| {
        if group.rank() == 1 {
            register_device_memory(Arc::new(FullDevice));
        }
        let packed = pack(vec![Tensor::zeros([77], &Device::flex()); 2]).unwrap();
        let error = group.all_reduce_packed(packed, ReduceOp::Sum).map(drop).unwrap_err();
        let cause = error.tensor_error().unwrap();
        assert_eq!((cause.root_cause(), cause.rank()), ("no room for 2", Some(1)));
        group.barrier().unwrap();
    });
}

#[test]
fn tensors_of_other_devices_are_packed_in_host_memory() {
    let tensors = |factor| vec![grid(factor).flatten(0, 1), grid(factor).sum()];
    on_threads(3, |group| {
        let packed = pack(tensors(group.rank() + 1)).unwrap();
        let sums = unpack(group.all_reduce_packed(packed, ReduceOp::Sum).unwrap()).unwrap();
        let data =
            |tensors: Vec<Tensor<1>>| tensors.iter().map(Tensor::to_data).collect::<Vec<_>>();
        assert_eq!(data(sums), data(tensors(6)));
    });
}
