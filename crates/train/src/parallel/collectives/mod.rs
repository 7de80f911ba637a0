//! Collectives that Burn can differentiate. Each pairs a move of plain tensors with its adjoint.

mod inputs;
mod moves;

use burn::Tensor;
use burnring_core::{CommResult, ReduceOp};
use burnring_group::ProcessGroup;
use burnring_ir::{Handle, TensorError};

use crate::autograd::{self, pass};
use inputs::{Call, Inputs};
use moves::{even_sizes, gathered, part_of, scattered_sum, transposed};

/// What the ranks do with a result that all of them get, which decides its gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Losses {
    /// Each rank goes its own way with it. Gradients are those of the sum of the ranks' losses, as
    /// in data and sequence parallelism.
    Summed,
    /// All ranks compute the same loss from it. Gradients are those of that one loss, as in tensor
    /// parallelism, and backward does not communicate.
    Repeated,
}

/// Gives every rank the sum of all ranks' `tensor`.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::{Losses, all_reduce};
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// # let features = Tensor::<2>::ones([4, 3], &Device::default());
/// let mean = all_reduce(&group, features.mean_dim(0), Losses::Summed)? / group.world_size() as f64;
/// # burnring_core::CommResult::Ok(())
/// ```
#[track_caller]
pub fn all_reduce<const D: usize>(
    group: &ProcessGroup,
    tensor: Tensor<D>,
    losses: Losses,
) -> CommResult<Tensor<D>> {
    let _line = crate::user_line::here().enter();
    let arguments = format!(", for {losses:?} losses");
    let call = Call { name: "parallel::all_reduce", arguments, ..Call::default() };
    let inputs = Inputs::exchange(group, &tensor, call)?;
    let sum = sum_of_shares(group, Ok(inputs.admit(tensor)))?;
    Ok(if losses == Losses::Summed { shared_input(group, sum) } else { sum })
}

/// Gives every rank all ranks' `tensor`, joined along `dim`, in which they may differ.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::{Losses, all_gather};
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// # let own_words = Tensor::<3>::ones([1, 4, 3], &Device::default());
/// let logits = all_gather(&group, own_words, 2, Losses::Repeated)?;
/// # burnring_core::CommResult::Ok(())
/// ```
#[track_caller]
pub fn all_gather<const D: usize>(
    group: &ProcessGroup,
    tensor: Tensor<D>,
    dim: usize,
    losses: Losses,
) -> CommResult<Tensor<D>> {
    let _line = crate::user_line::here().enter();
    let arguments = format!(", along {dim}, for {losses:?} losses");
    let call = Call {
        name: "parallel::all_gather",
        arguments,
        dims: &[dim],
        free: &[dim],
        ..Call::default()
    };
    let inputs = Inputs::exchange(group, &tensor, call)?;
    let (sizes, rank) = (inputs.lens(dim), group.rank());
    let whole = gathered(group, plain(&tensor), dim, &sizes)?;
    let tensor = inputs.admit(tensor);
    Ok(match losses {
        Losses::Summed => collective(group, tensor, whole, move |group, gradient| {
            scattered_sum(group, gradient, dim, &sizes)
        }),
        Losses::Repeated => {
            autograd::unary(tensor, whole, move |gradient| Ok(part_of(gradient, dim, &sizes, rank)))
        }
    })
}

/// Gives each rank its share along `dim` of the sum of all ranks' `tensor`. The first
/// `len % world_size` ranks get one more than the others.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::reduce_scatter;
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// # let partial_sums = Tensor::<3>::ones([1, 4, 3], &Device::default());
/// let own_tokens = reduce_scatter(&group, partial_sums, 1)?;
/// # burnring_core::CommResult::Ok(())
/// ```
#[track_caller]
pub fn reduce_scatter<const D: usize>(
    group: &ProcessGroup,
    tensor: Tensor<D>,
    dim: usize,
) -> CommResult<Tensor<D>> {
    let _line = crate::user_line::here().enter();
    let arguments = format!(", along {dim}");
    let call =
        Call { name: "parallel::reduce_scatter", arguments, dims: &[dim], ..Call::default() };
    let inputs = Inputs::exchange(group, &tensor, call)?;
    let sizes = even_sizes(tensor.dims()[dim], group.world_size());
    let share = scattered_sum(group, plain(&tensor), dim, &sizes)?;
    let backward = move |group: &_, gradient| gathered(group, gradient, dim, &sizes);
    Ok(collective(group, inputs.admit(tensor), share, backward))
}

