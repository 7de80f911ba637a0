//! Moves the blocks round the ring, each while the one before is being worked on.

use burn::tensor::{Int, Tensor};
use burnring_core::CommResult;
use burnring_ir::TensorError;

use super::neighbours::{Message, Ring};
use super::signature::circulate;
use super::tiles::{Attended, Block, Queries, Sight};
use crate::floats::widened;

/// One call's laps, forward and backward. It holds plain tensors only.
pub(super) struct Rotation {
    pub(super) ring: Ring,
    pub(super) is_causal: bool,
    pub(super) tile: usize,
    pub(super) query: Tensor<4>,
    /// This rank's keys and values, side by side.
    pub(super) own: Tensor<4>,
    pub(super) key_counts: Vec<usize>,
    pub(super) starts: Option<Tensor<2, Int>>,
}

impl Rotation {
    pub(super) fn forward(&self) -> CommResult<Attended> {
        let (queries, device) = (self.queries(), self.query.device());
        let (mut partials, mut current, mut failure) =
            (queries.begin(), Ok(self.own.clone()), None);
        for step in 0..self.ring.size() {
            let (block, onward) = (self.block(step, current.clone())?, self.onward(step, &current));
            let work = || block.map(|block| queries.attend(&block, &mut partials));
            let ([next, _], attended) = self.ring.exchange_during([onward, None], &device, work)?;
            (current, failure) = (next.unwrap_or(current), failure.or(attended.err()));
        }
        // The rank whose block could not be read has not seen that itself.
        match circulate(&self.ring, failure)?.into_iter().flatten().next() {
            Some(cause) => Err(cause.into()),
            None => Ok(Attended::from(partials)),
        }
    }

    /// Returns the gradients of query, key and value.
    pub(super) fn backward(
        self,
        attended: Attended,
        gradient: Tensor<4>,
    ) -> CommResult<[Tensor<4>; 3]> {
        let (mut queries, device) =
            (self.queries().reverse(attended, widened(gradient)), self.query.device());
        // `trailing` is the gradient of the block before, summed over the ranks that it has passed.
        let (mut current, mut trailing, mut failure) = (Ok(self.own.clone()), None, None);
        for step in 0..self.ring.size() {
            let (block, onward) = (self.block(step, current.clone())?, self.onward(step, &current));
            let work = || block.map(|block| queries.attend(&block));
            let ([next, earlier], own) =
                self.ring.exchange_during([onward, trailing], &device, work)?;
            let earlier = earlier.map(|earlier| {
                let earlier = self.checked(step, earlier).and_then(|it| Ok(it?));
                // After a failure this rank still passes something on, or the others would wait for it.
                earlier.map_err(|error| TensorError::new(failure.get_or_insert(error)))
            });
            trailing = earlier.into_iter().chain([own]).reduce(|earlier, own| Ok(earlier? + own?));
            current = next.unwrap_or(current);
        }
        let ([home, _], ()) = self.ring.exchange_during([trailing, None], &device, || ())?;
        failure.map_or(Ok(()), Err)?;
        let (dtype, width) = (self.query.dtype(), self.query.dims()[3]);
        let home = self.checked(0, home.ok_or_else(|| self.ring.out_of_step())?)??.cast(dtype);
        let [key, value] = [home.clone().slice_dim(3, ..width), home.slice_dim(3, width..)];
        Ok([queries.finish().cast(dtype), key, value])
    }

    fn queries(&self) -> Queries {
        Queries::new(widened(self.query.clone()), self.tile)
    }

    /// What goes to the next rank in `step`.
    fn onward(&self, step: usize, current: &Message) -> Option<Message> {
        (step + 1 < self.ring.size()).then(|| current.clone())
    }

    fn block(&self, step: usize, message: Message) -> CommResult<Result<Block, TensorError>> {
        let sight = match self.is_causal {
            false => Sight::All,
            true if self.ring.source(step) <= self.ring.rank() => Sight::UpToOwnIndex,
            true => Sight::BelowOwnIndex,
        };
        let block = |both| {
            let places = (self.ring.source(step), self.ring.size());
            Block::new(widened(both), self.query.dims(), self.tile, sight).starting_at(
                self.starts.as_ref(),
                self.tile,
                places,
            )
        };
        Ok(self.checked(step, message)?.map(block))
    }

    /// Refuses what cannot be the block of `step`, or its gradient.
    fn checked(&self, step: usize, message: Message) -> CommResult<Message> {
        let mut shape = self.own.dims();
        shape[2] = self.key_counts[self.ring.source(step)];
        let fits = message.iter().all(|tensor| tensor.dims() == shape);
        if fits { Ok(message) } else { Err(self.ring.out_of_step()) }
    }
}
