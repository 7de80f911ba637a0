//! Makes backward finish each layer's gradients before it turns to the layer below.
//!
//! Burn runs backward from the deepest operation to the shallowest. One whose only input is a
//! weight has depth 1, and so waits for the end of the pass, although its gradient has long been
//! known. `Linear` and the norms all start with such a reshape, so next to nothing of a transformer
//! could be sent early.
//!
//! Here each weight is read through an operation that changes nothing but its depth. That comes
//! from a second input, an *anchor*, and each weight that forward reads takes a deeper one than the
//! last. The weights stay the graph's leaves, so any backward pass finds their gradients as usual.

use std::collections::HashMap;
use std::sync::Arc;

use burn::Tensor;
use burn::module::{Module, Param, Reparameterization, Reparameterizer};
use burn::tensor::Device;
use burn_autodiff::NodeId;
use burn_autodiff::ops::NodeGuard;
use parking_lot::Mutex;

use super::backward::DEEPEST;
use super::node::{after, guard};
use crate::floats::TensorMeta;

/// What visitors call the reparameterization that gives a weight its depth.
pub(crate) const ORDERED: &str = "ordered";

#[derive(Clone, Debug, Default)]
pub(crate) struct GradientOrdering(Arc<Mutex<Anchors>>);

/// Untracked tensors of rising depth, which are kept from step to step.
#[derive(Debug, Default)]
struct Anchors {
    /// The depth between two of them, once a pass has shown how deep the model is.
    spacing: Option<usize>,
    tensors: Vec<Tensor<1>>,
}

impl GradientOrdering {
    /// Runs the passes of one step on a copy of `model` that shares its weights.
    pub(crate) fn run<M: Module, T>(&self, model: &M, passes: impl FnOnce(&M) -> T) -> T {
        let reads = Reads { ordering: self.clone(), numbers: Arc::default() };
        DEEPEST.set(0);
        let result = passes(&model.clone().apply_reparameterization(reads.clone()));
        let (depth, weights) = (DEEPEST.get(), reads.numbers.lock().len());
        if self.spacing().is_none() && depth > 0 && weights > 0 {
            // Twice the mean, so that the anchors catch up after a stretch with few weights.
            self.set_spacing(Some((2 * depth).div_ceil(weights)));
        }
        result
    }

    /// It decides in which order backward adds up floats.
    pub(crate) fn spacing(&self) -> Option<usize> {
        self.0.lock().spacing
    }

    pub(crate) fn set_spacing(&self, spacing: Option<usize>) {
        *self.0.lock() = Anchors { spacing, tensors: Vec::new() };
    }

    fn anchor(&self, number: usize, device: &Device) -> NodeGuard {
        let place = |tensor: &Tensor<1>| guard(&tensor.clone().into_dispatch());
        let Anchors { spacing, tensors } = &mut *self.0.lock();
        while tensors.len() <= number {
            let last = tensors.last().cloned().unwrap_or_else(|| Tensor::zeros([1], device));
            tensors.push((0..spacing.unwrap_or(0)).fold(last, |last, _| after(place(&last), last)));
        }
        place(&tensors[number])
    }
}

/// The weights that one step has read. Each step starts afresh, so that the order in which backward
/// adds up floats does not depend on the branches that earlier ones took.
#[derive(Clone, Debug)]
struct Reads {
    ordering: GradientOrdering,
    numbers: Arc<Mutex<HashMap<NodeId, usize>>>,
}

impl Reparameterizer for Reads {
    type Reparam = Ordered;

    /// Burn drops this for a weight that has a reparameterization of its own.
    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Ordered>) {
        let leaf = leaf_of(&param.base());
        let ordered = leaf.map(|leaf| Ordered { leaf, reads: self.clone() });
        (param, ordered)
    }
}

#[derive(Module, Debug)]
struct Ordered {
    #[module(skip)]
    leaf: NodeId,
    #[module(skip)]
    reads: Reads,
}

impl Reparameterization for Ordered {
    const NAME: &'static str = ORDERED;

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        // Forward may have made a copy of the model: a frozen one, or one for a graph of its own.
        if leaf_of(&base) != Some(self.leaf) {
            return base;
        }
        let number = {
            let mut numbers = self.reads.numbers.lock();
            let next = numbers.len();
            *numbers.entry(self.leaf).or_insert(next)
        };
        after(self.reads.ordering.anchor(number, &base.device()), base)
    }
}