/// Splits `tensor` along `split_dim` as [`reduce_scatter`] would, sends part `r` to rank `r`, and
/// joins what arrives along `join_dim`, in which the ranks' tensors may differ.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::all_to_all;
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// # let own_tokens = Tensor::<4>::ones([1, 4, 3, 2], &Device::default());
/// // From all heads of some tokens to some heads of all tokens.
/// let own_heads = all_to_all(&group, own_tokens, 1, 2)?;
/// # burnring_core::CommResult::Ok(())
/// ```
#[track_caller]
pub fn all_to_all<const D: usize>(
    group: &ProcessGroup,
    tensor: Tensor<D>,
    split_dim: usize,
    join_dim: usize,
) -> CommResult<Tensor<D>> {
    let _line = crate::user_line::here().enter();
    let arguments = format!(", from dimension {split_dim} to {join_dim}");
    let call = Call {
        name: "parallel::all_to_all",
        arguments,
        dims: &[split_dim, join_dim],
        free: &[join_dim],
        ..Call::default()
    };
    let inputs = Inputs::exchange(group, &tensor, call)?;
    let sent = even_sizes(tensor.dims()[split_dim], group.world_size());
    let arriving = |len| match split_dim == join_dim {
        true => even_sizes(len, group.world_size())[group.rank()],
        false => len,
    };
    let received = inputs.lens(join_dim).into_iter().map(arriving).collect();
    exchange(group, inputs.admit(tensor), (split_dim, sent), (join_dim, received))
}

/// Sends rank `r` the next `sizes[r]` slices of `tensor` along `dim`, which may be none. Returns
/// what arrives, joined along `dim`, and how much came from each rank.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::all_to_all_sized;
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// # let (tokens, for_each_expert) = (Tensor::<2>::ones([4, 3], &Device::default()), [4]);
/// let (arrived, sizes) = all_to_all_sized(&group, tokens, 0, &for_each_expert)?;
/// let (answers, _) = all_to_all_sized(&group, arrived.tanh(), 0, &sizes)?;
/// # burnring_core::CommResult::Ok(())
/// ```
#[track_caller]
pub fn all_to_all_sized<const D: usize>(
    group: &ProcessGroup,
    tensor: Tensor<D>,
    dim: usize,
    sizes: &[usize],
) -> CommResult<(Tensor<D>, Vec<usize>)> {
    let _line = crate::user_line::here().enter();
    let arguments = format!(", along {dim}");
    let call =
        Call { name: "parallel::all_to_all_sized", arguments, dims: &[dim], free: &[dim], sizes };
    let inputs = Inputs::exchange(group, &tensor, call)?;
    let received = inputs.sizes_for(group.rank(), dim)?;
    let (sent, joined) = ((dim, sizes.to_vec()), (dim, received.clone()));
    Ok((exchange(group, inputs.admit(tensor), sent, joined)?, received))
}

/// Sends `tensor` to the rank `steps` further round the ring, and returns the tensor of the rank
/// `steps` before. Their shapes may differ.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::ring_shift;
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// # let last_rows = Tensor::<2>::ones([1, 3], &Device::default());
/// let halo = ring_shift(&group, last_rows, 1)?;
/// # burnring_core::CommResult::Ok(())
/// ```
#[track_caller]
pub fn ring_shift<const D: usize>(
    group: &ProcessGroup,
    tensor: Tensor<D>,
    steps: isize,
) -> CommResult<Tensor<D>> {
    let _line = crate::user_line::here().enter();
    let arguments = format!(", by {steps}");
    let call = Call {
        name: "parallel::ring_shift",
        arguments,
        free: &Vec::from_iter(0..D),
        ..Call::default()
    };
    let inputs = Inputs::exchange(group, &tensor, call)?;
    let ranks = group.world_size();
    let steps = steps.rem_euclid(ranks as isize) as usize;
    let [to, from] = [steps, ranks - steps].map(|steps| (group.rank() + steps) % ranks);
    let own = tensor.dims();
    let arrived = moves::passed(group, plain(&tensor), to, from, inputs.shape_on(from))?;
    let backward = move |group: &_, gradient| moves::passed(group, gradient, from, to, own);
    Ok(collective(group, inputs.admit(tensor), arrived, backward))
}

