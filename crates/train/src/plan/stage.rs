//! Runs one stage's part of a forward function that was written for the whole model.
//!
//! The schedule calls that function, and [`Blocks`](super::Blocks) within it knows where the model is cut. So the
//! stage's input and output pass between the two beside the call.

use std::cell::Cell;

use burn::Tensor;
use burnring_core::CommResult;

use crate::autograd::pass;
use crate::parallel::invalid;
use crate::pipeline::Interleaved;
use crate::unwinding::try_forward;

/// The schedule does not know how many dimensions pass between stages, so it gets this many, the first of them 1.
const MAX_DIMS: usize = 6;

type Padded = Tensor<MAX_DIMS>;

thread_local!(static CURRENT: Cell<Option<Progress>> = const { Cell::new(None) });

enum Progress {
    Before {
        chunk: usize,
        input: Option<Padded>,
    },
    /// It has no output if the model has run to its end.
    After {
        output: Option<Padded>,
    },
}

/// Has `forward` run this stage's `chunk` on `input`. Returns the input of the next, or else the model's output.
pub(crate) fn run_stage<const E: usize>(
    chunk: usize,
    input: Option<Padded>,
    forward: impl FnOnce() -> Tensor<E>,
) -> CommResult<Padded> {
    CURRENT.set(Some(Progress::Before { chunk, input }));
    match (try_forward(forward), CURRENT.take()) {
        (Err(error), _) => Err(error),
        (Ok(of_model), Some(Progress::After { output })) => {
            output.map_or_else(|| padded(of_model), Ok)
        }
        _ => Err(invalid("in a pipeline, the model must call `Blocks::forward` in every pass")),
    }
}

pub(super) fn forward<const D: usize, const E: usize>(
    pipeline: &Interleaved,
    first: impl FnOnce() -> Tensor<D>,
    run_chunk: impl Fn(usize, Tensor<D>) -> Tensor<D>,
    last: impl FnOnce(Tensor<D>) -> Tensor<E>,
) -> CommResult<Tensor<E>> {
    let (chunk, input) = match CURRENT.take() {
        Some(Progress::Before { chunk, input }) => (chunk, input),
        None if !pass::is_in_forward() => return infer(pipeline, first, run_chunk, last),
        _ => {
            return Err(invalid(
                "a pipeline trains with `step_planned`, whose `forward` calls `Blocks::forward` once",
            ));
        }
    };
    let hidden = run_chunk(chunk, input.map_or_else(first, unpadded));
    let (result, output) = match pipeline.is_last() && chunk + 1 == pipeline.chunks {
        true => (last(hidden), None),
        false => (Tensor::zeros([1; E], (&hidden.device(), hidden.dtype())), Some(padded(hidden)?)),
    };
    CURRENT.set(Some(Progress::After { output }));
    Ok(result)
}

/// Runs all stages in turn, and gives each the result.
fn infer<const D: usize, const E: usize>(
    pipeline: &Interleaved,
    first: impl FnOnce() -> Tensor<D>,
    run_chunk: impl Fn(usize, Tensor<D>) -> Tensor<D>,
    last: impl FnOnce(Tensor<D>) -> Tensor<E>,
) -> CommResult<Tensor<E>> {
    let (mut first, mut own) = (Some(first), None);
    let (shape, dtype) = pipeline.forward(
        |chunk, input| {
            Ok(run_chunk(
                chunk,
                input.unwrap_or_else(|| first.take().expect("only one chunk has no input")()),
            ))
        },
        |hidden| {
            let result = own.insert(last(hidden).without_autodiff());
            Ok((result.dims().to_vec(), result.dtype()))
        },
    )?;
    pipeline.stages.of_last_stage(own, shape, dtype)
}

fn padded<const D: usize>(tensor: Tensor<D>) -> CommResult<Padded> {
    match D <= MAX_DIMS {
        true => Ok(tensor.unsqueeze()),
        false => Err(invalid(format_args!(
            "a stage's output has {D} dimensions, and may have {MAX_DIMS}"
        ))),
    }
}

pub(crate) fn unpadded<const D: usize>(tensor: Padded) -> Tensor<D> {
    let dims = tensor.dims();
    tensor.reshape::<D, [usize; D]>(std::array::from_fn(|dim| dims[MAX_DIMS - D + dim]))
}
