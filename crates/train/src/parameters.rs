//! Which of a model's tensors change in training, and how to read and write them.
//!
//! `ParamId`s differ between processes, so a tensor is known by its *position* among the floats in
//! visiting order, which the ranks have checked to be the same. A *slot* is one thing to reduce:
//! the gradient of a weight, however many fields share it, or the change of a running statistic.

use std::collections::HashMap;

use burn::Tensor;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{AutodiffBackend, Dispatch, DispatchTensor, TensorMetadata};
use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{Bool, BoolStore, DType, Device, Int, Shape};
use burnring_core::{CommError, CommResult, ErrorKind, dtype_name};

use crate::agreement::Fact;
use crate::backward::Leaf;

/// Each kind of device stores bools in its own way, so ranks compare them as this.
pub(crate) const HOST_BOOL: DType = DType::Bool(BoolStore::Native);

/// The layout of one model.
pub(crate) struct Parameters {
    pub(crate) slots: Vec<Slot>,
    /// The slot of the float at each position. A frozen tensor has none.
    slot_at: Vec<Option<usize>>,
    /// The model's devices, in order of appearance and without autodiff.
    pub(crate) devices: Vec<Device>,
    /// A description of every tensor, for comparing with other ranks.
    pub(crate) facts: Vec<Fact>,
    /// The id of the float at each position, by which Burn's optimizers know it.
    pub(crate) ids: Vec<u64>,
    /// Why the model cannot be trained. It waits until the ranks have compared their facts.
    defect: Option<String>,
}

/// One flat tensor that the ranks sum in every step.
#[derive(Clone)]
pub(crate) struct Slot {
    pub(crate) role: Role,
    pub(crate) len: usize,
    /// The type in which it is summed. Half floats would overflow when weighted by a count.
    pub(crate) dtype: DType,
    /// The type in which it travels.
    pub(crate) sent: DType,
    /// The type in which its value is kept between steps.
    pub(crate) stored: DType,
    pub(crate) device: Device,
    /// The position of the first field that holds the tensor.
    pub(crate) position: usize,
}

impl Slot {
    pub(crate) fn sent_bytes(&self) -> usize {
        self.len * self.sent.size()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Weight,
    Statistic,
}

impl Parameters {
    pub(crate) fn of<M: Module>(model: &M) -> Self {
        let parameters = Self {
            slots: Vec::new(),
            slot_at: Vec::new(),
            devices: Vec::new(),
            facts: Vec::new(),
            ids: Vec::new(),
            defect: None,
        };
        let mut survey = Survey {
            parameters,
            is_statistic: find_statistics(model),
            path: Vec::new(),
            holders: HashMap::new(),
        };
        model.visit(&mut survey);
        survey.parameters
    }

    /// Refuses a model that cannot be trained.
    pub(crate) fn check(&self) -> CommResult<()> {
        let untrainable = self.with_role(Role::Weight).next().is_none().then_some(
            "no parameter of the model requires a gradient. Build it on an autodiff device, such \
             as `Device::default().autodiff()`, or call `train()` on it",
        );
        match self.defect.as_deref().or(untrainable) {
            Some(defect) => Err(CommError::new(ErrorKind::InvalidCall, defect)),
            None => Ok(()),
        }
    }

    /// The weights, keyed by slot.
    pub(crate) fn leaves<M: Module>(&self, model: &M) -> Vec<Leaf> {
        let floats = floats(model);
        let weights = self.with_role(Role::Weight);
        weights.map(|(index, slot)| (index, floats[slot.position].clone())).collect()
    }

    /// The running statistics as they are now, flat, in their slot's type and keyed by slot.
    pub(crate) fn statistics<M: Module>(&self, model: &M) -> Vec<(usize, Tensor<1>)> {
        if self.with_role(Role::Statistic).next().is_none() {
            return Vec::new();
        }
        // Burn holds an update back from visitors until the validation copy is made.
        let floats = floats(&model.valid());
        let value = |slot: &Slot| flattened(floats[slot.position].clone()).cast(slot.dtype);
        self.with_role(Role::Statistic).map(|(index, slot)| (index, value(slot))).collect()
    }

    /// Writes flat `values`, keyed by slot, to the first fields that hold them.
    pub(crate) fn set<M: Module>(&self, model: M, values: &[(usize, Tensor<1>)]) -> M {
        if values.is_empty() {
            return model;
        }
        let values: HashMap<_, _> =
            values.iter().map(|(slot, value)| (self.slots[*slot].position, value)).collect();
        map_floats(model, |position, old| {
            let Some(&value) = values.get(&position) else { return old };
            let (shape, is_weight) = (old.shape(), Dispatch::float_is_require_grad(&old));
            let old = flattened(old);
            let mut new = rounded(value, old.dtype());
            if let Some(strategy) = old.gradient_checkpointing_strategy() {
                new = new.autodiff().with_gradient_checkpointing_strategy(strategy);
            }
            let new = Dispatch::float_reshape(new.into_dispatch(), shape);
            if is_weight { Dispatch::float_set_require_grad(new, true) } else { new }
        })
    }

    /// Gives flat `gradients`, indexed by slot, the shapes and types of their weights.
    pub(crate) fn shape_gradients<M: Module>(
        &self,
        model: &M,
        gradients: Vec<Option<Tensor<1>>>,
    ) -> GradientsParams {
        let mut shaper =
            Shaper { slot_at: self.slot_at.iter(), gradients, shaped: GradientsParams::new() };
        model.visit(&mut shaper);
        shaper.shaped
    }