/// Returns `tensor`, which all ranks hold alike, for work that differs by rank. Backward sums its
/// gradients, so that each rank has the whole gradient of a [repeated](Losses::Repeated) loss.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::{Losses, all_reduce, fan_out};
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// # let input = Tensor::<2>::ones([4, 3], &Device::default());
/// # let own_expert = |input: Tensor<2>| input.tanh();
/// let output = all_reduce(&group, own_expert(fan_out(&group, input)?), Losses::Repeated)?;
/// # burnring_core::CommResult::Ok(())
/// ```
#[track_caller]
pub fn fan_out<const D: usize>(group: &ProcessGroup, tensor: Tensor<D>) -> CommResult<Tensor<D>> {
    let _line = crate::user_line::here().enter();
    let call = Call { name: "parallel::fan_out", ..Call::default() };
    let inputs = Inputs::exchange(group, &tensor, call)?;
    Ok(shared_input(group, inputs.admit(tensor)))
}

/// Like [`fan_out`], but keeps only this rank's share along `dim`, as [`reduce_scatter`] deals them.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::split;
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// # let features = Tensor::<2>::ones([4, 3], &Device::default());
/// let own_features = split(&group, features, 1)?;
/// # burnring_core::CommResult::Ok(())
/// ```
#[track_caller]
pub fn split<const D: usize>(
    group: &ProcessGroup,
    tensor: Tensor<D>,
    dim: usize,
) -> CommResult<Tensor<D>> {
    let _line = crate::user_line::here().enter();
    let arguments = format!(", along {dim}");
    let call = Call { name: "parallel::split", arguments, dims: &[dim], ..Call::default() };
    let inputs = Inputs::exchange(group, &tensor, call)?;
    let sizes = even_sizes(tensor.dims()[dim], group.world_size());
    let share = part_of(plain(&tensor), dim, &sizes, group.rank());
    let backward = move |group: &_, gradient| gathered(group, gradient, dim, &sizes);
    Ok(collective(group, inputs.admit(tensor), share, backward))
}

/// [`fan_out`] with no check of the call, for layers whose ranks agree by construction.
pub(crate) fn shared_input<const D: usize>(group: &ProcessGroup, tensor: Tensor<D>) -> Tensor<D> {
    pass::communicates_on(group);
    let same = plain(&tensor);
    collective(group, tensor, same, |group, gradient| group.all_reduce(gradient, ReduceOp::Sum))
}

/// [`all_reduce`] for a repeated loss, with no check of the call. A rank that failed to compute its `share`
/// tells the others, which may be waiting for the sum.
#[track_caller]
pub(super) fn sum_of_shares<const D: usize>(
    group: &ProcessGroup,
    share: CommResult<Tensor<D>>,
) -> CommResult<Tensor<D>> {
    pass::communicates_on(group);
    let own = match &share {
        Ok(tensor) => Handle::Existing(plain(tensor)),
        Err(error) => Handle::Errored(TensorError::new(error)),
    };
    let sum = group.all_reduce(own, ReduceOp::Sum);
    let (tensor, sum) = (share?, sum?.into_result()?);
    Ok(autograd::unary(tensor, sum, Ok))
}

/// `sent` and `received` are each a dimension and its size for each rank.
fn exchange<const D: usize>(
    group: &ProcessGroup,
    tensor: Tensor<D>,
    sent: (usize, Vec<usize>),
    received: (usize, Vec<usize>),
) -> CommResult<Tensor<D>> {
    let arrived = transposed(group, plain(&tensor), &sent, &received)?;
    let backward = move |group: &_, gradient| transposed(group, gradient, &received, &sent);
    Ok(collective(group, tensor, arrived, backward))
}

/// Returns `output` as a function of `input`, with a `backward` that communicates. That is left out
/// if no rank's loss uses its output. Otherwise a rank whose loss does not takes part with zeros.
fn collective<const D: usize>(
    group: &ProcessGroup,
    input: Tensor<D>,
    output: Tensor<D>,
    backward: impl FnOnce(&ProcessGroup, Tensor<D>) -> CommResult<Tensor<D>> + Send + 'static,
) -> Tensor<D> {
    let (group, zeros) = (group.clone(), autograd::zeros_for(&output));
    autograd::operation(vec![input.into_dispatch()], output, move |gradient| {
        if group.all_reduce(vec![u8::from(gradient.is_some())], ReduceOp::Max)? == [0] {
            return Ok(vec![None]);
        }
        Ok(vec![Some(backward(&group, gradient.unwrap_or_else(zeros))?.into_dispatch())])
    })
}

fn plain<const D: usize>(tensor: &Tensor<D>) -> Tensor<D> {
    tensor.clone().without_autodiff()
}
