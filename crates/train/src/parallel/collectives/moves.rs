//! Collectives on plain tensors along any dimension, with sizes that all ranks already know.
//!
//! Tensors travel flat. Many of Burn's operations refuse an empty tensor, so none is given one.

use burn::Tensor;
use burnring_core::{CommResult, Rank, ReduceOp};
use burnring_group::ProcessGroup;

use crate::parallel::shares::share;

/// Joins the ranks' tensors, which have `sizes` along `dim`.
pub(super) fn gathered<const D: usize>(
    group: &ProcessGroup,
    own: Tensor<D>,
    dim: usize,
    sizes: &[usize],
) -> CommResult<Tensor<D>> {
    let shape = own.dims();
    Ok(joined(group.all_gather(flat(own))?, shape, dim, sizes))
}

/// Sums the ranks' tensors, and gives each rank its part of `sizes` along `dim`.
pub(super) fn scattered_sum<const D: usize>(
    group: &ProcessGroup,
    whole: Tensor<D>,
    dim: usize,
    sizes: &[usize],
) -> CommResult<Tensor<D>> {
    let shape = with_len(whole.dims(), dim, sizes[group.rank()]);
    if !is_empty(&whole) && sizes == even_sizes(whole.dims()[dim], sizes.len()) {
        let rows = group.reduce_scatter(whole.swap_dims(0, dim), ReduceOp::Sum)?;
        return Ok(if is_empty(&rows) {
            shaped(flat(rows), shape)
        } else {
            rows.swap_dims(0, dim)
        });
    }
    let mut terms = group.all_to_all(parts(whole, dim, sizes))?;
    let first = terms.remove(0);
    let sum = terms.into_iter().filter(|term| !is_empty(term)).fold(first, Tensor::add);
    Ok(shaped(sum, shape))
}

/// Deals out `own` by `sent`, and joins what arrives by `received`. Each is a dimension and its size
/// for each rank.
pub(super) fn transposed<const D: usize>(
    group: &ProcessGroup,
    own: Tensor<D>,
    (split_dim, sent): &(usize, Vec<usize>),
    (join_dim, received): &(usize, Vec<usize>),
) -> CommResult<Tensor<D>> {
    let kept = with_len(own.dims(), *split_dim, sent[group.rank()]);
    let arrived = group.all_to_all(parts(own, *split_dim, sent))?;
    Ok(joined(arrived, kept, *join_dim, received))
}

/// Sends `own` to one rank, and receives a tensor of `shape` from another.
pub(super) fn passed<const D: usize>(
    group: &ProcessGroup,
    own: Tensor<D>,
    to: Rank,
    from: Rank,
    shape: [usize; D],
) -> CommResult<Tensor<D>> {
    // Unlike a message, a collective is checked against the other ranks' calls.
    let mut parts = vec![empty_like(&own, [0]); group.world_size()];
    parts[to] = flat(own);
    Ok(shaped(group.all_to_all(parts)?.swap_remove(from), shape))
}

/// Part `index` of `whole`, whose parts have `sizes` along `dim`.
pub(super) fn part_of<const D: usize>(
    whole: Tensor<D>,
    dim: usize,
    sizes: &[usize],
    index: usize,
) -> Tensor<D> {
    let start: usize = sizes[..index].iter().sum();
    whole.slice_dim(dim, start..start + sizes[index])
}

pub(super) fn even_sizes(len: usize, ranks: usize) -> Vec<usize> {
    (0..ranks).map(|rank| share(len, rank, ranks).len()).collect()
}

fn parts<const D: usize>(whole: Tensor<D>, dim: usize, sizes: &[usize]) -> Vec<Tensor<1>> {
    (0..sizes.len()).map(|index| flat(part_of(whole.clone(), dim, sizes, index))).collect()
}

/// Joins flat `parts` that have `shape`, but for their `sizes` along `dim`.
fn joined<const D: usize>(
    parts: Vec<Tensor<1>>,
    shape: [usize; D],
    dim: usize,
    sizes: &[usize],
) -> Tensor<D> {
    if parts.iter().all(is_empty) {
        return empty_like(&parts[0], with_len(shape, dim, sizes.iter().sum()));
    }
    let parts = parts.into_iter().zip(sizes);
    Tensor::cat(parts.map(|(part, &len)| shaped(part, with_len(shape, dim, len))).collect(), dim)
}

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    shaped(tensor, [len])
}

fn shaped<const D: usize, const E: usize>(tensor: Tensor<D>, shape: [usize; E]) -> Tensor<E> {
    if is_empty(&tensor) { empty_like(&tensor, shape) } else { tensor.reshape(shape) }
}

fn with_len<const D: usize>(mut shape: [usize; D], dim: usize, len: usize) -> [usize; D] {
    shape[dim] = len;
    shape
}

fn empty_like<const D: usize, const E: usize>(like: &Tensor<D>, shape: [usize; E]) -> Tensor<E> {
    Tensor::empty(shape, (&like.device(), like.dtype()))
}

fn is_empty<const D: usize>(tensor: &Tensor<D>) -> bool {
    tensor.dims().contains(&0)
}
