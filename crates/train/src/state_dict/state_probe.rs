//! Finds out which optimizer a parameter has. Burn neither names an optimizer nor says what state it
//! keeps, so this takes steps on tiny stand-ins.

use std::collections::{BTreeMap, BTreeSet};

use burn::Tensor;
use burn::module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::optim::{GradientsParams, ModuleOptimizer, OptimizerRecord};
use burn::tensor::{DType, Device, TensorData};
use burn_pack::Reader;
use burnring_core::CommResult;
use burnring_group::Payload;
use burnring_ir::TensorError;

use super::unrecordable;
use crate::names::NamedVisitor;
use crate::placement::Region;
use crate::replica::{OptimizerState, Replica, StateScalar, StateTensor};

/// Burn keeps this among each parameter's scalars. It follows from the parameter's shape.
pub(crate) const RANK_FIELD: &str = "__rank";

/// The names of the tensors and scalars in one parameter's state.
pub(crate) type Fields = BTreeSet<String>;

/// The state of both Adam and AdamW. With AMSGrad they have [`AMSGRAD`] too.
const ADAM: [&str; 3] = ["momentum.moment_1", "momentum.moment_2", TIME];
const AMSGRAD: &str = "momentum.max_moment_2";
const TIME: &str = "momentum.time";

/// The state of both SGD with momentum and Muon.
const MOMENTUM: [&str; 1] = ["momentum.velocity"];

pub(crate) struct StateProbe<'a, M> {
    replica: &'a Replica<M>,
    /// In the model's order.
    stand_ins: Vec<StandIn>,
}

/// A weight of zeros with the name, id and rank of a real one, and a length of 2 in each dimension.
struct StandIn {
    name: String,
    id: ParamId,
    dims: usize,
    device: Device,
    /// [`StandIn::update`] for its rank.
    update: fn(&Self, &mut ModuleOptimizer, Tensor<1>) -> Tensor<1>,
}

impl<'a, M: Module> StateProbe<'a, M> {
    pub(crate) fn of(replica: &'a Replica<M>) -> Self {
        Self { replica, stand_ins: Vec::new().walk(replica.model()) }
    }

    /// The parameters whose optimizer is another than the one that kept the `saved` fields and had
    /// the name in `algorithms`, each with the difference.
    pub(crate) fn differences(
        &self,
        mut saved: BTreeMap<String, Fields>,
        algorithms: &BTreeMap<String, String>,
    ) -> CommResult<Vec<(String, String)>> {
        let (fresh, mut differences) = (self.fresh_optimizer(), Vec::new());
        for stand_in @ StandIn { name, .. } in &self.stand_ins {
            let Some(fields) = saved.get(name).map(without_indexes) else { continue };
            let own = stand_in.fields(fresh.clone(), &fields)?;
            if own != fields {
                let (fields, own) = (Vec::from_iter(fields), Vec::from_iter(own));
                let difference = format!(
                    "its optimizer kept {fields:?} for `{name}`, but this one keeps {own:?}"
                );
                differences.push((name.clone(), difference));
                saved.remove(name);
            }
        }
        for (name, own) in self.algorithms(&saved) {
            if let Some(saved) = algorithms.get(&name).filter(|saved| **saved != own) {
                let difference = format!("the optimizer of `{name}` was {saved} and is now {own}");
                differences.push((name, difference));
            }
        }
        Ok(differences)
    }

    /// Names the optimizer of each parameter whose `kept` fields are those of two of Burn's, by a
    /// trait that no setting changes.
    ///
    /// - Muon mixes a matrix's values, so it moves one whose gradient is 0. SGD does not.
    /// - Without weight decay, Adam and AdamW differ only in their order of operations. AdamW
    ///   corrects the second moment's bias before it takes the root, so near the largest float it
    ///   overflows and makes no update. Adam does make one.
    pub(crate) fn algorithms(&self, kept: &BTreeMap<String, Fields>) -> BTreeMap<String, String> {
        let keeping = |wanted: &'static [&str]| {
            let stand_ins = self.stand_ins.iter().filter_map(|it| Some((it, kept.get(&it.name)?)));
            stand_ins.filter(move |(_, own)| own.iter().filter(|it| *it != AMSGRAD).eq(wanted))
        };
        let mut names = BTreeMap::new();
        if keeping(&ADAM).chain(keeping(&MOMENTUM)).next().is_none() {
            return names;
        }
        let dtype = self.replica.loaded_dtype();
        let root = dtype.finfo().map_or(0.0, |type_| 0.99 * type_.max.sqrt());
        let mut state = OptimizerState::default();
        keeping(&ADAM).for_each(|(it, fields)| it.add_adam_state(&mut state, fields, root, dtype));
        // An optimizer that cannot be tried is none of these, and that must not stop a save.
        let Ok(mut optimizer) = self.replica.optimizer_from(state) else { return names };

