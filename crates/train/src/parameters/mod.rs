//! Which of a model's tensors change in training, and how to read and write them.
//!
//! `ParamId`s differ between processes, so a tensor is known by its *position* among the floats in
//! visiting order, which the ranks have checked to be the same. A *slot* is one thing to reduce:
//! the gradient of a weight, however many fields share it, or the change of a running statistic.

mod survey;

use std::collections::HashMap;
use std::ops::Range;

use burn::Tensor;
use burn::backend::DispatchTensor;
use burn::module::{Module, ModuleVisitor, Param};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::Payload;

use crate::agreement::Fact;
use crate::autograd::Leaf;
use crate::floats::{TensorMeta, flattened, floats, map_floats};
use crate::placement::{Holding, Region};
use crate::rows::Rows;

/// The layout of one model.
#[derive(Clone, Default)]
pub(crate) struct Parameters {
    pub(crate) slots: Vec<Slot>,
    /// By slot, its name and the region of the whole model's tensor that this rank updates.
    pub(crate) stepped: Vec<Holding>,
    /// The slot of the float at each position. A frozen tensor has none.
    pub(crate) slot_at: Vec<Option<usize>>,
    /// The model's devices, in order of appearance and without autodiff.
    pub(crate) devices: Vec<Device>,
    /// A description of every tensor, for comparing with other ranks.
    pub(crate) facts: Vec<Fact>,
    /// The id of the float at each position, by which Burn's optimizers know it.
    pub(crate) ids: Vec<u64>,
    /// Whether this rank holds only a region of some float.
    has_pieces: bool,
    /// Why the model cannot be trained. It waits until the ranks have compared their facts.
    defect: Option<String>,
}

/// One flat tensor that the ranks sum in every step.
#[derive(Clone)]
pub(crate) struct Slot {
    pub(crate) role: Role,
    pub(crate) split: Split,
    pub(crate) len: usize,
    /// That of the tensor before it is divided by rows.
    pub(crate) shape: Vec<usize>,
    /// Where one rank's optimizer updates all rows, whether that is this rank's.
    pub(crate) is_owner: Option<bool>,
    /// The values that this rank updates.
    pub(crate) own: Range<usize>,
    /// The type in which it is summed. Half floats would overflow when weighted by a count.
    pub(crate) dtype: DType,
    /// The type in which it travels.
    pub(crate) sent: DType,
    /// The type in which its value is kept between steps.
    pub(crate) stored: DType,
    /// The type that the model has it in.
    pub(crate) in_model: DType,
    pub(crate) device: Device,
    /// The position of the first field that holds the tensor.
    pub(crate) position: usize,
}

impl Slot {
    pub(crate) fn sent_bytes(&self) -> usize {
        self.len * self.sent.size()
    }

    pub(crate) fn rows(&self, dtype: DType) -> Rows {
        Rows::new(&self.shape, dtype, self.device.clone())
    }

    /// This rank's `mean` for a collective, in which a missing one counts as zeros, unless it has no values.
    pub(crate) fn or_zeros(&self, mean: Option<Tensor<1>>) -> Option<Tensor<1>> {
        let zeros = || Tensor::zeros([self.own.len()], (&self.device, self.dtype));
        (!self.own.is_empty()).then(|| mean.unwrap_or_else(zeros))
    }

    /// The part of `all` values that this rank updates, unless that is empty.
    pub(crate) fn own_of(&self, all: Tensor<1>) -> Option<Tensor<1>> {
        match self.own.len() {
            0 => None,
            len if len == self.len => Some(all),
            _ => Some(all.slice(self.own.clone())),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Weight,
    Statistic,
}

/// How much of a slot is divided by rows among the ranks that shard it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Split {
    Nothing,
    /// The gradient and the optimizer's state (ZeRO).
    Gradient,
    /// Those, and the weight. The slot is then only this rank's shard.
    Weight,
}

impl Parameters {
    /// Refuses a model that cannot be trained.
    pub(crate) fn check(&self) -> CommResult<()> {
        let untrainable = self.with_role(Role::Weight).next().is_none().then_some(
            "no parameter of the model requires a gradient. Build it on an autodiff device, such \
             as `Device::default().autodiff()`, or call `train()` on it",
        );
        self.check_ties()?;
        untrainable.map_or(Ok(()), |defect| Err(CommError::new(ErrorKind::InvalidCall, defect)))
    }

    /// [`check`](Self::check) for a part of a model, which may have nothing to train.
    pub(crate) fn check_ties(&self) -> CommResult<()> {
        let refusal = |defect| Err(CommError::new(ErrorKind::InvalidCall, defect));
        self.defect.as_deref().map_or(Ok(()), refusal)
    }

    /// Whether this rank holds or updates only a part of some parameter.
    pub(crate) fn is_split(&self) -> bool {
        self.has_pieces || self.has_divided_rows()
    }

    /// Whether the ranks that average a weight each update only their rows of it.
    pub(crate) fn has_divided_rows(&self) -> bool {
        self.slots.iter().any(|slot| slot.split != Split::Nothing)
    }

    /// The id of each weight for which this rank's optimizer keeps state, and the region of that.
    pub(crate) fn optimized(&self) -> impl Iterator<Item = (u64, Holding)> {
        self.with_role(Role::Weight).filter_map(|(index, slot)| {
            let Holding { name, region } = self.stepped[index].clone();
            let region = match slot.is_owner {
                Some(is_owner) => is_owner.then(|| Region::all(&slot.shape))?,
                None => Some(region).filter(|_| !slot.own.is_empty())?,
            };
            Some((self.ids[slot.position], Holding { name, region }))
        })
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
        let values =
            values.iter().map(|(slot, value)| (*slot, rounded(value, self.slots[*slot].in_model)));
        self.replace(model, values, |old, value| TensorMeta::of(&old).on(value))
    }

    /// Puts what `new` makes of each of `items`, keyed by slot, in the first field of that slot.
    pub(crate) fn replace<M: Module, T>(
        &self,
        model: M,
        items: impl IntoIterator<Item = (usize, T)>,
        new: impl Fn(DispatchTensor, T) -> DispatchTensor,
    ) -> M {
        let mut items: HashMap<_, _> =
            items.into_iter().map(|(slot, item)| (self.slots[slot].position, item)).collect();
        if items.is_empty() {
            return model;
        }
        map_floats(model, |position, old| match items.remove(&position) {
            Some(item) => new(old, item),
            None => old,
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

/// Converts on the host, since devices differ in which way they round.
fn rounded(value: &Tensor<1>, dtype: DType) -> Tensor<1> {
    let on_host = || {
        let (data, device) = value.clone().into_host().ok()?;
        Tensor::from_host(data.convert_dtype(dtype), device).ok()
    };
    // A tensor that cannot be read carries its error on.
    (value.dtype() != dtype).then(on_host).flatten().unwrap_or_else(|| value.clone().cast(dtype))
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
