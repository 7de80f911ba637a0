//! Memory and streams of another framework.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use burn_std::{DType, TensorData};
use burnring_core::{ErrorKind, ReduceOp};
use burnring_group::Settings;
use burnring_nccl::CudaBuffer;
use burnring_testkit::Ranks;
use burnring_testkit::conformance::reference::{Case, DTYPES};

use crate::framework::started;
use crate::harness::{
    assert_says, function, journal, on_double, ranks, ranks_with, set, transfers,
};

/// Calls a function of the double that returns a code.
macro_rules! cuda {
    ($name:ident($($argument:expr => $type:ty),*)) => {
        // SAFETY: That is its type.
        let function: extern "C" fn($($type),*) -> c_int = unsafe { function(stringify!($name)) };
        assert_eq!(function($($argument),*), 0);
    };
}

/// What a framework would have: memory on a card, and a stream that fills it.
struct Tensor {
    card: usize,
    address: u64,
    stream: *mut c_void,
    bytes: Vec<u8>,
}

impl Tensor {
    fn new(card: usize, bytes: &[u8]) -> Self {
        let tensor = Self::unfilled(card, bytes);
        tensor.fill();
        tensor
    }

    fn unfilled(card: usize, bytes: &[u8]) -> Self {
        let (mut address, mut stream) = (0, std::ptr::null_mut());
        on_card(card, || {
            cuda!(cuMemAlloc_v2(&mut address => *mut u64, bytes.len() => usize));
            cuda!(cuStreamCreateWithPriority(&mut stream => *mut _, 1 => u32, 0 => c_int));
        });
        Self { card, address, stream, bytes: bytes.to_vec() }
    }

    fn fill(&self) {
        let Self { card, address, stream, ref bytes } = *self;
        on_card(card, || {
            let (from, len) = (bytes.as_ptr(), bytes.len());
            cuda!(cuMemcpyHtoDAsync_v2(address => u64, from => *const u8, len => usize, stream => _));
        });
    }

    /// Keeps the stream busy until the double's `gate` is `open`.
    fn hold(&self) {
        // SAFETY: That is its type.
        let hold: extern "C" fn(*mut c_void) = unsafe { function("double_hold") };
        hold(self.stream);
    }

    fn buffer(&self, dtype: DType, owner: Arc<()>) -> Box<CudaBuffer> {
        let len = self.bytes.len() / dtype.size();
        // SAFETY: Neither the memory nor the stream is ever freed.
        Box::new(unsafe { CudaBuffer::new(self.address, len, dtype, self.stream, owner) }.unwrap())
    }

    fn read(&self) -> Vec<u8> {
        let (Self { card, address, stream, .. }, len) = (self, self.bytes.len());
        let mut bytes = vec![0; len];
        on_card(*card, || {
            let to = bytes.as_mut_ptr();
            cuda!(cuMemcpyDtoHAsync_v2(to => *mut u8, *address => u64, len => usize, *stream => _));
            cuda!(cuStreamSynchronize(*stream => _));
        });
        bytes
    }
}

fn on_native() -> Ranks {
    Ranks::new(3).configure(|_, settings| settings.backend("native"))
}

fn on_card(card: usize, work: impl FnOnce()) {
    let mut context = 0;
    cuda!(cuDevicePrimaryCtxRetain(&mut context => *mut usize, card as c_int => c_int));
    cuda!(cuCtxPushCurrent_v2(context => usize));
    work();
    cuda!(cuCtxPopCurrent_v2(&mut context => *mut usize));
}

#[test]
fn a_long_buffer_is_summed_on_the_card_in_one_launch() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            started(&group);
            let ramp = |scale: usize| (0..2_200_000).map(move |at| (at % 997 * scale) as f32);
            let (own, owner): (Vec<_>, _) = (ramp(group.rank()).collect(), Arc::new(()));
            let tensor = Tensor::new(group.rank(), bytemuck::cast_slice(&own));
            let buffer = tensor.buffer(DType::F32, owner.clone());
            journal();

            let reduced = group.all_reduce_packed(buffer, ReduceOp::Sum).unwrap();

            assert_eq!(transfers(), ["ncclAllReduce 2200000"]);
            assert!(tensor.read() == bytemuck::cast_slice::<_, u8>(&ramp(3).collect::<Vec<_>>()));
            let returned = reduced.unpack().unwrap().remove(0).downcast::<Arc<()>>().unwrap();
            assert!(Arc::ptr_eq(&returned, &owner));
        });
    });
}

