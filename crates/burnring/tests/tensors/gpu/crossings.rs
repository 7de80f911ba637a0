//! How a GPU's tensors get to the host and back, and to CubeCL's and back.

use burn::prelude::*;
use burnring::device::{Kind, Options};
use burnring::testkit::on_threads;
use burnring::{Counters, DType, ReduceOp};
use burnring_wgpu::cube::{from_raw, into_raw, view};

use super::adapter;

#[test]
fn a_payload_is_downloaded_once_and_uploaded_once_without_stopping_its_caller() {
    let Some(_) = adapter() else { return };
    on_threads(3, |group| {
        let device = Options::new().kinds([Kind::Wgpu]).pick(&group).unwrap();
        let own = || Tensor::<1>::full([10], group.rank() as f32 + 1.0, &device);
        let (next, previous) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);

        let ((sum, sent), started) = Counters::during(|| {
            (group.all_reduce_async(own(), ReduceOp::Sum), group.send_to_async(own(), next, 0))
        });
        let ((sum, arrived), finished) = Counters::during(|| {
            let arrived: Tensor<1> = group.recv_from(previous, 0).unwrap();
            (sent.wait().and_then(|()| sum.wait()).unwrap(), arrived)
        });

        assert_eq!((started, finished.host_bytes), (Counters::default(), 4 * 40));
        assert_eq!(sum.into_data(), [6.0_f32; 10].into());
        assert_eq!(arrived.device(), device, "a receive takes the device that was picked");
        assert_eq!(arrived.into_data(), [previous as f32 + 1.0; 10].into());
    });
}

#[test]
fn a_receive_and_a_scatter_land_on_the_device_that_is_named() {
    let Some(adapter) = adapter() else { return };
    on_threads(3, |group| {
        let (gpu, rank) = (Options::new().open(&adapter).unwrap(), group.rank());
        group.set_device(gpu.clone());
        let parts = (rank == 0).then(|| vec![Tensor::<1>::ones([2], &gpu); 3]);
        assert_eq!(group.scatter(parts, 0).unwrap().device(), gpu);

        group.send_to(Tensor::<1>::ones([2], &gpu), (rank + 1) % 3, 0).unwrap();
        let arrived: Tensor<1> = group.recv_from_on((rank + 2) % 3, 0, &Device::flex()).unwrap();
        assert_eq!(arrived.device(), Device::flex());
    });
}

/// CUDA's results are made in this way, of parts of one allocation.
#[test]
fn a_part_of_raw_memory_becomes_a_tensor_of_any_kind_and_shape() {
    let Some(adapter) = adapter() else { return };
    let device = Options::new().open(&adapter).unwrap();
    let numbers = || Tensor::<1, Int>::arange(0..1024, (&device, DType::I32));
    let grid = |start: usize, len: usize| numbers().slice(start..start + len).reshape([2, len / 2]);
    // Kernels can work on the first two where they are.
    for (start, len) in [(0, 1024), (256, 512), (3, 6)] {
        let whole = into_raw(numbers().into_dispatch()).unwrap();
        let part = from_raw(view(&whole, 4 * start, DType::I32, &[2, len / 2]));
        assert_eq!(
            (Tensor::<2, Int>::from_dispatch(part) + 1).into_data(),
            (grid(start, len) + 1).into_data()
        );

        let whole = into_raw(numbers().float().into_dispatch()).unwrap();
        let part = from_raw(view(&whole, 4 * start, DType::F32, &[2, len / 2]));
        assert_eq!(
            Tensor::<2>::from_dispatch(part).sum_dim(0).into_data(),
            grid(start, len).float().sum_dim(0).into_data()
        );
    }
    let flags = into_raw(numbers().lower_elem(5).into_dispatch()).unwrap();
    assert_eq!(
        Tensor::<1, Bool>::from_dispatch(from_raw(flags)).int().sum().into_scalar::<i32>(),
        5
    );
}
