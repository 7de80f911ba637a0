//! A linear layer that may have a LoRA adapter.

use burn::module::{Initializer, Param};
use burn::nn;
use burn::prelude::*;
use burnring::CommResult;
use burnring::plan::{Linear, Plan};

use crate::settings::Lora;

/// Makes weights, which are drawn only if they are not loaded first.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    pub(super) plan: &'a Plan,
    pub(super) device: &'a Device,
    pub(super) deviation: f64,
    /// With adapters, all other weights are frozen.
    pub(super) lora: Option<Lora>,
}

/// Along which side the `tensor` ranks split a matrix, and in how many heads that side comes.
#[derive(Clone, Copy)]
pub(super) enum Split {
    Columns(usize),
    Rows(usize),
}

#[derive(Module, Debug)]
pub(super) struct Projection {
    base: Linear,
    lora: Option<Adapter>,
}

/// Two thin layers beside the base. Burn's own adapter would build their product, which is as large as the base, and
/// cannot be split. Here the factor on the base's split side is split too.
#[derive(Module, Debug)]
struct Adapter {
    a: Linear,
    b: Linear,
    scale: f64,
}

impl Weights<'_> {
    pub(super) fn matrix(self, shape: [usize; 2]) -> Param<Tensor<2>> {
        self.base(Initializer::Normal { mean: 0.0, std: self.deviation }, shape)
    }

    pub(super) fn base<const D: usize>(
        self,
        initializer: Initializer,
        shape: [usize; D],
    ) -> Param<Tensor<D>> {
        initializer.init(shape, self.device).set_require_grad(self.lora.is_none())
    }

    pub(super) fn projection(
        self,
        [inputs, outputs]: [usize; 2],
        has_bias: bool,
        split: Split,
    ) -> CommResult<Projection> {
        let Self { plan, device, .. } = self;
        let divided = |layer| match split {
            Split::Columns(heads) => plan.columns_by_head(layer, heads),
            Split::Rows(heads) => plan.rows_by_head(layer, heads),
        };
        let adapter = |lora: Lora| {
            let factor = |initializer: Initializer, shape: [usize; 2]| nn::Linear {
                weight: initializer.init(shape, device),
                bias: None,
            };
            let bound = (inputs as f64).sqrt().recip();
            let a = factor(Initializer::Uniform { min: -bound, max: bound }, [inputs, lora.rank]);
            let b = factor(Initializer::Zeros, [lora.rank, outputs]);
            let (a, b) = match split {
                Split::Columns(_) => (plan.replicated(a), divided(b)?),
                Split::Rows(_) => (divided(a)?, plan.replicated(b)),
            };
            CommResult::Ok(Adapter { a, b, scale: lora.scale() })
        };
        let bias = has_bias.then(|| self.base(Initializer::Zeros, [outputs]));
        let base = divided(nn::Linear { weight: self.matrix([inputs, outputs]), bias })?;
        Ok(Projection { base, lora: self.lora.map(adapter).transpose()? })
    }
}

impl Projection {
    pub(super) fn forward_each<const N: usize>(
        projections: [&Self; N],
        input: Tensor<3>,
    ) -> [Tensor<3>; N] {
        let mut adapters = projections.map(|it| it.lora.as_ref()).into_iter();
        Linear::forward_each(projections.map(|it| &it.base), input.clone()).map(|output| {
            match adapters.next().flatten() {
                Some(Adapter { a, b, scale }) => {
                    output + b.forward(a.forward(input.clone()) * *scale)
                }
                None => output,
            }
        })
    }

    pub(super) fn forward(&self, input: Tensor<3>) -> Tensor<3> {
        let [output] = Self::forward_each([self], input);
        output
    }
}