    /// Makes fields that share a weight hold one tensor again. Burn's optimizers update only the
    /// first of them.
    pub(crate) fn tie<M: Module>(&self, model: M) -> M {
        if self.slot_at.iter().flatten().count() == self.slots.len() {
            return model;
        }
        let mut first = vec![None; self.slots.len()];
        map_floats(model, |position, tensor| match self.slot_at[position] {
            Some(slot) => first[slot].get_or_insert(tensor).clone(),
            None => tensor,
        })
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = (usize, &Slot)> {
        self.slots.iter().enumerate().filter(move |(_, slot)| slot.role == role)
    }
}

/// Returns a float tensor of any rank as a vector.
pub(crate) fn flattened(tensor: DispatchTensor) -> Tensor<1> {
    let flat = Shape::new([tensor.shape().num_elements()]);
    Tensor::from_dispatch(Dispatch::float_reshape(tensor, flat))
}

/// Converts on the host, since devices differ in which way they round.
fn rounded(value: &Tensor<1>, dtype: DType) -> Tensor<1> {
    match (value.dtype() != dtype).then(|| value.clone().try_into_data()) {
        Some(Ok(data)) => Tensor::from_data(data.convert_dtype(dtype), (&value.device(), dtype)),
        // A tensor that cannot be read carries its error on.
        _ => value.clone().cast(dtype),
    }
}

struct Survey {
    parameters: Parameters,
    is_statistic: Vec<bool>,
    path: Vec<String>,
    /// The first field that holds each parameter.
    holders: HashMap<ParamId, Holder>,
}

struct Holder {
    path: String,
    layout: (Shape, DType, Device),
    slot: Option<usize>,
}

impl Survey {
    fn describe(&mut self, role: &str, dtype: DType, shape: &Shape, device: &Device) {
        let devices = &mut self.parameters.devices;
        let place = match devices.iter().position(|known| known == device) {
            Some(index) => index,
            None => {
                devices.push(device.clone().without_autodiff());
                devices.len() - 1
            }
        };
        let mut value = format!("{role} {} {:?}", dtype_name(dtype), shape.as_slice());
        if place > 0 {
            value += &format!(" on the model's device {place}");
        }
        self.parameters.facts.push(Fact::new(format!("`{}`", self.path.join(".")), value));
    }

    fn add_slot<const D: usize>(&mut self, role: Role, tensor: &Tensor<D>) -> usize {
        let dtype = if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        self.parameters.slots.push(Slot {
            role,
            len: tensor.shape().num_elements(),
            dtype,
            sent: dtype,
            stored: if role == Role::Weight { tensor.dtype() } else { dtype },
            device: tensor.device().without_autodiff(),
            position: self.parameters.slot_at.len(),
        });
        self.parameters.slots.len() - 1
    }
}

impl ModuleVisitor for Survey {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let (path, tensor) = (self.path.join("."), param.val());
        let layout = (tensor.shape(), tensor.dtype(), tensor.device());
        let (role, slot) = if tensor.shape().num_elements() == 0 {
            ("empty".to_owned(), None)
        } else if self.is_statistic[self.parameters.slot_at.len()] {
            ("running".to_owned(), Some(self.add_slot(Role::Statistic, &tensor)))
        } else if !tensor.is_require_grad() {
            ("frozen".to_owned(), None)
        } else if let Some(first) = self.holders.get(&param.id) {
            if first.slot.is_none() || first.layout != layout {
                self.parameters.defect = Some(format!(
                    "`{path}` has the `ParamId` of `{0}`, which is frozen or has another shape, \
                     type or device, so the optimizer would update `{0}` in its place. Give one \
                     of them its own, with `Param::from_tensor`",
                    first.path
                ));
            }
            (format!("tied to `{}`,", first.path), first.slot)
        } else {
            ("trainable".to_owned(), Some(self.add_slot(Role::Weight, &tensor)))
        };
        self.describe(&role, layout.1, &layout.0, &layout.2);
        self.holders.entry(param.id).or_insert(Holder { path, layout, slot });
        self.parameters.slot_at.push(slot);
        self.parameters.ids.push(param.id.val());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.describe("constant", param.dtype(), &param.shape(), &param.device());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.describe("constant", HOST_BOOL, &param.shape(), &param.device());
    }
}

/// Says for each position whether it holds a running statistic. To a visitor one looks like a
/// frozen weight; the difference is that it cannot be made to require a gradient.
fn find_statistics<M: Module>(model: &M) -> Vec<bool> {
    let is_float = |tensor: &DispatchTensor| tensor.dtype().is_float();
    // A plain clone would share its statistics with the model.
    let thawed = map_floats(model.valid(), |_, tensor| match is_float(&tensor) {
        true => Dispatch::float_set_require_grad(Dispatch::from_inner(tensor), true),
        false => tensor,
    });
    let refused = |tensor| is_float(tensor) && !Dispatch::float_is_require_grad(tensor);
    floats(&thawed).iter().map(refused).collect()
}

/// The model's floats by position.
fn floats<M: Module>(model: &M) -> Vec<DispatchTensor> {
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
fn map_floats<M: Module>(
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

struct Shaper<'a> {
    slot_at: std::slice::Iter<'a, Option<usize>>,
    gradients: Vec<Option<Tensor<1>>>,
    shaped: GradientsParams,
}

impl ModuleVisitor for Shaper<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(&Some(slot)) = self.slot_at.next()
            && let Some(gradient) = self.gradients[slot].take()
        {
            self.shaped.register::<D>(param.id, gradient.cast(param.dtype()).reshape(param.dims()));
        }
    }
}
