//! A model's tensors of every kind and rank, as named regions and bytes.

use burn::Tensor;
use burn::module::{Module, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, TensorData};
use burnring_core::{CommResult, dtype_name};
use burnring_group::Payload;
use burnring_ir::TensorError;

use super::misfit;
use crate::names::{NamedMapper, NamedVisitor};
use crate::placement::{Region, filled, is_stored_transposed, region_of, shape_of};

/// What a rank holds of one parameter or running statistic.
pub(crate) struct Field {
    pub(crate) name: String,
    pub(crate) region: Region,
    /// A lazy parameter is taken to have its device's default type.
    pub(crate) dtype: DType,
    pub(crate) is_stored_transposed: bool,
}

impl Field {
    fn of<const D: usize, K: Basic>(name: String, param: &Param<Tensor<D, K>>) -> Self
    where
        Tensor<D, K>: Parameter,
    {
        let dtype = match param.is_initialized() {
            true => param.dtype(),
            false => Tensor::<1, K>::empty([1], &param.lazy_device()).dtype(),
        };
        let region = region_of(&shape_of(param));
        Self { name, region, dtype, is_stored_transposed: is_stored_transposed(param) }
    }

    /// Makes this field's values of `bytes`, which have a type of the same kind.
    pub(crate) fn values(&self, mut bytes: Vec<u8>, dtype: DType) -> CommResult<TensorData> {
        let kind = |dtype: DType| (dtype.is_float(), dtype.is_bool());
        let refusal = |reason: &str| {
            let (name, own, stored) = (&self.name, dtype_name(self.dtype), dtype_name(dtype));
            misfit(format_args!("`{name}` is {own} in the model but is stored as {stored}{reason}"))
        };
        if kind(dtype) != kind(self.dtype) || self.is_quantized() {
            return Err(refusal(""));
        } else if dtype.is_bool() {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        let data = TensorData::from_bytes_vec(bytes, self.region.shape.clone(), dtype);
        // Burn panics on an integer that the narrower type cannot hold.
        TensorError::catching(|| data.try_cast(self.dtype).map_err(TensorError::new))
            .map_err(|error| refusal(&format!(": {}", error.root_cause())))
    }

    pub(crate) fn is_quantized(&self) -> bool {
        matches!(self.dtype, DType::QFloat(_))
    }
}

/// Copies a field's values to the host. Quantized ones come as floats.
pub(crate) type Read = Box<dyn FnOnce() -> CommResult<TensorData>>;

/// The fields of `model`, in visiting order.
pub(crate) fn fields(model: &impl Module) -> Vec<(Field, Read)> {
    Lister(Vec::new()).walk(model).0
}

/// Gives each field the [`Field::values`] that `source` has for it, in visiting order. What gets
/// values is never initialised.
pub(crate) fn fill<M: Module>(model: M, source: impl FnMut(&Field) -> Option<TensorData>) -> M {
    Filler(source).apply(model)
}

struct Lister(Vec<(Field, Read)>);

impl Lister {
    fn add<T: Payload>(&mut self, field: Field, value: impl FnOnce() -> T + 'static) {
        self.0.push((field, Box::new(|| Ok(value().into_host()?.0))));
    }
}

impl NamedVisitor for Lister {
    fn float<const D: usize>(&mut self, name: String, param: &Param<Tensor<D>>) {
        let value = param.val();
        self.add(Field::of(name, param), || value.without_autodiff().dequantize());
    }

    fn int<const D: usize>(&mut self, name: String, param: &Param<Tensor<D, Int>>) {
        let value = param.val();
        self.add(Field::of(name, param), || value);
    }

    fn bool<const D: usize>(&mut self, name: String, param: &Param<Tensor<D, Bool>>) {
        let value = param.val();
        self.add(Field::of(name, param), || value);
    }
}

struct Filler<F>(F);

impl<F: FnMut(&Field) -> Option<TensorData>> NamedMapper for Filler<F> {
    fn replace<const D: usize, K: Basic>(
        &mut self,
        name: String,
        param: Param<Tensor<D, K>>,
    ) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let field = Field::of(name, &param);
        let Some(data) = self.0(&field) else { return param };
        let value = Tensor::from_data(data, (&param.lazy_device(), field.dtype));
        filled(param, value)
    }
}
