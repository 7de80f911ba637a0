//! Tensors that are divided among the ranks by rows, many in one flat buffer.

use std::ops::Range;
use std::sync::Arc;

use burn::Tensor;
use burn::tensor::{DType, Device, TensorData};
use burnring_core::{CommResult, Counters, DeviceMemory, Rank, ReduceOp};
use burnring_group::{DeviceTensor, Payload, Pending, ProcessGroup};
use burnring_ir::TensorError;

use crate::flat::common_type;
use crate::placement::Region;

/// A flat tensor, as rows.
#[derive(Clone)]
pub(crate) struct Rows {
    count: usize,
    row_len: usize,
    pub(crate) dtype: DType,
    pub(crate) device: Device,
}

impl Rows {
    pub(crate) fn new(shape: &[usize], dtype: DType, device: Device) -> Self {
        let count = shape.first().copied().unwrap_or(1);
        Self { count, row_len: shape.iter().skip(1).product(), dtype, device }
    }

    pub(crate) fn with_type(&self, dtype: DType) -> Self {
        Self { dtype, ..self.clone() }
    }

    /// The values that belong to `rank`.
    pub(crate) fn part(&self, rank: Rank, ranks: usize) -> Range<usize> {
        let rows = Region::all(&[self.count]).split(0, rank, ranks).ranges().remove(0);
        rows.start * self.row_len..rows.end * self.row_len
    }

    fn restore(&self, values: Tensor<1>) -> Tensor<1> {
        values.cast(self.dtype).to_device(&self.device)
    }
}

/// One *segment* for each rank, with that rank's rows of every tensor. Zeros pad all to one length.
///
/// Many of Burn's operations refuse an empty tensor, so an empty part is `None`.
#[derive(Clone)]
pub(crate) struct FlatBuffer {
    tensors: Vec<Rows>,
    dtype: DType,
    device: Device,
    group: ProcessGroup,
}

impl FlatBuffer {
    /// There must be at least one of `tensors`.
    pub(crate) fn new(group: &ProcessGroup, tensors: Vec<Rows>) -> Self {
        let dtype = common_type(tensors.iter().map(|rows| rows.dtype));
        Self { dtype, device: tensors[0].device.clone(), group: group.clone(), tensors }
    }

    /// A buffer of the same type and device for other `tensors`, which may be none.
    pub(crate) fn holding(&self, tensors: Vec<Rows>) -> Self {
        Self { tensors, ..self.clone() }
    }

    /// Starts to give every rank the whole tensors, from this rank's `parts` of them.
    pub(crate) fn all_gather(self, parts: Vec<Option<Tensor<1>>>) -> AllGather {
        let own = self.own_segment(parts);
        Counters::count_gathered(
            own.dims()[0] * own.dtype().size() * (self.group.world_size() - 1),
        );
        AllGather { pending: self.group.all_gather_async(own), buffer: self }
    }

    /// Starts to sum the ranks' whole tensors, in which `None` counts as zeros. They travel as `sent`.
    pub(crate) fn reduce_scatter(
        self,
        wholes: Vec<Option<Tensor<1>>>,
        sent: DType,
    ) -> ReduceScatter {
        let ranks = self.group.world_size();
        let all = match &wholes[..] {
            // Such as an embedding, which is the largest block and is laid out in segments already.
            [Some(whole)] if self.tensors[0].count.is_multiple_of(ranks) => whole.clone(),
            _ => Tensor::cat((0..ranks).flat_map(|rank| self.pieces(&wholes, rank)).collect(), 0),
        };
        drop(wholes);
        let tensor = if self.device.supports_dtype(sent) { all.cast(sent) } else { all };
        let pending = self.group.reduce_scatter_async(Sent { tensor, dtype: sent }, ReduceOp::Sum);
        ReduceScatter { pending, buffer: self }
    }

    pub(crate) fn own_segment(&self, parts: Vec<Option<Tensor<1>>>) -> Tensor<1> {
        Tensor::cat(self.padded(parts, self.group.rank()), 0)
    }

    /// The inverse of [`own_segment`](Self::own_segment).
    pub(crate) fn own_parts(&self, segment: Tensor<1>) -> Vec<Option<Tensor<1>>> {
        let parts = self.tensors.iter().zip(self.parts(segment, self.group.rank()));
        parts.map(|(rows, part)| Some(rows.restore(part?))).collect()
    }

    /// By rank.
    pub(crate) fn segments(&self, wholes: &[Option<Tensor<1>>]) -> Vec<Tensor<1>> {
        (0..self.group.world_size()).map(|rank| Tensor::cat(self.pieces(wholes, rank), 0)).collect()
    }