fn leaf_of<const D: usize>(weight: &Tensor<D>) -> Option<NodeId> {
    let weight = weight.clone().into_dispatch();
    TensorMeta::of(&weight).requires_grad.then(|| guard(&weight).id())
}

#[cfg(test)]
mod tests {
    use burn::module::Lora;
    use burn::nn::transformer::{
        TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
    };
    use burn::nn::{Linear, LinearConfig};
    use burn::tensor::{Distribution, Tolerance};

    use super::*;
    use crate::autograd::{self, backward::backward};
    use crate::parameters::Parameters;

    fn ordered<M: Module>(model: &M) -> M {
        let ordering = GradientOrdering::default();
        ordering.set_spacing(Some(4));
        ordering.run(model, M::clone)
    }

    /// Forward uses them in the order 1, 2, 0.
    fn blocks(device: &Device) -> [TransformerEncoder; 3] {
        [(); 3].map(|()| TransformerEncoderConfig::new(8, 16, 2, 1).with_dropout(0.0).init(device))
    }

    /// The gradients by slot, and how many had landed when backward reached each block's output.
    fn pass(
        model: &[TransformerEncoder; 3],
        input: Tensor<3>,
    ) -> (Vec<(usize, Tensor<1>)>, Vec<usize>) {
        let (landed, seen) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(Vec::new())));
        let output = [1, 2, 0].into_iter().fold(input, |hidden, block| {
            let hidden = model[block].forward(TransformerEncoderInput::new(hidden));
            let (landed, seen) = (landed.clone(), seen.clone());
            autograd::unary(hidden.clone(), hidden.inner(), move |gradient| {
                seen.lock().push(landed.lock().len());
                Ok(gradient)
            })
        });
        let (leaves, log) = (Parameters::of(model).leaves(model), landed.clone());
        backward(output.sin().sum(), &leaves, move |slot, part| log.lock().push((slot, part)));
        let mut landed = landed.lock().clone();
        landed.sort_by_key(|(slot, _)| *slot);
        (landed, seen.lock().clone())
    }

    #[test]
    fn a_blocks_gradients_land_before_backward_reaches_the_block_below() {
        let device = Device::flex().autodiff();
        for device in [device.clone(), device.gradient_checkpointing()] {
            let model = blocks(&device);
            let input = Tensor::random([2, 64, 8], Distribution::Default, &device);
            let (expected, plain) = pass(&model, input.clone());
            let ordering = GradientOrdering::default();
            let [_, (gradients, ordered)] =
                [(); 2].map(|()| ordering.run(&model, |model| pass(model, input.clone())));

            assert_eq!(ordered, [0, 16, 32]);
            assert!(plain[2] < 32, "Burn no longer needs the ordering: {plain:?}");
            assert_eq!(gradients.len(), expected.len());
            for ((_, gradient), (_, expected)) in gradients.into_iter().zip(expected) {
                let tolerance = Tolerance::<f32>::rel_abs(1e-4, 1e-4);
                gradient.into_data().assert_approx_eq(&expected.into_data(), tolerance);
            }
        }
    }

    #[test]
    fn forward_may_run_a_backward_pass_of_its_own() {
        let device = Device::flex().autodiff();
        let model = ordered(&LinearConfig::new(1, 1).init(&device));
        let gradient = |input: f32| {
            let gradients = model.forward(Tensor::<3>::from_data([[[input]]], &device)).backward();
            model.weight.grad(&gradients).unwrap().into_scalar::<f32>()
        };

        assert_eq!([gradient(3.0), gradient(5.0)], [3.0, 5.0]);
        assert!(!model.valid().weight.val().is_autodiff());
    }

    #[test]
    fn adapters_stay() {
        let device = Device::flex().autodiff();
        let model: Linear = LinearConfig::new(4, 4).init(&device).apply_lora(Lora::new(2, 4.0));
        let gradients =
            ordered(&model).forward(Tensor::<3>::ones([2, 3, 4], &device)).sum().backward();

        assert!(model.weight.adapter().unwrap().b.grad(&gradients).is_some());
    }
}
