//! Collectives on the tensors of a Burn device, alone and packed.

use burn_std::{DType, TensorData};
use burn_tensor::kind::Basic;
use burn_tensor::{Bool, Device, Float, Int, Tensor, s};
use burnring_core::{ErrorKind, PIECE_LEN, Rank, ReduceOp};
use burnring_group::{ProcessGroup, pack, unpack};
use burnring_ir::{Handle, TensorError};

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
    assert!(group.world_size() <= 11, "the sums of more than 11 ranks overflow an i8");
    let fixtures = |dtypes: &[DType]| {
        let has = dtypes.iter().map(|dtype| device.supports_dtype(*dtype)).collect::<Vec<_>>();
        let all_have = group.all_reduce(has, ReduceOp::Min).unwrap();
        let common = dtypes.iter().zip(all_have).filter(|(_, all_have)| *all_have);
        common.map(|(&dtype, _)| Fixture { group, device, dtype }).collect::<Vec<_>>()
    };
    let floats = fixtures(&[DType::F32, DType::F16, DType::BF16, DType::F64]);
    for fixture in &floats {
        fixture.collectives::<Float>();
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
    fixture.errors();
}

/// Rank `r` has `2r + 1` times a pattern, so that `n` ranks have a sum of `n²` and a mean of `n` times
/// it, which every dtype holds exactly.
struct Fixture<'a> {
    group: &'a ProcessGroup,
    device: &'a Device,
    dtype: DType,
}

fn factor_of(rank: Rank) -> usize {
    2 * rank + 1
}

