//! Attention in tiles on one rank, which keeps no scores for backward.

use burn::tensor::{Int, Tensor};
use burnring_core::CommResult;

use super::signature::Signature;
use super::tiles::{Attended, Block, DEFAULT_TILE, Queries, Sight};
use crate::autograd;
use crate::floats::widened;
use crate::parallel::invalid;

/// As a ring of one rank, which may thus be elastic.
pub(crate) fn attend_in_tiles(
    inputs: [Tensor<4>; 3],
    is_causal: bool,
    starts: Option<Tensor<2, Int>>,
) -> CommResult<Tensor<4>> {
    Signature::of(&inputs, is_causal, DEFAULT_TILE)
        .map_err(|refusal| invalid(refusal).context("attention"))?;
    let [query, key, value] = inputs.clone().map(Tensor::without_autodiff);
    let (dtype, width, starts) =
        (query.dtype(), query.dims()[3], starts.map(Tensor::without_autodiff));
    let in_tiles = move || {
        let sight = if is_causal { Sight::UpToOwnIndex } else { Sight::All };
        let block = Block::new(
            widened(Tensor::cat(vec![key.clone(), value.clone()], 3)),
            width,
            DEFAULT_TILE,
            sight,
        );
        (
            Queries::new(widened(query.clone()), DEFAULT_TILE),
            block.starting_at(starts.as_ref(), DEFAULT_TILE, (0, 1)),
        )
    };
    let (queries, block) = in_tiles();
    let mut partials = queries.begin();
    queries.attend(&block, &mut partials);
    let attended = Attended::from(partials);
    let output = attended.output.clone().cast(dtype);
    Ok(autograd::operation(inputs.map(Tensor::into_dispatch).to_vec(), output, move |gradient| {
        let Some(gradient) = gradient else { return Ok(vec![None; 3]) };
        let (queries, block) = in_tiles();
        let mut queries = queries.reverse(attended, widened(gradient));
        let both = queries.attend(&block);
        let all =
            [queries.finish(), both.clone().slice_dim(3, ..width), both.slice_dim(3, width..)];
        Ok(all.map(|gradient| Some(gradient.cast(dtype).into_dispatch())).to_vec())
    }))
}
