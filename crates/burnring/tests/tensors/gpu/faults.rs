//! A GPU fails on one rank. Every rank must learn the cause, and the group must go on.

use std::ops::Range;
use std::time::Duration;

use burn::prelude::*;
use burnring::device::{Adapter, Options, Route};
use burnring::extend::{AnyTensor, PIECE_LEN};
use burnring::testkit::on_processes;
use burnring::{DType, DeviceBuffer, Handle, ProcessGroup, ReduceOp, TensorError, pack};
use burnring_wgpu::wgpu;

use super::{ROUTES, adapter, assert_usable, make_invalid_call, with_wgpu};

const VICTIM: usize = 1;

/// Only the victim has a GPU, which keeps the tests quick.
fn open(group: &ProcessGroup, adapter: &Adapter, route: Route) -> Device {
    match group.rank() {
        VICTIM => Options::new().route(route).open(adapter).unwrap(),
        _ => Device::flex(),
    }
}

#[track_caller]
fn assert_cause(error: Option<&TensorError>, cause: &str) {
    let error = error.expect("the result should be errored");
    assert!(error.root_cause().contains(cause) && !error.root_cause().contains('\n'), "{error}");
    assert_eq!(error.rank(), Some(VICTIM));
}

#[track_caller]
fn assert_errored_everywhere(group: &ProcessGroup, tensor: Tensor<1>, cause: &str) {
    let packed = pack(vec![tensor.clone()]).unwrap();
    let error = group.all_reduce_packed(packed, ReduceOp::Sum).map(drop).unwrap_err();
    assert_cause(error.tensor_error(), cause);
    assert_cause(group.all_reduce(Handle::Existing(tensor), ReduceOp::Sum).unwrap().error(), cause);
}

#[test]
fn a_tensor_too_large_for_the_gpu_errors_only_what_needs_it() {
    let Some(adapter) = adapter() else { return };
    on_processes(3, |group| {
        let device = open(&group, &adapter, Route::Auto);
        let len = if group.rank() == VICTIM { 1_usize << 38 } else { 8 };
        let tensor = Tensor::<1>::empty([len], &device).slice(0..8).add_scalar(1.0);
        assert_errored_everywhere(&group, tensor, "out of memory");
        assert_usable(&group, &device);
    });
}

/// A software adapter's memory is the process's, so a limit on that makes the driver really refuse.
#[cfg(target_os = "linux")]
#[test]
fn a_gpu_that_runs_out_of_memory_works_again_once_it_has_some() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let Some(adapter) = adapter().filter(|adapter| adapter.is_software) else { return };
    on_processes(3, |group| {
        let device = open(&group, &adapter, Route::Auto);
        assert_usable(&group, &device);
        let mut tensor = Tensor::<1>::zeros([8], &device);
        if group.rank() == VICTIM {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let used = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
            let used_kib: u64 = used.trim_end_matches("kB").trim().parse().unwrap();
            let before = getrlimit(Resource::Data);
            let tight = Rlimit { current: Some((used_kib << 10) + (64 << 20)), ..before };
            setrlimit(Resource::Data, tight).unwrap();
            tensor = Tensor::empty([25 << 20], &device);
            device.sync().unwrap();
            setrlimit(Resource::Data, before).unwrap();
        }
        assert_errored_everywhere(&group, tensor.slice(0..8).add_scalar(1.0), "out of memory");
        assert_usable(&group, &device);
    });
}

#[test]
fn a_call_that_wgpu_refuses_ends_the_device_until_it_is_opened_again() {
    let Some(adapter) = adapter() else { return };
    on_processes(3, |group| {
        let device = open(&group, &adapter, Route::Auto);
        let tensor = Tensor::<1>::ones([8], &device);
        with_wgpu(&device, make_invalid_call);
        assert_errored_everywhere(&group, tensor, "Invalid usage flags");
        assert_usable(&group, &open(&group, &adapter, Route::Auto));
    });
}

#[test]
fn a_device_that_is_lost_before_a_call_errors_it() {
    let Some(adapter) = adapter() else { return };
    on_processes(3, |group| {
        let device = open(&group, &adapter, Route::Auto);
        let tensor = Tensor::<1>::ones([8], &device);
        with_wgpu(&device, wgpu::Device::destroy);
        assert_errored_everywhere(&group, tensor, "the device was lost");
        assert_usable(&group, &Device::flex());
    });
}

/// A bucket whose device is lost after some of its calls.
struct Doomed {
    bucket: Box<dyn DeviceBuffer>,
    device: Device,
    calls_left: isize,
}

impl Doomed {
    fn call(&mut self) -> &mut dyn DeviceBuffer {
        if self.calls_left == 0 {
            with_wgpu(&self.device, wgpu::Device::destroy);
        }
        self.calls_left -= 1;
        &mut *self.bucket
    }
}

impl DeviceBuffer for Doomed {
    fn dtype(&self) -> DType {
        self.bucket.dtype()
    }

    fn byte_len(&self) -> usize {
        self.bucket.byte_len()
    }

    fn download(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        self.call().download(piece)
    }

    fn lend(
        &mut self,
        piece: Range<usize>,
        timeout: Option<Duration>,
    ) -> Result<&mut [u8], TensorError> {
        self.call().lend(piece, timeout)
    }

    fn upload(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        self.call().upload(piece)
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<(), TensorError> {
        self.call().wait(timeout)
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        self.bucket.unpack()
    }
}

#[test]
fn a_device_that_is_lost_at_any_point_of_a_call_errors_it() {
    // Two pieces of three calls each, and a wait on either side.
    const CALLS: isize = 8;
    let Some(adapter) = adapter() else { return };
    on_processes(3, |group| {
        for (route, calls_left) in
            ROUTES.into_iter().flat_map(|it| (0..CALLS).map(move |n| (it, n)))
        {
            let device = open(&group, &adapter, route);
            let bucket = pack(vec![Tensor::empty([PIECE_LEN / 4 + 1], &device)]).unwrap();
            let doomed = Box::new(Doomed { bucket, device, calls_left });
            let error = group.all_reduce_packed(doomed, ReduceOp::Sum).map(drop).unwrap_err();
            assert_cause(error.tensor_error(), "the device was lost");
        }
        assert_usable(&group, &open(&group, &adapter, Route::Auto));
    });
}