impl Fixture<'_> {
    fn own(&self) -> usize {
        factor_of(self.group.rank())
    }

    fn sum(&self) -> usize {
        self.group.world_size().pow(2)
    }

    fn data(&self, start: usize, len: usize, factor: usize) -> TensorData {
        let exact_up_to = match self.dtype {
            DType::I8 | DType::BF16 => 127,
            DType::F16 => 2048,
            _ => 1 << 20,
        };
        // An odd period never lines up with the pieces of a bucket.
        let period = (exact_up_to / self.sum() - 1) | 1;
        let values = (start..start + len).map(|index| ((index % period + 1) * factor) as f32);
        TensorData::new(values.collect(), [len]).convert_dtype(self.dtype)
    }

    fn tensor<K: Basic>(&self, start: usize, len: usize, factor: usize) -> Tensor<1, K> {
        Tensor::from_data(self.data(start, len, factor), (self.device, self.dtype))
    }

    #[track_caller]
    fn expect<K: Basic>(&self, tensor: Tensor<1, K>, start: usize, len: usize, factor: usize) {
        assert_eq!((&tensor.device(), tensor.dtype()), (self.device, self.dtype));
        let (got, wanted) = (tensor.into_data(), self.data(start, len, factor));
        assert_eq!(got.shape(), wanted.shape());
        let (got, wanted, dtype) = (got.as_bytes(), wanted.as_bytes(), self.dtype);
        if got != wanted {
            let byte = got.iter().zip(wanted).take_while(|(got, wanted)| got == wanted).count();
            panic!("element {} of {len} in {dtype:?} is wrong", byte / dtype.size());
        }
    }

    fn collectives<K: Basic + 'static>(&self)
    where
        Tensor<1, K>: Send,
    {
        let (group, rank, size) = (self.group, self.group.rank(), self.group.world_size());
        let (own, last) = (|len| self.tensor::<K>(0, len, self.own()), factor_of(size - 1));
        for len in [0, 1, 1001] {
            let ops = [(ReduceOp::Sum, self.sum()), (ReduceOp::Mean, size), (ReduceOp::Max, last)];
            for (op, factor) in ops {
                self.expect(group.all_reduce(own(len), op).unwrap(), 0, len, factor);
            }
            self.expect(group.broadcast(own(len), size - 1).unwrap(), 0, len, last);
        }
        let kept = own(7 * size);
        let share = group.reduce_scatter(kept.clone(), ReduceOp::Sum).unwrap();
        self.expect(share, 7 * rank, 7, self.sum());
        group.all_reduce(kept.clone(), ReduceOp::Sum).unwrap();
        self.expect(kept, 0, 7 * size, self.own());
        for (peer, part) in group.all_gather(own(3 * rank)).unwrap().into_iter().enumerate() {
            self.expect(part, 0, 3 * peer, factor_of(peer));
        }
    }

    fn bools(&self) {
        let flags =
            Tensor::<1, Bool>::from_data([self.group.rank() == 0, false, true], self.device);
        let any = self.group.all_reduce(flags, ReduceOp::Max).unwrap();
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
            let sum = self.group.all_reduce(of(self.own()), ReduceOp::Sum).unwrap();
            assert_eq!(sum.into_data(), of(self.sum()).into_data());

            let packed = pack(vec![of(self.own()).flatten(0, 1); 2]).unwrap();
            let packed = self.group.all_reduce_packed(packed, ReduceOp::Sum).unwrap();
            for sum in unpack(packed).unwrap() {
                assert_eq!(sum.into_data(), of(self.sum()).flatten::<1>(0, 1).into_data());
            }
        }
    }

    /// Each tensor goes on with the pattern where the last one ended.
    fn bucket(&self, lens: &[usize]) -> Vec<Tensor<1>> {
        // The last kernel is still queued when the tensor is packed.
        let tensor = |(start, len)| scaled(self.tensor(start, len, 1), self.own());
        places(lens).map(tensor).collect()
    }

    #[track_caller]
    fn expect_bucket(&self, tensors: Vec<Tensor<1>>, lens: &[usize], factor: usize) {
        assert_eq!(tensors.len(), lens.len());
        for (tensor, (start, len)) in tensors.into_iter().zip(places(lens)) {
            // A kernel must see the result, and not only a read.
            self.expect(scaled(tensor, 1), start, len, factor);
        }
    }

    fn reduce(&self, tensors: Vec<Tensor<1>>, op: ReduceOp) -> Vec<Tensor<1>> {
        unpack(self.group.all_reduce_packed(pack(tensors).unwrap(), op).unwrap()).unwrap()
    }

    fn small_buckets(&self) {
        for lens in [&[][..], &[0], &[1], &[4, 0, 6, 3], &[3, 0, 1, 1001, 2, 0]] {
            self.expect_bucket(self.reduce(self.bucket(lens), ReduceOp::Sum), lens, self.sum());

            let kept = self.bucket(lens);
            let means = self.reduce(kept.clone(), ReduceOp::Mean);
            self.expect_bucket(means, lens, self.group.world_size());
            self.expect_bucket(unpack(pack(kept).unwrap()).unwrap(), lens, self.own());
        }
    }

    /// Three pieces, with tensors that cross from one to the next and one that ends with a piece.
    fn long_bucket(&self) {
        let piece = PIECE_LEN / self.dtype.size();
        let lens = [piece - 10, 20, piece - 10, 33];
        self.expect_bucket(self.reduce(self.bucket(&lens), ReduceOp::Sum), &lens, self.sum());
    }

    fn buckets_in_flight(&self) {
        let lens = [[5, 70], [1000, 1], [64, 64], [9, 0]];
        let start = |lens: [usize; 2]| {
            self.group.all_reduce_packed_async(pack(self.bucket(&lens)).unwrap(), ReduceOp::Sum)
        };
        for (pending, lens) in lens.map(start).into_iter().zip(lens).rev() {
            self.expect_bucket(unpack(pending.wait().unwrap()).unwrap(), &lens, self.sum());
        }
    }

    fn errors(&self) {
        let (group, is_first) = (self.group, self.group.rank() == 0);
        let input = match is_first {
            true => Handle::Errored(TensorError::new("never computed")),
            false => Handle::Existing(self.tensor::<Float>(0, 5, 1)),
        };
        let output = group.all_reduce(input, ReduceOp::Sum).unwrap();
        assert_eq!(output.error().map(TensorError::root_cause), Some("never computed"));

        if group.world_size() > 1 {
            let packed = pack(self.bucket(&[5, 5 + usize::from(is_first)])).unwrap();
            let error = group.all_reduce_packed(packed, ReduceOp::Sum).map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        }
        self.expect_bucket(self.reduce(self.bucket(&[5]), ReduceOp::Sum), &[5], self.sum());
    }
}

/// Burn 0.22 loses the result for one element if it fuses that with an operation on none.
fn scaled(tensor: Tensor<1>, factor: usize) -> Tensor<1> {
    if tensor.dims() == [0] { tensor } else { tensor.mul_scalar(factor as f32) }
}

/// The start and the length of each.
fn places(lens: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    lens.iter().scan(0, |start, &len| Some((std::mem::replace(start, *start + len), len)))
}