/// Only the last rank has values, so the order of the additions does not show.
#[test]
fn a_mean_stays_on_the_card_and_rounds_as_the_native_backend_does() {
    let dtypes = [DType::F64, DType::F32, DType::Flex32, DType::F16, DType::BF16];
    // Every pattern of 16 bits, so also infinities, NaNs and the least numbers.
    let patterns: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let input = |rank, dtype: DType| {
        let bytes = if rank == 2 { patterns.clone() } else { vec![0; patterns.len()] };
        TensorData::from_bytes_vec(bytes, [patterns.len() / dtype.size()], dtype)
    };
    let numbers = |data: TensorData| {
        data.iter::<f64>()
            .map(|value| (!value.is_nan()).then(|| value.to_bits()))
            .collect::<Vec<_>>()
    };
    on_double(|| {
        let native = on_native().on_threads(|group| {
            dtypes
                .map(|dtype| group.all_reduce(input(group.rank(), dtype), ReduceOp::Mean).unwrap())
        });
        ranks(3).on_processes(|group| {
            started(&group);
            for (dtype, expected) in dtypes.into_iter().zip(native[0].clone()) {
                let tensor = Tensor::new(group.rank(), input(group.rank(), dtype).as_bytes());
                let buffer = tensor.buffer(dtype, Arc::default());
                journal();

                group.all_reduce_packed(buffer, ReduceOp::Mean).unwrap();

                assert_eq!(transfers(), [format!("ncclAllReduce {}", expected.num_elements())]);
                let got =
                    TensorData::from_bytes_vec(tensor.read(), [expected.num_elements()], dtype);
                assert!(numbers(got) == numbers(expected), "{dtype:?}");
            }
        });
    });
}

#[test]
fn a_long_mean_of_f16_is_widened_in_pieces_and_does_not_overflow() {
    on_double(|| {
        ranks(2).on_processes(|group| {
            started(&group);
            let large = |shift: usize| -> Vec<u16> {
                (0..2_100_000).map(|at| (0x7900 + at % 701 + shift) as u16).collect()
            };
            let tensor = Tensor::new(group.rank(), bytemuck::cast_slice(&large(2 * group.rank())));
            let buffer = tensor.buffer(DType::F16, Arc::default());
            journal();

            group.all_reduce_packed(buffer, ReduceOp::Mean).unwrap();

            assert_eq!(transfers(), ["ncclAllReduce 2097152", "ncclAllReduce 2848"]);
            assert!(tensor.read() == bytemuck::cast_slice::<_, u8>(&large(1)));
        });
    });
}

#[test]
fn every_reduction_of_a_buffer_matches_the_reference() {
    on_double(|| {
        ranks(3).on_threads(|group| {
            let pairs =
                DTYPES.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(|op| (*dtype, *op)));
            for (dtype, op) in pairs {
                for len in [0, 53] {
                    let case = Case::new(dtype, op, len, 5);
                    let Some(expected) = case.result(3) else { continue };
                    let tensor = Tensor::new(group.rank(), case.input(group.rank()).as_bytes());
                    group.all_reduce_packed(tensor.buffer(dtype, Arc::default()), op).unwrap();
                    assert_eq!(tensor.read(), expected.as_bytes(), "{case:?}");
                }
            }
        });
    });
}

