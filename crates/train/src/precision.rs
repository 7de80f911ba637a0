//! Mixed precision: the passes run on a copy of the model in a 16-bit type.

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use burn::Tensor;
use burn::backend::{DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{DType, Device};
use burnring_core::{CommError, CommResult, ErrorKind, dtype_name, warn};
use serde::{Deserialize, Serialize};

use crate::devices::kind_of;
use crate::floats::{TensorMeta, converted, is_half, map_floats, widened};

/// The type in which forward and backward compute. See
/// [`TrainerOptions::precision`](crate::TrainerOptions::precision).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "amp", alias = "mixed_precision")]
pub enum Precision {
    /// No mixed precision: each weight is used in the type that it has.
    #[default]
    F32,
    /// The range of `f32`, with 8 significant bits.
    Bf16,
    /// 11 significant bits, and so small a range that the loss is scaled.
    F16,
}

thread_local!(static COMPUTE_TYPE: Cell<Option<DType>> = const { Cell::new(None) });

/// Casts `tensor` to the type that the present step or evaluation computes in. Without mixed precision it
/// changes nothing.
///
/// Burn does not mix types in an operation. So pass through it each float that is not a parameter, such as
/// an image or a table of positions.
pub fn autocast<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    match COMPUTE_TYPE.get().filter(|&dtype| is_narrowed(tensor.dtype(), dtype)) {
        Some(dtype) => tensor.cast(dtype),
        None => tensor,
    }
}

/// Runs a layer in `f32` if its `input` is a 16-bit float, and returns its output in the input's type. It is
/// for layers that sum many values, such as norms.
///
/// Use it also for a layer that makes floats of its own, such as Burn's `RotaryEncoding`.
///
/// ```
/// # use burn::{nn::{LayerNorm, LayerNormConfig}, prelude::*};
/// # let device = Device::default();
/// # let (norm, hidden) = (LayerNormConfig::new(4).init(&device), Tensor::<2>::ones([2, 4], &device));
/// let normed = burnring_train::in_f32(&norm, hidden, LayerNorm::forward);
/// ```
pub fn in_f32<M: Module, const D: usize, const E: usize>(
    layer: &M,
    input: Tensor<D>,
    run: impl FnOnce(&M, Tensor<D>) -> Tensor<E>,
) -> Tensor<E> {
    struct Widen;

    impl ModuleMapper for Widen {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(widened)
        }
    }

    match input.dtype() {
        dtype if is_half(dtype) => Precision::F32
            .during(|| run(&layer.clone().map(&mut Widen), widened(input)))
            .cast(dtype),
        _ => run(layer, input),
    }
}

impl Precision {
    pub(crate) fn dtype(self) -> Option<DType> {
        match self {
            Self::F32 => None,
            Self::Bf16 => Some(DType::BF16),
            Self::F16 => Some(DType::F16),
        }
    }

    pub(crate) fn check(self, devices: &[Device]) -> CommResult<()> {
        let lacks = |device: &&Device| self.dtype().is_some_and(|it| !device.supports_dtype(it));
        devices.iter().find(lacks).map_or(Ok(()), |device| {
            let message = format!(
                "the precision is {self}, in which {} cannot compute. Choose another",
                kind_of(device)
            );
            Err(CommError::new(ErrorKind::InvalidCall, message))
        })
    }

    /// Makes master weights of the trained ones that are 16-bit floats.
    pub(crate) fn with_master_weights<M: Module>(self, model: M) -> M {
        if self == Self::F32 {
            return model;
        }
        map_floats(model, |_, own| {
            match is_half(own.dtype()) && TensorMeta::of(&own).requires_grad {
                true => converted(own, DType::F32),
                false => own,
            }
        })
    }

    /// `model` in the compute type, with weights that are leaves of their own. Its clones share its running
    /// statistics, and so get that type too.
    pub(crate) fn narrowed<M: Module>(self, model: M) -> M {
        match self.dtype() {
            Some(dtype) => model.map(&mut Narrow { dtype, trained: HashMap::new() }),
            None => model,
        }
    }

