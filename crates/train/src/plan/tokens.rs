//! Divides a sequence among the `ring` ranks, each of which has every n-th token.

use burn::tensor::kind::Basic;
use burn::tensor::{Int, Slice, Tensor};

use super::Plan;
use super::config::Axis;
use crate::parallel::{Losses, all_gather, invalid};
use crate::unwinding::or_unwind;

impl Plan {
    /// This rank's tokens along `dim`, which under `ring` are every n-th. Take them of the inputs, their positions
    /// and the targets. The model's output and the loss are then for those.
    #[track_caller]
    pub fn own_tokens<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
    ) -> Tensor<D, K> {
        self.note_own_tokens();
        self.every_nth(tensor, dim)
    }

    #[track_caller]
    pub(super) fn every_nth<const D: usize, K: Basic>(
        &self,
        tensor: Tensor<D, K>,
        dim: usize,
    ) -> Tensor<D, K> {
        let Some(group) = self.along(Axis::Ring) else { return tensor };
        let (len, ranks) = (tensor.dims()[dim], group.world_size());
        let own = (len >= ranks).then(|| Slice::new(group.rank() as isize, None, ranks as isize));
        let few = || {
            invalid(format_args!("cannot divide {len} tokens among {ranks} ranks: each needs one"))
        };
        tensor.slice_dim(dim, or_unwind(own.ok_or_else(few)))
    }

    /// The inverse of [`own_tokens`](Self::own_tokens), such as for the logits of the last token. Every rank of a
    /// ring must call it.
    #[track_caller]
    pub fn all_tokens<const D: usize>(&self, own: Tensor<D>, dim: usize) -> Tensor<D> {
        let Some(group) = self.along(Axis::Ring) else { return own };
        let by_rank = or_unwind(all_gather(group, own, dim, Losses::Summed));
        let (len, ranks) = (by_rank.dims()[dim], group.world_size());
        let before = |rank: usize| rank * (len / ranks) + rank.min(len % ranks);
        let places = Vec::from_iter((0..len).map(|token| before(token % ranks) + token / ranks));
        let places = Tensor::<1, Int>::from_data(&places[..], &by_rank.device());
        by_rank.select(dim, places)
    }
}