#[test]
fn a_buffer_on_another_card_and_another_backend_go_through_the_host() {
    let check = |group: burnring_group::ProcessGroup| {
        let case = Case::new(DType::F64, ReduceOp::Mean, 600_001, 9);
        let card = [0, 7, 2][group.rank()];
        if group.backend_name() == "nccl" {
            started(&group);
        }
        let tensor = Tensor::new(card, case.input(group.rank()).as_bytes());
        group.all_reduce_packed(tensor.buffer(DType::F64, Arc::default()), ReduceOp::Mean).unwrap();
        assert!(tensor.read() == case.result(3).unwrap().as_bytes());
    };
    on_double(|| {
        ranks(3).on_threads(check);
        on_native().on_threads(check);
    });
}

#[test]
fn the_work_on_the_callers_stream_comes_first() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let tensor = Tensor::unfilled(group.rank(), &[group.rank() as u8 + 1; 9]);
            tensor.hold();
            tensor.fill();
            let buffer = tensor.buffer(DType::U8, Arc::default());

            let call = group.all_reduce_packed_async(buffer, ReduceOp::Sum);
            std::thread::sleep(Duration::from_millis(200));
            set("gate", "open");

            call.wait().unwrap();
            assert_eq!(tensor.read(), [6; 9]);
        });
    });
}

#[test]
fn buffers_that_differ_are_a_mismatch_and_never_reach_nccl() {
    on_double(|| {
        ranks(3).on_processes(|group| {
            let tensor = Tensor::new(group.rank(), &vec![0; 8 << (group.rank() / 2)]);
            let buffer = tensor.buffer(DType::F32, Arc::default());
            journal();

            let error = group.all_reduce_packed(buffer, ReduceOp::Sum).err().unwrap();

            assert_eq!(error.kind(), ErrorKind::Mismatch);
            assert!(!journal().iter().any(|call| call.starts_with("nccl")));
            assert_says(error, &["f32 [2]", "f32 [4]"]);
            group.barrier().unwrap();
        });
    });
}

#[test]
fn a_stream_that_is_stuck_fails_a_call_through_the_host() {
    on_double(|| {
        on_native()
            .configure(|_, it| it.backend("native").timeout(Duration::from_secs(4)))
            .on_threads(|group| {
                let tensor = Tensor::unfilled(0, &[0; 4]);
                tensor.hold();
                let buffer = tensor.buffer(DType::F32, Arc::default());

                let error = group.all_reduce_packed(buffer, ReduceOp::Sum).err().unwrap();

                assert_eq!(error.kind(), ErrorKind::ErroredInput);
                assert_says(error, &["the buffer's stream did not finish", "CUDA card 0"]);
                group.barrier().unwrap();
            });
    });
}

#[test]
fn memory_is_released_after_an_abort_unless_the_card_never_stops() {
    on_double(|| {
        for (fault, owners) in [("stall in kernel", 1), ("wedge in kernel", 2)] {
            let brief = |settings: Settings| settings.timeout(Duration::from_secs(1));
            ranks_with(1, brief).on_threads(|group| {
                set("fault", "");
                started(&group);
                let (tensor, owner) = (Tensor::new(0, &[0; 4]), Arc::new(()));
                tensor.read();
                set("fault", fault);

                let buffer = tensor.buffer(DType::F32, owner.clone());
                let error = group.all_reduce_packed(buffer, ReduceOp::Sum).err().unwrap();

                assert_says(error, &["all_reduce_packed at", "did not finish it within 1s"]);
                assert_eq!(Arc::strong_count(&owner), owners, "{fault}");
            });
        }
    });
}

#[test]
fn what_is_not_on_a_card_is_refused() {
    on_double(|| {
        let (tensor, on_host) = (Tensor::unfilled(0, &[0; 16]), [0_u32; 4]);
        for (address, len, words) in [
            (on_host.as_ptr() as u64, 4, "not in CUDA memory"),
            (0, 4, "not in CUDA memory"),
            (tensor.address + 2, 1, "not aligned"),
            (tensor.address + 4, 4, "beyond the allocation"),
            (tensor.address, usize::MAX, "beyond the allocation"),
        ] {
            // SAFETY: No buffer comes of it.
            let made = unsafe { CudaBuffer::new(address, len, DType::U32, tensor.stream, ()) };
            assert_says(made.unwrap_err(), &[words]);
        }
    });
}