    /// Makes this the type that [`autocast`] gives during `work`.
    pub(crate) fn during<T>(self, work: impl FnOnce() -> T) -> T {
        struct Scope(Precision, Option<DType>);

        impl Drop for Scope {
            fn drop(&mut self) {
                COMPUTE_TYPE.set(self.1);
                if self.0 != Precision::F32 && std::thread::panicking() {
                    warn(format_args!(
                        "the model computes in {}. If Burn has met two types in one operation, \
                         pass the float that is no parameter through `autocast`, or run its layer with `in_f32`",
                        self.0
                    ));
                }
            }
        }

        let _scope = Scope(self, COMPUTE_TYPE.replace(self.dtype()));
        work()
    }
}

/// `input` in the type that a layer with this `weight` computes in.
pub(crate) fn cast_for<const D: usize>(weight: &Param<Tensor<2>>, input: Tensor<D>) -> Tensor<D> {
    match weight.adapter().map_or_else(|| weight.dtype(), |adapter| adapter.a.dtype()) {
        dtype if dtype.is_float() => input.cast(dtype),
        _ => input,
    }
}

/// Whoever has chosen `f64` means it.
fn is_narrowed(own: DType, compute: DType) -> bool {
    own.is_float() && own != DType::F64 && own != compute
}

struct Narrow {
    dtype: DType,
    /// So that tied fields stay one leaf.
    trained: HashMap<ParamId, DispatchTensor>,
}

impl ModuleMapper for Narrow {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let id = param.id;
        param.map(|own| {
            if !is_narrowed(own.dtype(), self.dtype) {
                return own;
            }
            let is_trained = own.is_require_grad();
            let narrow = || converted(own.into_dispatch(), self.dtype);
            Tensor::from_dispatch(match is_trained {
                true => self.trained.entry(id).or_insert_with(narrow).clone(),
                false => narrow(),
            })
        })
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&dtype_name(self.dtype().unwrap_or(DType::F32)))
    }
}

impl FromStr for Precision {
    type Err = CommError;

    fn from_str(text: &str) -> CommResult<Self> {
        match &*text.trim().to_lowercase() {
            "f32" | "fp32" | "float32" => Ok(Self::F32),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "f16" | "fp16" | "float16" => Ok(Self::F16),
            _ => {
                let message = format!("{text:?} is no precision. Give f32, bf16 or f16");
                Err(CommError::new(ErrorKind::InvalidCall, message))
            }
        }
    }
}

/// What backward multiplies the loss by under `f16`, so that small gradients do not round to zero. It is
/// kept just below the factor at which large ones overflow.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct LossScale {
    pub(crate) factor: f64,
    updates_since_change: u64,
}

impl LossScale {
    pub(crate) const FIRST: Self = Self::of(65_536.0);
    const GROWTH_INTERVAL: u64 = 2000;

    const fn of(factor: f64) -> Self {
        Self { factor, updates_since_change: 0 }
    }

    pub(crate) fn after_update(self) -> Self {
        match self.updates_since_change + 1 {
            Self::GROWTH_INTERVAL.. => Self::of(2.0 * self.factor),
            updates_since_change => Self { updates_since_change, ..self },
        }
    }

    /// There is none if the scale cannot have been the cause.
    pub(crate) fn after_overflow(self) -> Option<Self> {
        (self.factor > 1.0).then(|| Self::of(self.factor / 2.0))
    }
}

#[cfg(test)]
mod tests {
    use std::iter::successors;

    use super::*;

    #[test]
    fn the_scale_doubles_after_2000_updates_in_a_row_and_halves_down_to_one() {
        let after = |scale: LossScale, updates| (0..updates).fold(scale, |it, _| it.after_update());
        let shrunk = after(LossScale::FIRST, 1999).after_overflow().unwrap();

        assert_eq!([1999, 2000].map(|updates| after(shrunk, updates).factor), [32_768.0, 65_536.0]);
        assert_eq!(successors(Some(shrunk), |it| it.after_overflow()).last().unwrap().factor, 1.0);
    }
}
