//! Reads and writes a model's floats, whatever their number of dimensions.

use burn::Tensor;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{
    AutodiffBackend, Dispatch, DispatchAutodiffContext, DispatchTensor, TensorMetadata,
};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{BoolStore, DType, Shape};

/// Each kind of device stores bools in its own way, so ranks compare them as this.
pub(crate) const HOST_BOOL: DType = DType::Bool(BoolStore::Native);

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

/// Says for each position whether it holds a running statistic. To a visitor one looks like a
/// frozen weight; the difference is that it cannot be made to require a gradient.
pub(crate) fn find_statistics<M: Module>(model: &M) -> Vec<bool> {
    let is_float = |tensor: &DispatchTensor| tensor.dtype().is_float();
    // A plain clone would share its statistics with the model.
    let thawed = map_floats(model.valid(), |_, tensor| match is_float(&tensor) {
        true => Dispatch::float_set_require_grad(Dispatch::from_inner(tensor), true),
        false => tensor,
    });
    let refused = |tensor| is_float(tensor) && !Dispatch::float_is_require_grad(tensor);
    floats(&thawed).iter().map(refused).collect()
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

pub(crate) fn is_tracked(tensor: &DispatchTensor) -> bool {
    tensor.dtype().is_float() && flattened(tensor.clone()).is_tracked()
}

/// Returns `tensor` on the same device, and in no graph.
pub(crate) fn untracked(tensor: DispatchTensor) -> DispatchTensor {
    match is_tracked(&tensor) {
        true => TensorMeta { requires_grad: false, ..TensorMeta::of(&tensor) }.on(bare(tensor)),
        false => tensor,
    }
}

pub(crate) fn is_half(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

/// Returns `tensor` in a type that can hold a sum of many values.
pub(crate) fn widened<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    if is_half(tensor.dtype()) { tensor.cast(DType::F32) } else { tensor }
}

/// Returns the values of `tensor` in another type, in a tensor that belongs to no graph yet.
pub(crate) fn converted(tensor: DispatchTensor, dtype: DType) -> DispatchTensor {
    let (meta, values) = (TensorMeta::of(&tensor), bare(tensor));
    meta.on(match values.dims() {
        [0] => Tensor::empty([0], (&values.device(), dtype)),
        _ => values.cast(dtype),
    })
}

/// What [`bare`] takes from a tensor.
#[derive(Clone)]
pub(crate) struct TensorMeta {
    pub(crate) shape: Shape,
    pub(crate) autodiff: DispatchAutodiffContext,
    pub(crate) requires_grad: bool,
}

impl TensorMeta {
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