    /// The inverse of [`segments`](Self::segments).
    pub(crate) fn wholes(&self, segments: Vec<Tensor<1>>) -> Vec<Tensor<1>> {
        let parts = segments.into_iter().enumerate().map(|(rank, it)| self.parts(it, rank));
        let mut parts: Vec<_> = parts.map(Vec::into_iter).collect();
        let whole = |rows: &Rows| match Vec::from_iter(parts.iter_mut().flat_map(|it| it.next()?)) {
            parts if parts.is_empty() => Tensor::empty([0], (&rows.device, rows.dtype)),
            parts => rows.restore(Tensor::cat(parts, 0)),
        };
        self.tensors.iter().map(whole).collect()
    }

    /// What the segment of `rank` is joined from.
    fn pieces(&self, wholes: &[Option<Tensor<1>>], rank: Rank) -> Vec<Tensor<1>> {
        let part = |(rows, whole): (&Rows, &Option<Tensor<1>>)| {
            let part =
                Some(rows.part(rank, self.group.world_size())).filter(|it| !it.is_empty())?;
            Some(whole.clone()?.slice(part))
        };
        self.padded(self.tensors.iter().zip(wholes).map(part).collect(), rank)
    }

    fn padded(&self, parts: Vec<Option<Tensor<1>>>, rank: Rank) -> Vec<Tensor<1>> {
        let [longest, own] = [0, rank].map(|rank| self.lens(rank).sum::<usize>());
        let parts = self.lens(rank).zip(parts).chain([(longest.max(1) - own, None)]);
        let piece = |(len, part): (usize, Option<Tensor<1>>)| match part {
            Some(part) => part.to_device(&self.device).cast(self.dtype),
            None => Tensor::zeros([len], (&self.device, self.dtype)),
        };
        parts.filter(|(len, _)| *len > 0).map(piece).collect()
    }

    fn parts(&self, segment: Tensor<1>, rank: Rank) -> Vec<Option<Tensor<1>>> {
        let mut end = 0;
        let part = |len: usize| {
            end += len;
            (len > 0).then(|| segment.clone().slice(end - len..end))
        };
        self.lens(rank).map(part).collect()
    }

    fn lens(&self, rank: Rank) -> impl Iterator<Item = usize> {
        self.tensors.iter().map(move |rows| rows.part(rank, self.group.world_size()).len())
    }
}

pub(crate) struct AllGather {
    buffer: FlatBuffer,
    pending: Pending<Vec<Tensor<1>>>,
}

impl AllGather {
    pub(crate) fn wait(self) -> CommResult<Vec<Tensor<1>>> {
        Ok(self.buffer.wholes(self.pending.wait()?))
    }
}

pub(crate) struct ReduceScatter {
    buffer: FlatBuffer,
    pending: Pending<Sent>,
}

impl ReduceScatter {
    pub(crate) fn is_done(&self) -> bool {
        self.pending.is_done()
    }

    /// This rank's part of each sum.
    pub(crate) fn wait(self) -> CommResult<Vec<Option<Tensor<1>>>> {
        self.segment().map(|it| it.buffer.own_parts(it.values))
    }

    /// The same, still in one piece.
    pub(crate) fn segment(self) -> CommResult<Segment> {
        Ok(Segment {
            values: self.pending.wait()?.tensor.cast(self.buffer.dtype),
            buffer: self.buffer,
        })
    }
}

/// This rank's rows of all tensors in a buffer. While they are one tensor, Burn can change them in place.
pub(crate) struct Segment {
    buffer: FlatBuffer,
    values: Tensor<1>,
}

impl Segment {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self { values: self.values + other.values, ..self }
    }

    /// This rank's part of each tensor, times `factor`.
    pub(crate) fn into_parts(self, factor: f64) -> Vec<Option<Tensor<1>>> {
        self.buffer.own_parts(self.values * factor)
    }
}

/// A tensor that travels as `dtype`. If its device has no such type, the host converts it.
struct Sent {
    tensor: Tensor<1>,
    dtype: DType,
}

impl Payload for Sent {
    type Placement = Device;

    fn into_host(self) -> Result<(TensorData, Device), TensorError> {
        self.tensor.into_host().map(|(data, device)| (data.convert_dtype(self.dtype), device))
    }

    fn from_host(data: TensorData, device: Device) -> CommResult<Self> {
        let dtype = data.dtype();
        let data = if device.supports_dtype(dtype) { data } else { data.convert_dtype(DType::F32) };
        Ok(Self { tensor: Tensor::from_host(data, device)?, dtype })
    }

    fn placement(&self) -> Option<Device> {
        self.tensor.placement()
    }

    fn device_memory(device: &Device) -> Option<Arc<dyn DeviceMemory>> {
        Tensor::<1>::device_memory(device)
    }

    fn into_device(self) -> Result<DeviceTensor, Self> {
        let Self { tensor, dtype } = self;
        let lent = if tensor.dtype() == dtype { tensor.into_device() } else { Err(tensor) };
        lent.map_err(|tensor| Self { tensor, dtype })
    }

    fn from_device(tensor: DeviceTensor, device: Device) -> CommResult<Self> {
        Tensor::<1>::from_device(tensor, device)
            .map(|tensor| Self { dtype: tensor.dtype(), tensor })
    }
}
