//! Finds out which state an optimizer keeps for a parameter. Only a step shows that, so it takes
//! steps on a tiny stand-in.

use std::collections::{BTreeMap, BTreeSet};

use burn::Tensor;
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::tensor::Device;
use burn_pack::Reader;
use burnring_core::CommResult;
use burnring_ir::TensorError;

use super::misfit;
use super::snapshot::{RANK_FIELD, unrecordable};
use crate::names::NamedVisitor;

/// The names of the tensors and scalars in one parameter's state.
pub(super) type Fields = BTreeSet<String>;

/// Checks that `optimizer` keeps the `saved` fields for each parameter of `model` that has any.
pub(super) fn check_optimizer(
    optimizer: &ModuleOptimizer,
    model: &impl Module,
    saved: BTreeMap<String, Fields>,
) -> CommResult<()> {
    // A record replaces all state.
    let optimizer = optimizer.clone().load_record(OptimizerRecord::default());
    Rehearsal { optimizer, saved, outcome: Ok(()) }.walk(model).outcome
}

struct Rehearsal {
    optimizer: ModuleOptimizer,
    saved: BTreeMap<String, Fields>,
    outcome: CommResult<()>,
}

impl Rehearsal {
    fn check<const D: usize>(&self, param: &Param<Tensor<D>>, name: String) -> CommResult<()> {
        let Some(saved) = self.saved.get(&name).map(without_indexes) else { return Ok(()) };
        let ones = Tensor::<D>::ones([2; D], &param.lazy_device());
        let param = Param::initialized(param.id, ones.clone().require_grad());
        let (mut optimizer, mut own) = (self.optimizer.clone(), Fields::new());
        // Some optimizers keep more from their second step on.
        for _ in 0..2 {
            let mut gradients = GradientsParams::new();
            gradients.register(param.id, ones.clone().without_autodiff());
            let stand_in = Named { name: name.clone(), param: param.clone() };
            TensorError::catching(|| Ok(optimizer.step(1.0, stand_in, gradients)))?;
            own = without_indexes(&fields_of(&optimizer)?);
            if own == saved {
                return Ok(());
            }
        }
        Err(misfit(format_args!(
            "its optimizer kept {:?} for `{name}`, but this one keeps {:?}",
            Vec::from_iter(saved),
            Vec::from_iter(own)
        )))
    }
}

impl NamedVisitor for Rehearsal {
    fn float<const D: usize>(&mut self, name: String, param: &Param<Tensor<D>>) {
        if self.outcome.is_ok() {
            self.outcome = self.check(param, name);
        }
    }
}

/// The fields of an optimizer that has stepped one parameter.
fn fields_of(optimizer: &ModuleOptimizer) -> CommResult<Fields> {
    let record = Reader::from_bytes(optimizer.into_bytes().map_err(unrecordable)?);
    let record = record.map_err(unrecordable)?;
    let keys = record.scalars().keys().map(String::as_str).chain(record.tensor_names());
    let fields = keys.filter_map(|key| Some(key.split_once('.')?.1));
    Ok(fields.filter(|field| *field != RANK_FIELD).map(str::to_owned).collect())
}

/// A list in the state may grow with every step.
fn without_indexes(fields: &Fields) -> Fields {
    let is_name = |segment: &&str| segment.parse::<usize>().is_err();
    fields.iter().map(|field| Vec::from_iter(field.split('.').filter(is_name)).join(".")).collect()
}

/// One parameter under its full name, by which an optimizer's groups may choose it.
#[derive(Clone, Debug)]
struct Named<const D: usize> {
    name: String,
    param: Param<Tensor<D>>,
}

impl<const D: usize> Module for Named<D> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        visitor.enter_module(&self.name, "Named");
        self.param.visit(visitor);
        visitor.exit_module(&self.name, "Named");
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        mapper.enter_module(&self.name, "Named");
        let param = Module::map(self.param, mapper);
        mapper.exit_module(&self.name, "Named");
        Self { param, ..self }
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.param.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self { param: self.param.fork(device), ..self }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { param: self.param.to_device(device), ..self }
    }

    fn train(self) -> Self {
        Self { param: self.param.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { param: self.param.valid(), name: self.name.clone() }
    }

    fn materialize(self) -> Self {
        self
    }
}
