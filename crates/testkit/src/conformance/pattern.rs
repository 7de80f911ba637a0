//! Values whose sums and means are known, for checks on tensors that live on a device.

use burn_std::{DType, TensorData};
use burnring_core::Rank;
use burnring_group::ProcessGroup;

/// Rank `r` has `2r + 1` times a pattern, so that `n` ranks have a sum of `n²` and a mean of `n` times
/// it, which every dtype holds exactly.
#[derive(Clone, Copy)]
pub(super) struct Pattern<'a> {
    pub(super) group: &'a ProcessGroup,
    pub(super) dtype: DType,
}

pub(super) fn factor_of(rank: Rank) -> usize {
    2 * rank + 1
}

impl<'a> Pattern<'a> {
    pub(super) fn new(group: &'a ProcessGroup, dtype: DType) -> Self {
        assert!(group.world_size() <= 11, "the sums of more than 11 ranks overflow an i8");
        Self { group, dtype }
    }

    pub(super) fn own(&self) -> usize {
        factor_of(self.group.rank())
    }

    pub(super) fn sum(&self) -> usize {
        self.group.world_size().pow(2)
    }

    pub(super) fn data(&self, start: usize, len: usize, factor: usize) -> TensorData {
        let exact_up_to = match self.dtype {
            DType::I8 | DType::U8 | DType::BF16 => 127,
            DType::I16 | DType::U16 | DType::F16 => 2048,
            _ => 1 << 20,
        };
        // An odd period never lines up with the pieces of a bucket.
        let period = (exact_up_to / self.sum() - 1) | 1;
        let values = (start..start + len).map(|index| ((index % period + 1) * factor) as f32);
        TensorData::new(values.collect(), [len]).convert_dtype(self.dtype)
    }

    #[track_caller]
    pub(super) fn expect(&self, got: &TensorData, start: usize, len: usize, factor: usize) {
        let (wanted, dtype) = (self.data(start, len, factor), self.dtype);
        assert_eq!((got.shape(), got.dtype()), (wanted.shape(), dtype));
        let (got, wanted) = (got.as_bytes(), wanted.as_bytes());
        if got != wanted {
            let byte = got.iter().zip(wanted).take_while(|(got, wanted)| got == wanted).count();
            panic!("element {} of {len} in {dtype:?} is wrong", byte / dtype.size());
        }
    }
}
