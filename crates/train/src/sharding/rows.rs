//! Gathers and sums tensors that are divided among the ranks by rows, many in one message.
//!
//! Both go through host memory, where a rank's part may be empty on any device.

use std::ops::Range;

use burn::Tensor;
use burn::tensor::{DType, Device, TensorData};
use burnring_core::{CommError, CommResult, ErrorKind, Rank, ReduceOp};
use burnring_group::{Payload, Pending, ProcessGroup};
use burnring_ir::{Handle, TensorError};

use crate::parameters::Slot;
use crate::placement::Region;
use crate::reducer::Weighted;

/// A flat tensor, as rows.
#[derive(Clone)]
pub(crate) struct Rows {
    pub(super) count: usize,
    pub(super) row_len: usize,
    pub(super) dtype: DType,
    pub(super) device: Device,
}

impl Rows {
    pub(crate) fn of(slot: &Slot, dtype: DType) -> Self {
        Self { count: slot.rows, row_len: slot.len / slot.rows, dtype, device: slot.device.clone() }
    }

    /// The values that belong to `rank`.
    pub(crate) fn part(&self, rank: Rank, ranks: usize) -> Range<usize> {
        let rows = Region::all(&[self.count]).split(0, rank, ranks).ranges().remove(0);
        rows.start * self.row_len..rows.end * self.row_len
    }

    fn tensor(&self, bytes: Vec<u8>, dtype: DType) -> CommResult<Tensor<1>> {
        let len = bytes.len() / dtype.size();
        let data = TensorData::from_bytes_vec(bytes, [len], dtype).convert_dtype(self.dtype);
        Tensor::from_host(data, self.device.clone())
    }
}

/// An all-gather of whole tensors from their parts.
pub(crate) struct Gathering {
    tensors: Vec<Rows>,
    pending: Pending<Vec<Handle<Vec<u8>>>>,
}

impl Gathering {
    /// Takes this rank's part of each tensor, unless that is empty.
    pub(crate) fn start(group: &ProcessGroup, parts: Vec<(Rows, Option<Tensor<1>>)>) -> Self {
        let (tensors, parts): (Vec<_>, Vec<_>) = parts.into_iter().unzip();
        let read = parts.into_iter().flatten().map(|part| Ok(part.into_host()?.0));
        let own = match read.collect::<Result<Vec<_>, TensorError>>() {
            Ok(parts) => {
                Handle::Existing(Vec::from_iter(parts.iter().map(|it| it.as_bytes())).concat())
            }
            Err(cause) => Handle::Errored(cause),
        };
        Self { tensors, pending: group.all_gather_async(own) }
    }

    pub(crate) fn wait(self) -> CommResult<Vec<Tensor<1>>> {
        let all = self.pending.wait()?.into_iter().map(Handle::into_result);
        let all = all.collect::<Result<Vec<_>, _>>()?;
        let mut unread: Vec<&[u8]> = all.iter().map(Vec::as_slice).collect();
        let whole = |rows: &Rows| {
            let mut bytes = Vec::with_capacity(rows.count * rows.row_len * rows.dtype.size());
            for (rank, unread) in unread.iter_mut().enumerate() {
                let len = rows.part(rank, all.len()).len() * rows.dtype.size();
                bytes.extend_from_slice(unread.split_off(..len).ok_or_else(|| misfit(rank))?);
            }
            rows.tensor(bytes, rows.dtype)
        };
        let wholes = self.tensors.iter().map(whole).collect::<CommResult<_>>()?;
        unread.iter().position(|rest| !rest.is_empty()).map_or(Ok(wholes), |rank| Err(misfit(rank)))
    }
}

fn misfit(rank: Rank) -> CommError {
    let message = format!("the rows of rank {rank} do not have the size that this rank expects");
    CommError::new(ErrorKind::Mismatch, message).about([rank])
}

/// A reduce-scatter. Each rank's segment has, for each tensor, a count of the ranks that contributed
/// and room for the longest part.
pub(crate) struct Scattering {
    tensors: Vec<Rows>,
    rank: Rank,
    ranks: usize,
    pending: Pending<Handle<TensorData>>,
}

impl Scattering {
    /// Takes this rank's contribution to each whole tensor, if it has one, and sums them as `sent`.
    pub(crate) fn start(
        group: &ProcessGroup,
        parts: Vec<(Rows, Option<Weighted>)>,
        sent: DType,
    ) -> Self {
        let (tensors, ranks) = (parts.iter().map(|it| it.0.clone()).collect(), group.world_size());
        let own = segments(parts, ranks, sent).map_or_else(Handle::Errored, Handle::Existing);
        let pending = group.reduce_scatter_async(own, ReduceOp::Sum);
        Self { tensors, rank: group.rank(), ranks, pending }
    }

    /// This rank's part of each sum. There is none if it is empty or no rank contributed.
    pub(crate) fn wait(self) -> CommResult<Vec<Option<Tensor<1>>>> {
        let segment = self.pending.wait()?.into_result()?;
        let (sent, mut rest) = (segment.dtype(), segment.as_bytes());
        let own = |rows: &Rows| {
            let (place, after) = rest.split_at(room(rows, self.ranks) * sent.size());
            let (count, values) = place.split_at(sent.size());
            rest = after;
            let values = &values[..rows.part(self.rank, self.ranks).len() * sent.size()];
            let is_used = count.iter().any(|&byte| byte != 0);
            (is_used && !values.is_empty()).then(|| rows.tensor(values.to_vec(), sent)).transpose()
        };
        self.tensors.iter().map(own).collect()
    }
}

/// Frees each contribution once it is copied.
fn segments(
    parts: Vec<(Rows, Option<Weighted>)>,
    ranks: usize,
    sent: DType,
) -> Result<TensorData, TensorError> {
    let (size, one) = (sent.size(), TensorData::from([1.0f32]).convert_dtype(sent));
    let segment_len: usize = parts.iter().map(|(rows, _)| room(rows, ranks)).sum();
    let (mut bytes, mut offset) = (vec![0; ranks * segment_len * size], 0);
    for (rows, part) in parts {
        if let Some(Weighted { tensor, weight }) = part {
            let weighted = Weighted { tensor: tensor.cast(rows.dtype), weight };
            let data = weighted.value().into_host()?.0.convert_dtype(sent);
            for (rank, segment) in bytes.chunks_mut(segment_len * size).enumerate() {
                let part = rows.part(rank, ranks);
                let (count, values) = segment[offset * size..].split_at_mut(size);
                count.copy_from_slice(one.as_bytes());
                values[..part.len() * size]
                    .copy_from_slice(&data.as_bytes()[part.start * size..part.end * size]);
            }
        }
        offset += room(&rows, ranks);
    }
    Ok(TensorData::from_bytes_vec(bytes, [ranks * segment_len], sent))
}

fn room(rows: &Rows, ranks: usize) -> usize {
    1 + rows.part(0, ranks).len()
}
