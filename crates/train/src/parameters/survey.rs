//! Finds out what each of a model's tensors is.

use std::collections::HashMap;

use burn::Tensor;
use burn::module::{Module, Param, ParamId};
use burn::tensor::{Bool, DType, Device, Int};
use burnring_core::dtype_name;

use super::{Parameters, Role, Slot, Split};
use crate::agreement::Fact;
use crate::floats::{HOST_BOOL, find_statistics};
use crate::names::NamedVisitor;
use crate::placement::{Holding, Region, current_shard, region_of};

impl Parameters {
    pub(crate) fn of<M: Module>(model: &M) -> Self {
        let survey = Survey {
            parameters: Self::default(),
            is_statistic: find_statistics(model),
            holders: HashMap::new(),
        };
        survey.walk(model).parameters
    }
}

struct Survey {
    parameters: Parameters,
    is_statistic: Vec<bool>,
    /// The first field that holds each parameter.
    holders: HashMap<ParamId, Holder>,
}

struct Holder {
    name: String,
    layout: (Region, bool, DType, Device),
    slot: Option<usize>,
}

impl Survey {
    fn describe(&mut self, name: &str, role: &str, dtype: DType, shape: &str, device: &Device) {
        let devices = &mut self.parameters.devices;
        let place = match devices.iter().position(|known| known == device) {
            Some(index) => index,
            None => {
                devices.push(device.clone().without_autodiff());
                devices.len() - 1
            }
        };
        let mut value = format!("{role} {} {shape}", dtype_name(dtype));
        if place > 0 {
            value += &format!(" on the model's device {place}");
        }
        self.parameters.facts.push(Fact::new(format!("`{name}`"), value));
    }

    fn add_slot<const D: usize>(&mut self, name: &str, role: Role, tensor: &Tensor<D>) -> usize {
        let dtype = if tensor.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let (len, region) = (tensor.shape().num_elements(), region_of(&tensor.dims()));
        let shard = current_shard();
        self.parameters.stepped.push(Holding { name: name.to_owned(), region });
        self.parameters.slots.push(Slot {
            role,
            split: if shard.is_some() { Split::Weight } else { Split::Nothing },
            len,
            shape: shard.map_or_else(|| tensor.dims().to_vec(), |shard| shard.shape),
            is_owner: None,
            own: 0..len,
            dtype,
            sent: dtype,
            stored: if role == Role::Weight { tensor.dtype() } else { dtype },
            in_model: tensor.dtype(),
            device: tensor.device().without_autodiff(),
            position: self.parameters.slot_at.len(),
        });
        self.parameters.slots.len() - 1
    }
}

impl NamedVisitor for Survey {
    fn float<const D: usize>(&mut self, name: String, param: &Param<Tensor<D>>) {
        let tensor = param.val();
        let (region, shard) = (region_of(&tensor.dims()), current_shard());
        self.parameters.has_pieces |= shard.is_some() || !region.is_all();
        // What the ranks have in common. A shard has its slot even on a rank that holds none of it.
        let (shape, len) = match &shard {
            Some(shard) => (format!("{:?}, sharded", shard.shape), shard.shape.iter().product()),
            None => (region.to_string(), region.len()),
        };
        let layout = (region, shard.is_some(), tensor.dtype(), tensor.device());
        let (role, slot) = if len == 0 {
            ("empty".to_owned(), None)
        } else if self.is_statistic[self.parameters.slot_at.len()] {
            ("running".to_owned(), Some(self.add_slot(&name, Role::Statistic, &tensor)))
        } else if !tensor.is_require_grad() {
            ("frozen".to_owned(), None)
        } else if let Some(first) = self.holders.get(&param.id) {
            if first.slot.is_none() || first.layout != layout {
                self.parameters.defect = Some(format!(
                    "`{name}` has the `ParamId` of `{0}`, which is frozen or has another shape, \
                     type or device, or is split otherwise, so the optimizer would update `{0}` in \
                     its place. Give one of them its own, with `Param::from_tensor`",
                    first.name
                ));
            }
            (format!("tied to `{}`,", first.name), first.slot)
        } else {
            ("trainable".to_owned(), Some(self.add_slot(&name, Role::Weight, &tensor)))
        };
        self.describe(&name, &role, layout.2, &shape, &layout.3);
        self.holders.entry(param.id).or_insert(Holder { name, layout, slot });
        self.parameters.slot_at.push(slot);
        self.parameters.ids.push(param.id.val());
    }

    fn int<const D: usize>(&mut self, name: String, param: &Param<Tensor<D, Int>>) {
        self.describe(
            &name,
            "constant",
            param.dtype(),
            &format!("{:?}", param.dims()),
            &param.device(),
        );
    }

    fn bool<const D: usize>(&mut self, name: String, param: &Param<Tensor<D, Bool>>) {
        self.describe(
            &name,
            "constant",
            HOST_BOOL,
            &format!("{:?}", param.dims()),
            &param.device(),
        );
    }
}
