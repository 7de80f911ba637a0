//! Puts a block's gathered weights in its module, and runs a block that keeps them until backward.

use burn::Tensor;
use burn::backend::DispatchTensor;
use burn::module::Module;
use burn::tensor::Shape;
use burnring_core::{CommError, CommResult, ErrorKind};

use super::shards::{Block, Layout};
use super::{Inputs, session};
use crate::autograd::{function, pass};
use crate::floats::{TensorMeta, bare, floats, is_tracked, map_floats, untracked};

/// Calls `run` once, in Burn's own graph, on `module` with the whole weights of its shards, which are `block`.
///
/// The weights are the outputs of one operation, whose backward step sums their gradients. The inputs pass
/// through it too, so that it runs as soon as backward has left the block.
#[track_caller]
pub(super) fn forward<M: Module, I: Inputs, O>(
    module: &M,
    block: &Block,
    inputs: I,
    run: impl FnOnce(&M, I) -> CommResult<O>,
) -> CommResult<O> {
    let number = number_in_step(block)?;
    let whole = filled(module.clone(), &block.layout, session::gather(block, false)?, false);
    let Some(number) = number.filter(|_| block.is_trained()) else { return run(&whole, inputs) };

    let mut parents = Vec::new();
    inputs.clone().map_floats(&mut |input| {
        parents.extend(is_tracked(&input).then(|| input.clone()));
        input
    });
    let (count, shards) = (parents.len(), floats(module));
    let is_trained = Vec::from_iter(shards.iter().map(|shard| TensorMeta::of(shard).requires_grad));
    let trained = |all: Vec<DispatchTensor>| {
        all.into_iter().zip(&is_trained).filter_map(|(it, is)| is.then_some(it))
    };
    let values = parents.iter().cloned().map(untracked).chain(trained(floats(&whole))).collect();
    // One trained shard makes the operation tracked. The gradients of shards take another way.
    parents.extend(trained(shards).next());
    let backward = move |mut gradients: Vec<Option<DispatchTensor>>| {
        let of_weights = Vec::from_iter(gradients.drain(count..).map(|it| it.map(bare)));
        let is_needed = of_weights.iter().any(Option::is_some) || session::is_backward_collective();
        // A backward pass within the loss adds nothing to the step.
        if is_needed && !pass::is_in_forward() {
            session::sum(number, of_weights)?;
        }
        gradients.push(None);
        Ok(gradients)
    };
    let mut tracked = function(parents, values, backward).into_iter();
    let mut next = |own, is_replaced| match is_replaced {
        true => tracked.next().expect("one for each value"),
        false => own,
    };
    let inputs = inputs.map_floats(&mut |input| next(input.clone(), is_tracked(&input)));
    run(&map_floats(whole, |position, own| next(own, is_trained[position])), inputs)
}

/// The number of `block` in the current session, which a trained block must have.
pub(super) fn number_in_step(block: &Block) -> CommResult<Option<usize>> {
    match session::number_of(block) {
        None if block.is_trained() => Err(refusal(
            "a block learns only as a part of a trainer's model, in that trainer's step. To evaluate \
             it, call `valid()` on the model first. To pass gradients through it, call `no_grad()`",
        )),
        number => Ok(number),
    }
}

/// Puts flat `weights` in place of the shards of `module`. They require a gradient as the shards
/// do if `may_learn`, and else never.
pub(super) fn filled<M: Module>(
    module: M,
    layout: &Layout,
    weights: Vec<Tensor<1>>,
    may_learn: bool,
) -> M {
    let mut weights = weights.into_iter();
    map_floats(module, |position, own| {
        let Some(Some(cut)) = layout.cuts.get(position) else { return own };
        let TensorMeta { autodiff, requires_grad, .. } = TensorMeta::of(&own);
        let (shape, requires_grad) =
            (Shape::from(cut.region.whole().to_vec()), requires_grad && may_learn);
        TensorMeta { shape, autodiff, requires_grad }
            .on(weights.next().expect("one for each shard"))
    })
}

pub(super) fn refusal(message: &str) -> CommError {
    CommError::new(ErrorKind::InvalidCall, message)
}
