//! Collectives on the tensors of a Burn device, alone and packed.

use burn_std::{DType, TensorData};
use burn_tensor::kind::Basic;
use burn_tensor::{Bool, Device, Float, Int, Tensor, s};
use burnring_core::{DeviceBuffer, ReduceOp};
use burnring_group::{ProcessGroup, pack, unpack};
use burnring_ir::{Handle, TensorError};

use super::buckets::Buckets;
use super::pattern::{Pattern, factor_of};
use crate::on_threads;

/// Runs [`check_tensors`] on three threads that share `device`, and with the feature `cpu` once more
/// with one of them on the CPU.
pub fn check_device(device: &Device) {
    on_threads(3, |group| check_tensors(&group, device));
    #[cfg(feature = "cpu")]
    on_threads(3, |group| {
        check_tensors(&group, &if group.rank() == 1 { Device::flex() } else { device.clone() });
    });
}

/// Checks collectives on tensors and on packed buckets, in each dtype that every rank's device has.
/// All ranks of `group`, which has at most 11, call this with a device of any kind.
pub fn check_tensors(group: &ProcessGroup, device: &Device) {
    let fixtures = |dtypes: &[DType]| {
        let has = dtypes.iter().map(|dtype| device.supports_dtype(*dtype)).collect::<Vec<_>>();
        let all_have = group.all_reduce(has, ReduceOp::Min).unwrap();
        let common = dtypes.iter().zip(all_have).filter(|(_, all_have)| *all_have);
        common
            .map(|(&dtype, _)| Fixture { pattern: Pattern::new(group, dtype), device })
            .collect::<Vec<_>>()
    };
    let floats = fixtures(&[DType::F32, DType::F16, DType::BF16, DType::F64]);
    for fixture in &floats {
        fixture.collectives::<Float>();
        fixture.empty_bucket();
        fixture.small_buckets();
    }
    for fixture in fixtures(&[DType::I32, DType::I64, DType::U32, DType::I8]) {
        fixture.collectives::<Int>();
    }
    floats.iter().take(2).for_each(Fixture::long_bucket);
    let fixture = floats.first().expect("the ranks' devices have no float dtype in common");
    fixture.bools();
    fixture.views();
    fixture.buckets_in_flight();
    fixture.errored_input();
    fixture.mismatched_buckets();
}

struct Fixture<'a> {
    pattern: Pattern<'a>,
    device: &'a Device,
}

