//! Runs a block as one operation of Burn's graph, which keeps only its inputs.
//!
//! Forward is not tracked. Backward repeats it on leaves of its own, which a sharded block gathers again,
//! and runs a nested backward. The inner graph shares no node with the outer, whose lock is held.

use std::cell::Cell;
use std::panic::Location;

use burn::Tensor;
use burn::backend::{DispatchAutodiffContext, DispatchTensor, TensorMetadata};
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{DType, Device, Shape, Slice};
use burnring_core::{CommError, CommResult, device_memory_for};

use super::gathered::{filled, number_in_step, refusal};
use super::shards::Block;
use super::{Inputs, session};
use crate::autograd::pass::{self, Pass};
use crate::autograd::{function, gradients_of};
use crate::checks::Check;
use crate::flat::joined;
use crate::floats::{TensorMeta, bare, flattened, floats, is_tracked, map_floats, untracked};
use crate::random::next_seed;
use crate::unwinding::try_forward;

/// How many values of an output are kept, to see that backward repeats it.
const SAMPLE_LEN: usize = 1024;

thread_local!(static IS_WITHIN_BLOCK: Cell<bool> = const { Cell::new(false) });

/// Returns what `run` makes of `module` and `inputs`, and keeps none of its activations: backward runs it
/// again, with the same random numbers. That is activation checkpointing, and costs one more forward pass.
///
/// Every tensor that needs a gradient must be a weight of `module` or among `inputs`, and no other thread may
/// draw from the device's generator. Running statistics are updated once. Within another such call, it only
/// calls `run`.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # let device = Device::default().autodiff();
/// # let (layer, hidden) = (LinearConfig::new(4, 4).init(&device), Tensor::<2>::ones([2, 4], &device));
/// let hidden = burnring_train::sharding::recompute(&layer, hidden, |layer, hidden| layer.forward(hidden).tanh())?;
/// # burnring_core::CommResult::Ok(())
/// ```
///
/// # Errors
///
/// If `run` uses another tracked tensor, or `module` has a sharded block, which recomputes itself. If the second
/// run gives another result, backward has the error.
#[track_caller]
#[doc(alias = "checkpoint", alias = "activation_checkpointing", alias = "gradient_checkpointing")]
pub fn recompute<M: Module + 'static, I: Inputs, O: Inputs>(
    module: &M,
    inputs: I,
    run: impl Fn(&M, I) -> O + Send + 'static,
) -> CommResult<O> {
    let _line = crate::user_line::here().enter();
    let at_caller = at("recomputed", Location::caller());
    if !Block::all_in(module).is_empty() {
        return Err(at_caller(refusal("it has a sharded block, which recomputes itself")));
    }
    let has_backward = floats(module).iter().chain(&differentiable(&inputs)).any(is_tracked);
    if IS_WITHIN_BLOCK.get() || !has_backward {
        return Ok(run(module, inputs));
    }
    let whole = map_floats(module.clone(), |_, own| untracked(own));
    let run = move |module: &M, inputs| Ok(run(module, inputs));
    as_one_operation(module, &whole, Weights::Whole, inputs, run).map_err(at_caller)
}

/// Calls `run` on `module` with the whole weights of its shards, which are `block`.
#[track_caller]
pub(super) fn forward<M: Module + 'static, I: Inputs, O: Inputs>(
    module: &M,
    block: Block,
    inputs: I,
    run: impl Fn(&M, I) -> CommResult<O> + Send + 'static,
) -> CommResult<O> {
    let number = number_in_step(&block)?;
    let has_backward = block.is_trained() || differentiable(&inputs).iter().any(is_tracked);
    if has_backward && number.is_none() {
        // No session lends this rank's rows to the others, so it must run backward itself.
        pass::communicates_on(&block.layout.group);
    }
    let whole =
        filled(module.clone(), &block.layout, session::gather(&block, has_backward)?, false);
    match has_backward {
        true => as_one_operation(module, &whole, Weights::Sharded(block, number), inputs, run),
        false => run(&whole, inputs),
    }
}

/// Names the program's call in an error.
pub(super) fn at(
    kind: &'static str,
    call: &'static Location<'static>,
) -> impl Fn(CommError) -> CommError + Copy {
    move |error| error.context(format_args!("the {kind} block at {call}"))
}

/// Where backward finds the weights.
enum Weights {
    /// In the module, whose graph takes their gradients.
    Whole,
    /// On all ranks. The number is the block's in the session, unless it is no part of the trainer's model.
    Sharded(Block, Option<usize>),
}

