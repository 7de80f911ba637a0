//! Makes backward finish each layer's gradients before it turns to the layer below.
//!
//! Burn runs backward from the deepest operation to the shallowest. One whose only input is a
//! weight has depth 1, and so waits for the end of the pass, although its gradient has long been
//! known. `Linear` and the norms all start with such a reshape, so next to nothing of a transformer
//! could be sent early.
//!
//! Here each weight is read through an operation that changes nothing but its depth. That comes
//! from a second input, a *rung*, and each weight that forward reads takes a higher rung than the
//! last. The weights stay the graph's leaves, so any backward pass finds their gradients as usual.

use std::collections::HashMap;
use std::sync::Arc;

use burn::Tensor;
use burn::module::{Module, Param, ParamId, Reparameterization, Reparameterizer};
use burn::tensor::Device;
use burn_autodiff::ops::NodeGuard;
use parking_lot::Mutex;

use crate::custom::{after, guard};
use crate::parameters::Guise;

/// The depth between rungs. Where a model has more operations in a row than this for each of its
/// weights, it outgrows the ladder, and gradients land later than they could.
const SPACING: usize = 32;

/// What visitors call the reparameterization that puts a weight on the ladder.
pub(crate) const LIFT: &str = "lift";

/// Untracked tensors of rising depth, which are kept from step to step.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ladder(Arc<Mutex<Vec<Tensor<1>>>>);

impl Ladder {
    /// Returns a copy of `model` for the forward passes of one step. It shares the weights, which
    /// the optimizer updates in place only once the copy is gone.
    pub(crate) fn lift<M: Module>(&self, model: &M) -> M {
        model
            .clone()
            .apply_reparameterization(Climb { ladder: self.clone(), taken: Arc::default() })
    }

    fn rung(&self, number: usize, device: &Device) -> NodeGuard {
        let place = |tensor: &Tensor<1>| guard(&tensor.clone().into_dispatch());
        let mut rungs = self.0.lock();
        while rungs.len() <= number {
            let below = rungs.last().cloned().unwrap_or_else(|| Tensor::zeros([1], device));
            rungs.push((0..SPACING).fold(below, |below, _| after(place(&below), below)));
        }
        place(&rungs[number])
    }
}

/// One step's use of the ladder. It starts afresh, so that the order in which backward adds up
/// floats does not depend on earlier steps.
#[derive(Clone, Debug)]
struct Climb {
    ladder: Ladder,
    /// The rung of each weight that has been read.
    taken: Arc<Mutex<HashMap<ParamId, usize>>>,
}

impl Reparameterizer for Climb {
    type Reparam = Lift;

    /// Burn drops the lift of a weight that has a reparameterization of its own.
    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Lift>) {
        let is_trained = Guise::of(&param.base().into_dispatch()).requires_grad;
        let lift = is_trained.then(|| Lift { weight: param.id, climb: self.clone() });
        (param, lift)
    }
}

#[derive(Module, Debug)]
struct Lift {
    #[module(skip)]
    weight: ParamId,
    #[module(skip)]
    climb: Climb,
}

impl Reparameterization for Lift {
    const NAME: &'static str = LIFT;

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        // Forward may have made a frozen or a validation copy of the model.
        if !Guise::of(&base.clone().into_dispatch()).requires_grad {
            return base;
        }
        let number = {
            let mut taken = self.climb.taken.lock();
            let next = taken.len();
            *taken.entry(self.weight).or_insert(next)
        };
        after(self.climb.ladder.rung(number, &base.device()), base)
    }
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
    use crate::backward::backward;
    use crate::custom;
    use crate::parameters::Parameters;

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
            custom::unary(hidden.clone(), hidden.inner(), move |gradient| {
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
        let (device, ladder) = (Device::flex().autodiff(), Ladder::default());
        for device in [device.clone(), device.gradient_checkpointing()] {
            let model = blocks(&device);
            let input = Tensor::random([2, 64, 8], Distribution::Default, &device);
            let (expected, plain) = pass(&model, input.clone());
            let (gradients, lifted) = pass(&ladder.lift(&model), input);

            assert_eq!(lifted, [0, 16, 32]);
            assert!(plain[2] < 32, "Burn no longer needs the ladder: {plain:?}");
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
        let model = Ladder::default().lift(&LinearConfig::new(1, 1).init(&device));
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
        let lifted = Ladder::default().lift(&model);
        let gradients = lifted.forward(Tensor::<3>::ones([2, 3, 4], &device)).sum().backward();

        assert!(model.weight.adapter().unwrap().b.grad(&gradients).is_some());
    }
}
