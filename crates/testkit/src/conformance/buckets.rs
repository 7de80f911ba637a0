//! Reductions of packed tensors, whichever framework they belong to.

use burn_std::TensorData;
use burnring_core::{DeviceBuffer, ErrorKind, PIECE_LEN, ReduceOp};

use super::pattern::Pattern;

/// The flat tensors of one dtype on one device. The provided methods are the checks.
pub(super) trait Buckets {
    type Tensor: Clone;

    fn pattern(&self) -> Pattern<'_>;

    /// A part of this rank's own pattern.
    fn own_tensor(&self, start: usize, len: usize) -> Self::Tensor;

    fn download(&self, tensor: Self::Tensor) -> TensorData;

    fn pack(&self, tensors: Vec<Self::Tensor>) -> Box<dyn DeviceBuffer>;

    fn unpack(&self, buffer: Box<dyn DeviceBuffer>) -> Vec<Self::Tensor>;

    /// Each tensor goes on with the pattern where the last one ended.
    fn bucket(&self, lens: &[usize]) -> Vec<Self::Tensor> {
        places(lens).map(|(start, len)| self.own_tensor(start, len)).collect()
    }

    #[track_caller]
    fn expect_bucket(&self, buffer: Box<dyn DeviceBuffer>, lens: &[usize], factor: usize) {
        let tensors = self.unpack(buffer);
        assert_eq!(tensors.len(), lens.len());
        for (tensor, (start, len)) in tensors.into_iter().zip(places(lens)) {
            self.pattern().expect(&self.download(tensor), start, len, factor);
        }
    }

    #[track_caller]
    fn summed_bucket(&self, lens: &[usize]) {
        let (pattern, packed) = (self.pattern(), self.pack(self.bucket(lens)));
        let sums = pattern.group.all_reduce_packed(packed, ReduceOp::Sum).unwrap();
        self.expect_bucket(sums, lens, pattern.sum());
    }

    fn small_buckets(&self) {
        let pattern = self.pattern();
        for lens in [&[0][..], &[1], &[4, 0, 6, 3], &[3, 0, 1, 1001, 2, 0]] {
            self.summed_bucket(lens);

            let kept = self.bucket(lens);
            let means = pattern.group.all_reduce_packed(self.pack(kept.clone()), ReduceOp::Mean);
            self.expect_bucket(means.unwrap(), lens, pattern.group.world_size());
            self.expect_bucket(self.pack(kept), lens, pattern.own());
        }
    }

    /// Three pieces, with tensors that cross from one to the next and one that ends with a piece.
    fn long_bucket(&self) {
        let piece = PIECE_LEN / self.pattern().dtype.size();
        self.summed_bucket(&[piece - 10, 20, piece - 10, 33]);
    }

    fn buckets_in_flight(&self) {
        let (pattern, lens) = (self.pattern(), [[5, 70], [1000, 1], [64, 64], [9, 0]]);
        let start = |lens: [usize; 2]| {
            pattern.group.all_reduce_packed_async(self.pack(self.bucket(&lens)), ReduceOp::Sum)
        };
        for (pending, lens) in lens.map(start).into_iter().zip(lens).rev() {
            self.expect_bucket(pending.wait().unwrap(), &lens, pattern.sum());
        }
    }

    fn mismatched_buckets(&self) {
        let group = self.pattern().group;
        if group.world_size() > 1 {
            let packed = self.pack(self.bucket(&[5, 5 + usize::from(group.rank() == 0)]));
            let error = group.all_reduce_packed(packed, ReduceOp::Sum).map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        }
        self.summed_bucket(&[5]);
    }
}

/// The start and the length of each.
fn places(lens: &[usize]) -> impl Iterator<Item = (usize, usize)> {
    lens.iter().scan(0, |start, &len| Some((std::mem::replace(start, *start + len), len)))
}