/// `whole` is `module` with whole weights, none of which is tracked.
#[track_caller]
fn as_one_operation<M: Module + 'static, I: Inputs, O: Inputs>(
    module: &M,
    whole: &M,
    weights: Weights,
    inputs: I,
    run: impl Fn(&M, I) -> CommResult<O> + Send + 'static,
) -> CommResult<O> {
    let as_leaf =
        |own: &DispatchTensor| TensorMeta { requires_grad: is_tracked(own), ..TensorMeta::of(own) };
    let (mut parents, mut input_metas) = (Vec::new(), Vec::new());
    let inputs = inputs.map_floats(&mut |input| {
        input_metas.push(as_leaf(&input));
        parents.extend(is_tracked(&input).then(|| input.clone()));
        untracked(input)
    });
    let own = floats(module);
    // One trained shard makes the operation tracked. The gradients of shards take another way.
    let parents_among_weights = if let Weights::Whole = weights { usize::MAX } else { 1 };
    parents.extend(own.iter().filter(|it| is_tracked(it)).take(parents_among_weights).cloned());
    let device =
        bare(own.iter().find(|it| it.dtype().is_float()).unwrap_or(&parents[0]).clone()).device();
    let replay = Replay {
        // This copy has running statistics of its own, so that the model's are updated only once.
        module: module.valid(),
        metas: own.iter().map(as_leaf).collect(),
        flags: Flags::of(module),
        weights,
        inputs: inputs.clone(),
        input_metas,
        seed: next_seed(&device)?,
        device,
        call: Location::caller(),
    };
    let run = move |module: &M, inputs| {
        let outer = IS_WITHIN_BLOCK.replace(true);
        let output = try_forward(|| run(module, inputs)).flatten();
        IS_WITHIN_BLOCK.set(outer);
        output
    };
    replay.device.seed(replay.seed);
    let (output, has_communicated) = pass::watching(|| run(whole, inputs));
    let output = output?;
    let values = differentiable(&output);
    if values.iter().any(is_tracked) {
        return Err(refusal(
            "its closure uses a tensor that needs a gradient. Pass it as one of the inputs",
        ));
    }
    let (count, samples) = (parents.len(), samples_of(&values));
    let backward = move |of_outputs: Vec<Option<DispatchTensor>>| {
        let is_needed_by_others = match replay.weights {
            Weights::Whole => has_communicated,
            Weights::Sharded(_, None) => true,
            Weights::Sharded(..) => pass::is_in_forward() || session::is_backward_collective(),
        };
        let mut gradients = match of_outputs.iter().any(Option::is_some) || is_needed_by_others {
            true => replay.backward(of_outputs, samples, run)?,
            false => Vec::new(),
        };
        gradients.resize(count, None);
        Ok(gradients)
    };
    let mut tracked = function(parents, values, backward).into_iter();
    Ok(output.map_floats(&mut |own| match is_differentiable(&own) {
        true => tracked.next().expect("one for each value"),
        false => own,
    }))
}

/// What it takes to repeat forward exactly.
struct Replay<M, I> {
    module: M,
    /// Those of the module's floats in training.
    metas: Vec<TensorMeta>,
    flags: Flags,
    weights: Weights,
    inputs: I,
    input_metas: Vec<TensorMeta>,
    seed: u64,
    device: Device,
    call: &'static Location<'static>,
}

