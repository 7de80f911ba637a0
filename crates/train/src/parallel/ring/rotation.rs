//! Moves the blocks round the ring, each while the one before is being worked on.

use burn::Tensor;
use burn::tensor::{DType, TensorData};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::Payload;

use super::RingAttention;
use super::tiles::{Attended, Block, Queries, Sight};
use crate::parallel::widened;

/// One call's laps, forward and backward. It holds plain tensors only.
pub(super) struct Rotation {
    pub(super) attention: RingAttention,
    pub(super) query: Tensor<4>,
    /// This rank's keys and values, side by side.
    pub(super) own: TensorData,
    pub(super) key_counts: Vec<usize>,
}

impl Rotation {
    pub(super) fn forward(&self) -> CommResult<Attended> {
        let (ring, queries) = (&self.attention.ring, self.queries());
        let (mut partials, mut arrived) = (queries.begin(), None);
        for step in 0..ring.size() {
            let data = arrived.as_ref().unwrap_or(&self.own);
            let (block, onward) = (self.block(step, data)?, self.onward(step, data));
            let work = || queries.attend(&block, &mut partials);
            ([arrived, _], ()) = ring.exchange_during([onward, None], work)?;
        }
        Ok(Attended::from(partials))
    }

    /// Returns the gradients of query, key and value.
    pub(super) fn backward(
        self,
        attended: Attended,
        gradient: Tensor<4>,
    ) -> CommResult<[Tensor<4>; 3]> {
        let ring = &self.attention.ring;
        let mut queries = self.queries().reverse(attended, widened(gradient));
        // `trailing` is the gradient of the block before, summed over the ranks that it has passed.
        let (mut arrived, mut trailing, mut failure) = (None, None, None);
        for step in 0..ring.size() {
            let data = arrived.as_ref().unwrap_or(&self.own);
            let (block, onward) = (self.block(step, data)?, self.onward(step, data));
            let messages = [onward, trailing.as_ref()];
            let ([next, earlier], own) =
                ring.exchange_during(messages, || queries.attend(&block))?;
            let sum = match earlier {
                Some(earlier) => self.upload(step, earlier, own.dtype()).map(|it| it + own),
                None => Ok(own),
            };
            // After a failure this rank still passes something on, or the others would wait for it.
            let sum = sum.and_then(|sum| Ok(sum.into_host()?.0)).unwrap_or_else(|error| {
                failure.get_or_insert(error);
                TensorData::new(Vec::<f32>::new(), [0])
            });
            (arrived, trailing) = (next, Some(sum));
        }
        let home = trailing.map(|sum| ring.0.send_recv(&sum)).transpose()?;
        failure.map_or(Ok(()), Err)?;

        let (dtype, width) = (self.query.dtype(), self.query.dims()[3]);
        let home = self.upload(0, home.ok_or_else(|| ring.out_of_step())?, dtype)?;
        let [key, value] = [home.clone().slice_dim(3, ..width), home.slice_dim(3, width..)];
        Ok([queries.finish().cast(dtype), key, value])
    }

    fn queries(&self) -> Queries {
        Queries::new(widened(self.query.clone()), self.attention.tile)
    }

    /// What goes to the next rank in `step`.
    fn onward<'a>(&self, step: usize, data: &'a TensorData) -> Option<&'a TensorData> {
        (step + 1 < self.attention.ring.size()).then_some(data)
    }

    fn block(&self, step: usize, data: &TensorData) -> CommResult<Block> {
        let RingAttention { ring, is_causal, tile } = &self.attention;
        let sight = match is_causal {
            false => Sight::All,
            true if ring.source(step) <= ring.rank() => Sight::UpToOwnIndex,
            true => Sight::BelowOwnIndex,
        };
        let both = widened(self.upload(step, data.clone(), self.query.dtype())?);
        Ok(Block::new(both, self.query.dims()[3], *tile, sight))
    }

    /// Puts the block of `step`, or its gradient, on the device.
    fn upload(&self, step: usize, data: TensorData, dtype: DType) -> CommResult<Tensor<4>> {
        let ring = &self.attention.ring;
        let mut shape = self.own.shape().clone();
        shape[2] = self.key_counts[ring.source(step)];
        if data.num_elements() == 0 {
            let message = "a gradient was lost on another rank, whose own error has the cause";
            return Err(CommError::new(ErrorKind::Backend, message));
        }
        if *data.shape() != shape || !data.dtype().is_float() {
            return Err(ring.out_of_step());
        }
        Tensor::from_host(data.convert_dtype(dtype), self.query.device())
    }
}
