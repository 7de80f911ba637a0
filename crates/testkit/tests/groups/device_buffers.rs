//! Packed buffers on a device that is only a model.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use burnring_core::{AnyTensor, CommResult, DeviceBuffer, ErrorKind, PIECE_LEN, ReduceOp};
use burnring_group::{DType, ProcessGroup};
use burnring_ir::TensorError;
use burnring_testkit::on_threads;

/// Memory that the host cannot address, on a device that fails after some calls.
struct Remote {
    values: Vec<f32>,
    downloaded: VecDeque<Vec<u8>>,
    calls_left: usize,
}

impl Remote {
    fn call(&mut self) -> Result<(), TensorError> {
        self.calls_left = self.calls_left.checked_sub(1).ok_or(TensorError::new("unplugged"))?;
        Ok(())
    }
}

impl DeviceBuffer for Remote {
    fn dtype(&self) -> DType {
        DType::F32
    }

    fn byte_len(&self) -> usize {
        4 * self.values.len()
    }

    fn download(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        self.downloaded.push_back(bytemuck::cast_slice(&self.values)[piece].to_vec());
        self.call()
    }

    fn lend(&mut self, piece: Range<usize>, _: Option<Duration>) -> Result<&mut [u8], TensorError> {
        let ahead = usize::from(piece.end < self.byte_len());
        assert_eq!(self.downloaded.len(), 1 + ahead, "the next piece should be on its way");
        self.call().map(|()| &mut self.downloaded[0][..])
    }

    fn upload(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        let bytes = self.downloaded.pop_front().unwrap();
        bytemuck::cast_slice_mut(&mut self.values)[piece].copy_from_slice(&bytes);
        self.call()
    }

    fn wait(&mut self, _: Option<Duration>) -> Result<(), TensorError> {
        self.call()
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        Ok(vec![Box::new(self.values)])
    }
}

fn values(len: usize, factor: usize) -> Vec<f32> {
    (0..len).map(|index| (index % 9973 * factor) as f32).collect()
}

fn all_reduce(
    group: &ProcessGroup,
    values: Vec<f32>,
    op: ReduceOp,
    calls_left: usize,
) -> CommResult<Vec<f32>> {
    let buffer = Box::new(Remote { values, downloaded: VecDeque::new(), calls_left });
    Ok(*group.all_reduce_packed(buffer, op)?.unpack()?.remove(0).downcast().unwrap())
}

#[test]
fn a_buffer_is_reduced_in_pieces() {
    on_threads(3, |group| {
        for len in [0, 5, 2_500_000] {
            for (op, factor) in [(ReduceOp::Sum, 6), (ReduceOp::Mean, 2)] {
                let result = all_reduce(&group, values(len, group.rank() + 1), op, usize::MAX);
                assert!(result.unwrap() == values(len, factor), "{op} of {len}");
            }
        }
    });
}

#[test]
fn a_device_that_fails_at_any_point_errors_the_call_on_every_rank() {
    // Two pieces of three calls each, and a wait on either side.
    const CALLS: usize = 8;
    on_threads(3, |group| {
        let own = values(PIECE_LEN / 4 + 3, group.rank() + 1);
        let run = |calls| {
            let calls_left = if group.rank() == 1 { calls } else { usize::MAX };
            all_reduce(&group, own.clone(), ReduceOp::Sum, calls_left)
        };
        for calls in 0..CALLS {
            let error = run(calls).map(drop).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ErroredInput, "{error}");
            let cause = error.tensor_error().unwrap();
            assert_eq!((cause.root_cause(), cause.rank()), ("unplugged", Some(1)));
        }
        assert!(run(CALLS).unwrap() == values(own.len(), 6));
    });
}