        let mut name =
            |stand_in: &StandIn, mut gradient: Vec<f64>, if_moved: &str, if_not: &str| {
                gradient.resize(stand_in.len(), 0.0);
                if let Ok(weights) = stand_in.step(&mut optimizer, gradient, dtype) {
                    let name = if weights[0].abs() > 0.0 { if_moved } else { if_not };
                    names.insert(stand_in.name.clone(), name.to_owned());
                }
            };
        keeping(&ADAM).for_each(|(it, _)| name(it, vec![root], "Adam", "AdamW"));
        keeping(&MOMENTUM).for_each(|(it, _)| name(it, vec![0.0, 1.0, 1.0, 1.0], "Muon", "SGD"));
        names
    }

    fn fresh_optimizer(&self) -> ModuleOptimizer {
        // A record replaces all state.
        self.replica.optimizer.clone().load_record(OptimizerRecord::default())
    }
}

impl NamedVisitor for Vec<StandIn> {
    fn float<const D: usize>(&mut self, name: String, param: &Param<Tensor<D>>) {
        let (id, device) = (param.id, param.lazy_device());
        self.push(StandIn { name, id, dims: D, device, update: StandIn::update::<D> });
    }
}

impl StandIn {
    fn len(&self) -> usize {
        1 << self.dims
    }

    /// The fields that a fresh `optimizer` keeps, as soon as they are the `expected` ones.
    fn fields(&self, mut optimizer: ModuleOptimizer, expected: &Fields) -> CommResult<Fields> {
        let mut step = || {
            self.step(&mut optimizer, vec![1.0; self.len()], DType::F32)?;
            CommResult::Ok(without_indexes(&fields_of(&optimizer)?))
        };
        // Some optimizers keep more from their second step on.
        step().and_then(|first| if first == *expected { Ok(first) } else { step() })
    }

    /// Adds the state of Adam after gradients that were all `gradient`.
    fn add_adam_state(
        &self,
        to: &mut OptimizerState,
        fields: &Fields,
        gradient: f64,
        dtype: DType,
    ) {
        let (shape, parameter) = (vec![2; self.dims], || self.name.clone());
        for (field, value) in [(RANK_FIELD, self.dims), (TIME, 0)] {
            let (field, value) = (field.to_owned(), value.into());
            to.scalars.push(StateScalar { parameter: parameter(), field, value });
        }
        for field in fields.iter().filter(|field| *field != TIME).cloned() {
            let value = if field.ends_with('1') { gradient } else { gradient * gradient };
            let data = TensorData::new(vec![value; self.len()], shape.clone()).convert_dtype(dtype);
            let region = Region::all(&shape);
            to.tensors.push(StateTensor { parameter: parameter(), field, region, data });
        }
    }

    /// The weights after a step with this flat `gradient`.
    fn step(
        &self,
        optimizer: &mut ModuleOptimizer,
        gradient: Vec<f64>,
        dtype: DType,
    ) -> CommResult<Vec<f64>> {
        let (weights, _) = TensorError::catching(|| {
            let gradient = TensorData::new(gradient, [self.len()]);
            let gradient = Tensor::from_data(gradient, (&self.device, dtype));
            (self.update)(self, optimizer, gradient).into_host()
        })?;
        Ok(weights.iter::<f64>().collect())
    }

    fn update<const D: usize>(
        &self,
        optimizer: &mut ModuleOptimizer,
        flat: Tensor<1>,
    ) -> Tensor<1> {
        let (gradient, mut gradients) = (flat.reshape([2; D]), GradientsParams::new());
        let param = Param::initialized(self.id, gradient.zeros_like().require_grad());
        gradients.register(self.id, gradient.without_autodiff());
        let updated = optimizer.step(1.0, Named { name: self.name.clone(), param }, gradients);
        updated.param.val().without_autodiff().reshape([self.len()])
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
