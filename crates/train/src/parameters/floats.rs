//! Reads and writes a model's floats, whatever their number of dimensions.

use burn::Tensor;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{
    AutodiffBackend, Dispatch, DispatchAutodiffContext, DispatchTensor, TensorMetadata,
};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::Shape;

/// The model's floats by position.
pub(crate) fn floats<M: Module>(model: &M) -> Vec<DispatchTensor> {
    struct Floats(Vec<DispatchTensor>);

    impl ModuleVisitor for Floats {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push(param.val().into_dispatch());
        }
    }

    let mut floats = Floats(Vec::new());
    model.visit(&mut floats);
    floats.0
}

/// Replaces each float with what `replace` makes of its position and value.
pub(crate) fn map_floats<M: Module>(
    model: M,
    replace: impl FnMut(usize, DispatchTensor) -> DispatchTensor,
) -> M {
    struct Mapper<F> {
        position: usize,
        replace: F,
    }

    impl<F: FnMut(usize, DispatchTensor) -> DispatchTensor> ModuleMapper for Mapper<F> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let position = self.position;
            self.position += 1;
            param.map(|old| Tensor::from_dispatch((self.replace)(position, old.into_dispatch())))
        }
    }

    model.map(&mut Mapper { position: 0, replace })
}

/// Returns a float tensor of any rank as a vector.
pub(crate) fn flattened(tensor: DispatchTensor) -> Tensor<1> {
    let flat = Shape::new([tensor.shape().num_elements()]);
    Tensor::from_dispatch(Dispatch::float_reshape(tensor, flat))
}

/// Returns `tensor` as a vector without autodiff.
pub(crate) fn bare(tensor: DispatchTensor) -> Tensor<1> {
    match tensor.autodiff {
        DispatchAutodiffContext::Enabled(_) => flattened(Dispatch::inner(tensor)),
        DispatchAutodiffContext::Disabled => flattened(tensor),
    }
}

/// What [`bare`] takes from a tensor.
#[derive(Clone)]
pub(crate) struct Guise {
    pub(crate) shape: Shape,
    pub(crate) autodiff: DispatchAutodiffContext,
    pub(crate) requires_grad: bool,
}

impl Guise {
    pub(crate) fn of(tensor: &DispatchTensor) -> Self {
        // Burn panics if it is asked about a quantized tensor.
        let requires_grad = tensor.dtype().is_float() && Dispatch::float_is_require_grad(tensor);
        Self { shape: tensor.shape(), autodiff: tensor.autodiff, requires_grad }
    }

    pub(crate) fn plain(shape: impl Into<Shape>) -> Self {
        Self {
            shape: shape.into(),
            autodiff: DispatchAutodiffContext::Disabled,
            requires_grad: false,
        }
    }

    /// Makes a tensor of `values` that belongs to no graph yet.
    pub(crate) fn on(self, mut values: Tensor<1>) -> DispatchTensor {
        if let DispatchAutodiffContext::Enabled(strategy) = self.autodiff {
            values = values.autodiff().with_gradient_checkpointing_strategy(strategy);
        }
        let tensor = Dispatch::float_reshape(values.into_dispatch(), self.shape);
        if self.requires_grad { Dispatch::float_set_require_grad(tensor, true) } else { tensor }
    }
}
