//! Device memory for the tensors of any framework.

use std::any::Any;
use std::ops::Range;
use std::time::Duration;

use burn_std::{DType, TensorData};
use burnring_core::{
    AnyTensor, DeviceBuffer, DeviceMemory, PIECE_LEN, ReduceOp, device_memory_for,
};
use burnring_group::ProcessGroup;
use burnring_ir::TensorError;

use super::buckets::Buckets;
use super::pattern::Pattern;

/// Checks the `DeviceMemory` that is registered for `device`, and what the backend of `group` does
/// with its buffers. All ranks of `group`, which has at most 11, call this with the same `dtypes`.
///
/// `upload` makes a flat tensor on the device, and `download` reads one. For Burn's tensors, the
/// feature `burn` has `check_tensors`.
pub fn check_device_memory<T: Any + Clone + Send>(
    group: &ProcessGroup,
    device: &dyn Any,
    dtypes: &[DType],
    upload: impl Fn(TensorData) -> T,
    download: impl Fn(T) -> TensorData,
) {
    assert!(!dtypes.is_empty(), "with no dtype, nothing is checked");
    let memory = device_memory_for(device).expect("no registered memory handles the device");
    assert!(!memory.handles(&Unknown), "the memory handles a device that it cannot know");
    for (index, &dtype) in dtypes.iter().enumerate() {
        let pattern = Pattern::new(group, dtype);
        let fixture = Fixture { pattern, memory: &*memory, upload: &upload, download: &download };
        fixture.small_buckets();
        if index == 0 {
            fixture.long_bucket();
            fixture.buckets_in_flight();
            fixture.beside_another_device();
            fixture.mismatched_buckets();
        }
    }
}

struct Unknown;

struct Fixture<'a, T> {
    pattern: Pattern<'a>,
    memory: &'a dyn DeviceMemory,
    upload: &'a dyn Fn(TensorData) -> T,
    download: &'a dyn Fn(T) -> TensorData,
}

impl<T: Any + Clone + Send> Buckets for Fixture<'_, T> {
    type Tensor = T;

    fn pattern(&self) -> Pattern<'_> {
        self.pattern
    }

    fn own_tensor(&self, start: usize, len: usize) -> T {
        (self.upload)(self.pattern.data(start, len, self.pattern.own()))
    }

    fn download(&self, tensor: T) -> TensorData {
        (self.download)(tensor)
    }

    fn pack(&self, tensors: Vec<T>) -> Box<dyn DeviceBuffer> {
        let tensors = tensors.into_iter().map(|tensor| Box::new(tensor) as AnyTensor);
        self.memory.pack(tensors.collect()).unwrap()
    }

    fn unpack(&self, buffer: Box<dyn DeviceBuffer>) -> Vec<T> {
        let typed = |tensor: AnyTensor| *tensor.downcast().expect("a tensor like those packed");
        buffer.unpack().unwrap().into_iter().map(typed).collect()
    }
}

impl<T: Any + Clone + Send> Fixture<'_, T> {
    /// The last rank has a buffer that the backend does not know. The first time, it fails halfway.
    fn beside_another_device(&self) {
        let Pattern { group, dtype } = self.pattern;
        let (len, is_last) = (PIECE_LEN / dtype.size() + 7, group.rank() + 1 == group.world_size());
        let own = self.pattern.data(0, len, self.pattern.own());
        let reduce = |fails| {
            let (bytes, is_alone) = (own.as_bytes().to_vec(), group.world_size() == 1);
            let buffer = match is_last {
                true => Box::new(Foreign { dtype, bytes, fails, is_alone }),
                false => self.pack(vec![(self.upload)(own.clone())]),
            };
            group.all_reduce_packed(buffer, ReduceOp::Sum)
        };

        let error =
            reduce(true).map(drop).expect_err("a failed device must fail every rank's call");
        assert_eq!(error.tensor_error().map(TensorError::root_cause), Some(FAILURE), "{error}");

        let sum = reduce(false).expect("a failed device must leave the group usable");
        if is_last {
            let sum = sum.unpack().unwrap().remove(0).downcast().unwrap();
            self.pattern.expect(&sum, 0, len, self.pattern.sum());
        } else {
            self.expect_bucket(sum, &[len], self.pattern.sum());
        }
    }
}

const FAILURE: &str = "another kind of device has failed";

struct Foreign {
    dtype: DType,
    bytes: Vec<u8>,
    fails: bool,
    /// Its rank has no reason to copy it then, so it fails at once.
    is_alone: bool,
}

impl DeviceBuffer for Foreign {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn byte_len(&self) -> usize {
        self.bytes.len()
    }

    fn lend(&mut self, piece: Range<usize>, _: Option<Duration>) -> Result<&mut [u8], TensorError> {
        match self.fails && piece.start > 0 {
            true => Err(TensorError::new(FAILURE)),
            false => Ok(&mut self.bytes[piece]),
        }
    }

    fn wait(&mut self, _: Option<Duration>) -> Result<(), TensorError> {
        if self.fails && self.is_alone { Err(TensorError::new(FAILURE)) } else { Ok(()) }
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        let len = self.bytes.len() / self.dtype.size();
        Ok(vec![Box::new(TensorData::from_bytes_vec(self.bytes, [len], self.dtype))])
    }
}