impl Fixture<'_> {
    fn tensor<K: Basic>(&self, start: usize, len: usize, factor: usize) -> Tensor<1, K> {
        Tensor::from_data(self.pattern.data(start, len, factor), (self.device, self.pattern.dtype))
    }

    #[track_caller]
    fn read<K: Basic>(&self, tensor: Tensor<1, K>) -> TensorData {
        assert_eq!((&tensor.device(), tensor.dtype()), (self.device, self.pattern.dtype));
        tensor.into_data()
    }

    #[track_caller]
    fn expect<K: Basic>(&self, tensor: Tensor<1, K>, start: usize, len: usize, factor: usize) {
        self.pattern.expect(&self.read(tensor), start, len, factor);
    }

    fn collectives<K: Basic + 'static>(&self)
    where
        Tensor<1, K>: Send,
    {
        let group = self.pattern.group;
        let (rank, size) = (group.rank(), group.world_size());
        let (own, last) = (|len| self.tensor::<K>(0, len, self.pattern.own()), factor_of(size - 1));
        for len in [0, 1, 1001] {
            let ops = [
                (ReduceOp::Sum, self.pattern.sum()),
                (ReduceOp::Mean, size),
                (ReduceOp::Max, last),
            ];
            for (op, factor) in ops {
                self.expect(group.all_reduce(own(len), op).unwrap(), 0, len, factor);
            }
            self.expect(group.broadcast(own(len), size - 1).unwrap(), 0, len, last);
        }
        let kept = own(7 * size);
        let share = group.reduce_scatter(kept.clone(), ReduceOp::Sum).unwrap();
        self.expect(share, 7 * rank, 7, self.pattern.sum());
        group.all_reduce(kept.clone(), ReduceOp::Sum).unwrap();
        self.expect(kept, 0, 7 * size, self.pattern.own());
        for (peer, part) in group.all_gather(own(3 * rank)).unwrap().into_iter().enumerate() {
            self.expect(part, 0, 3 * peer, factor_of(peer));
        }
    }

    fn bools(&self) {
        let flags = Tensor::<1, Bool>::from_data(
            [self.pattern.group.rank() == 0, false, true],
            self.device,
        );
        let any = self.pattern.group.all_reduce(flags, ReduceOp::Max).unwrap();
        assert_eq!(any.bool_not().into_data().convert::<bool>(), [false, true, false].into());
    }

    fn views(&self) {
        let views: [fn(Tensor<2>) -> Tensor<2>; 5] = [
            |grid| grid.transpose(),
            |grid| grid.slice(s![1..3, 1..4]),
            |grid| grid.slice(s![1..3, ..]),
            |grid| grid.slice(s![.., 2..3]),
            |grid| grid.slice(s![0..1, 0..1]).expand([1, 9]),
        ];
        for view in views {
            let of = |factor| view(self.tensor(0, 3 * 64, factor).reshape([3, 64]));
            let sum = self.pattern.group.all_reduce(of(self.pattern.own()), ReduceOp::Sum).unwrap();
            assert_eq!(sum.into_data(), of(self.pattern.sum()).into_data());

            let packed = pack(vec![of(self.pattern.own()).flatten(0, 1); 2]).unwrap();
            let packed = self.pattern.group.all_reduce_packed(packed, ReduceOp::Sum).unwrap();
            for sum in unpack(packed).unwrap() {
                assert_eq!(sum.into_data(), of(self.pattern.sum()).flatten::<1>(0, 1).into_data());
            }
        }
    }

    /// `pack` takes a list of no tensors, which a device's memory never gets.
    fn empty_bucket(&self) {
        for op in [ReduceOp::Sum, ReduceOp::Mean] {
            let packed = self.pattern.group.all_reduce_packed(self.pack(Vec::new()), op);
            assert!(self.unpack(packed.unwrap()).is_empty());
        }
    }

    fn errored_input(&self) {
        let (group, is_first) = (self.pattern.group, self.pattern.group.rank() == 0);
        let input = match is_first {
            true => Handle::Errored(TensorError::new("never computed")),
            false => Handle::Existing(self.tensor::<Float>(0, 5, 1)),
        };
        let output = group.all_reduce(input, ReduceOp::Sum).unwrap();
        assert_eq!(output.error().map(TensorError::root_cause), Some("never computed"));
    }
}

impl Buckets for Fixture<'_> {
    type Tensor = Tensor<1>;

    fn pattern(&self) -> Pattern<'_> {
        self.pattern
    }

    /// The last kernel is still queued when the tensor is packed.
    fn own_tensor(&self, start: usize, len: usize) -> Tensor<1> {
        scaled(self.tensor(start, len, 1), self.pattern.own())
    }

    /// A kernel must see the result, and not only a read.
    fn download(&self, tensor: Tensor<1>) -> TensorData {
        self.read(scaled(tensor, 1))
    }

    fn pack(&self, tensors: Vec<Tensor<1>>) -> Box<dyn DeviceBuffer> {
        pack(tensors).unwrap()
    }

    fn unpack(&self, buffer: Box<dyn DeviceBuffer>) -> Vec<Tensor<1>> {
        unpack(buffer).unwrap()
    }
}

/// Burn 0.22 loses the result for one element if it fuses that with an operation on none.
fn scaled(tensor: Tensor<1>, factor: usize) -> Tensor<1> {
    if tensor.dims() == [0] { tensor } else { tensor.mul_scalar(factor as f32) }
}
