//! Sends an `f32` buffer as `bf16` from a device that has no such type.

use std::ops::Range;
use std::time::Duration;

use burn::tensor::DType;
use burnring_core::{AnyTensor, DeviceBuffer, PIECE_LEN};
use burnring_group::bf16;
use burnring_ir::TensorError;

use super::host::widened;

/// It converts each piece on the host, between the device's copy and the network.
pub(super) struct Narrowed {
    wide: Box<dyn DeviceBuffer>,
    /// The piece that is lent, and its values.
    lent: Range<usize>,
    values: Vec<bf16>,
}

impl Narrowed {
    pub(super) fn new(wide: Box<dyn DeviceBuffer>) -> Self {
        Self { wide, lent: 0..0, values: Vec::new() }
    }
}

impl DeviceBuffer for Narrowed {
    fn dtype(&self) -> DType {
        DType::BF16
    }

    fn byte_len(&self) -> usize {
        self.wide.byte_len() / 2
    }

    fn download(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        wide_pieces(&piece).try_for_each(|wide| self.wide.download(wide))
    }

    fn lend(
        &mut self,
        piece: Range<usize>,
        timeout: Option<Duration>,
    ) -> Result<&mut [u8], TensorError> {
        if self.lent != piece {
            self.values.clear();
            for wide in wide_pieces(&piece) {
                let floats = self.wide.lend(wide, timeout)?.as_chunks().0.iter();
                self.values.extend(floats.map(|bytes| bf16::from_f32(f32::from_ne_bytes(*bytes))));
            }
            self.lent = piece;
        }
        Ok(bytemuck::cast_slice_mut(&mut self.values))
    }

    fn upload(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        self.lent = 0..0;
        for (wide, values) in wide_pieces(&piece).zip(self.values.chunks(PIECE_LEN / 4)) {
            // It has been lent before, so there is nothing to wait for.
            let floats = self.wide.lend(wide.clone(), None)?.as_chunks_mut().0.iter_mut();
            floats.zip(values).for_each(|(bytes, value)| *bytes = widened(*value).to_ne_bytes());
            self.wide.upload(wide)?;
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<(), TensorError> {
        self.wide.wait(timeout)
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        self.wide.unpack()
    }
}

/// The one or two pieces of the device's buffer that hold the values of `piece`.
fn wide_pieces(piece: &Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let end = 2 * piece.end;
    (2 * piece.start..end).step_by(PIECE_LEN).map(move |start| start..end.min(start + PIECE_LEN))
}