impl<M: Module, I: Inputs> Replay<M, I> {
    /// Returns the gradients of the tracked inputs, and then of whole weights. The session gets those of shards.
    fn backward<O: Inputs>(
        mut self,
        of_outputs: Vec<Option<DispatchTensor>>,
        samples: Vec<Tensor<1>>,
        run: impl Fn(&M, I) -> CommResult<O>,
    ) -> CommResult<Vec<Option<DispatchTensor>>> {
        let kind = if let Weights::Whole = self.weights { "recomputed" } else { "sharded" };
        let at_caller = at(kind, self.call);
        // `train` does not know how the original was checkpointed, or if it was in training.
        let module = self.module.train().map(&mut self.flags);
        let module = map_floats(module, |position, own| match own.dtype().is_float() {
            true => self.metas[position].clone().on(bare(own)),
            false => own,
        });
        let (module, learner) = match &self.weights {
            Weights::Whole => (module, None),
            Weights::Sharded(block, number) => {
                let weights =
                    number.map_or_else(|| session::gather(block, true), session::gather_again);
                // A backward pass within the loss adds nothing to the step.
                let learner = number.filter(|_| !pass::is_in_forward());
                (
                    filled(module, &block.layout, weights.map_err(at_caller)?, learner.is_some()),
                    learner,
                )
            }
        };
        let mut leaves = floats(&module);
        leaves.retain(|weight| TensorMeta::of(weight).requires_grad);
        let weights = leaves.len();
        let mut metas = self.input_metas.into_iter();
        let inputs = self.inputs.map_floats(&mut |input| {
            let meta = metas.next().expect("one for each input");
            if !meta.requires_grad {
                return input;
            }
            leaves.push_mut(meta.on(bare(input))).clone()
        });
        leaves.rotate_left(weights);
        let shapes: Vec<_> = leaves.iter().map(TensorMetadata::shape).collect();

        // What is drawn later must not repeat what followed the block in forward.
        let (mut pass, later_seed) = (Pass::default(), next_seed(&self.device)?);
        self.device.seed(self.seed);
        let output = pass.forward(|| run(&module, inputs));
        self.device.seed(later_seed);
        let values = differentiable(&output.map_err(at_caller)?);
        check_repeated(samples, &values, at_caller)?;
        let product = |(value, gradient): (DispatchTensor, Option<DispatchTensor>)| {
            let (meta, gradient) = (TensorMeta::of(&value), bare(gradient?));
            let gradient =
                TensorMeta { requires_grad: false, shape: gradient.shape(), ..meta }.on(gradient);
            Some((flattened(value) * Tensor::from_dispatch(gradient)).sum())
        };
        let products = values.into_iter().zip(of_outputs).filter_map(product).collect();
        let root = joined(products).map_or_else(|| Tensor::zeros([1], &self.device), Tensor::sum);
        let mut gradients = gradients_of(pass.seal(root), leaves, &[], |_, _| {});
        drop(module);
        pass.check().map_err(at_caller)?;

        if let Some(number) = learner.filter(|_| weights > 0) {
            session::sum(number, gradients.split_off(shapes.len() - weights)).map_err(at_caller)?;
        }
        let shaped = |(gradient, shape): (Option<Tensor<1>>, Shape)| {
            gradient.map(|gradient| TensorMeta::plain(shape).on(gradient))
        };
        Ok(gradients.into_iter().zip(shapes).map(shaped).collect())
    }
}

/// The switches of a module's dropout and the like, in visiting order.
struct Flags(std::collections::VecDeque<Param<Flag>>);

impl Flags {
    fn of(module: &impl Module) -> Self {
        let mut flags = Self(Default::default());
        module.visit(&mut flags);
        flags
    }
}

impl ModuleVisitor for Flags {
    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.0.push_back(flag.clone());
    }
}

impl ModuleMapper for Flags {
    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.0.pop_front().unwrap_or(flag)
    }
}

/// The tensors in `output` that a gradient can come back through.
fn differentiable(output: &impl Inputs) -> Vec<DispatchTensor> {
    let mut values = Vec::new();
    output.clone().map_floats(&mut |value| {
        values.extend(is_differentiable(&value).then(|| value.clone()));
        value
    });
    values
}

fn is_differentiable(tensor: &DispatchTensor) -> bool {
    tensor.dtype().is_float() && matches!(tensor.autodiff, DispatchAutodiffContext::Enabled(_))
}

/// Values from all over each output.
fn samples_of(outputs: &[DispatchTensor]) -> Vec<Tensor<1>> {
    let sample = |output: &DispatchTensor| {
        // An odd step does not keep to a few columns of the usual widths.
        let step = (output.shape().num_elements().div_ceil(SAMPLE_LEN) | 1) as isize;
        // The product is a copy, where a slice may keep the whole output alive.
        bare(output.clone()).slice(Slice::new(0, None, step)).cast(DType::F32) * 1.0
    };
    outputs.iter().filter(|output| output.shape().num_elements() > 0).map(sample).collect()
}

/// Allows for rounding, which is coarse in half floats and in the kernels that a GPU may switch to.
fn check_repeated(
    firsts: Vec<Tensor<1>>,
    outputs: &[DispatchTensor],
    at_caller: impl Fn(CommError) -> CommError + Copy + 'static,
) -> CommResult<()> {
    const CHANGED: &str = "it computed something else when backward repeated it. Its closure must depend \
                           only on its inputs, and no other thread, such as a loader's, may use the \
                           device's random numbers meanwhile";
    let seconds = samples_of(outputs);
    if !firsts.iter().map(Tensor::dims).eq(seconds.iter().map(Tensor::dims)) {
        return Err(at_caller(refusal(CHANGED)));
    }
    let has_halves = outputs.iter().any(|output| output.dtype().size() < 4);
    firsts.into_iter().zip(seconds).try_for_each(|(first, second)| {
        let is_coarse = has_halves || device_memory_for(&first.device()).is_some();
        let limit = first.clone().abs().sum() / if is_coarse { 64.0 } else { 1024.0 };
        let has_changed = (first - second).abs().sum().greater(limit);
        Check::none_of(has_changed, move || Ok(at_caller(refusal(CHANGED)))).require()
    })
}
