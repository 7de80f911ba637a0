//! The optimizer's state under the names and regions of the whole model.
//!
//! Burn shows it only as a record, whose keys are a `ParamId`, a dot and a field.

use std::collections::HashMap;
use std::fmt::Display;

use burn::Tensor;
use burn::lr_scheduler::module_lr_scheduler::{ModuleLearningRate, ModuleLrScheduler};
use burn::module::{Module, ParamGroup, ParamId};
use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, Device, TensorData};
use burn_pack::Scalar;
use burnring_core::{CommError, CommResult, ErrorKind, dtype_name};

use super::Replica;
use super::burnpack::Record;
use crate::floats::converted;
use crate::parameters::Parameters;
use crate::placement::{Holding, Region};
use crate::record_device::{RecordDevice, update_type};

#[derive(Default)]
pub(crate) struct OptimizerState {
    pub(crate) tensors: Vec<StateTensor>,
    pub(crate) scalars: Vec<StateScalar>,
}

pub(crate) struct StateTensor {
    pub(crate) parameter: String,
    pub(crate) field: String,
    /// A tensor with a value for each weight has their region. Any other is whole.
    pub(crate) region: Region,
    pub(crate) data: TensorData,
}

pub(crate) struct StateScalar {
    pub(crate) parameter: String,
    pub(crate) field: String,
    pub(crate) value: Scalar,
}

impl<M: Module> Replica<M> {
    /// Steps the schedule and the optimizer, with the flat gradients of the weights by slot.
    pub(super) fn step_optimizer(&mut self, gradients: Vec<Option<Tensor<1>>>) {
        let Parameters { slots, stepped, ids, devices, .. } = &self.parameters;
        let mut rate = self.schedule.step();
        if let Some(base) = self.progress.learning_rate {
            rate = with_base(&rate, base, &self.parameters);
        }
        self.last_rate = rate.base();
        self.sum_of_base_rates += rate.base();
        for ((sum, slot), holding) in self.sums_of_rates.iter_mut().zip(slots).zip(stepped) {
            *sum += rate.lr_from_param(ids[slot.position].into(), Some(&holding.name));
        }
        let updated = (0..slots.len()).filter(|&slot| gradients[slot].is_some());
        let stored = updated.map(|slot| (slot, slots[slot].stored));
        let wide = update_type(devices);
        let narrow: Vec<_> = stored.filter(|(_, dtype)| dtype.size() < wide.size()).collect();

        let model = self.take_model();
        let model = self.convert(model, narrow.iter().map(|&(slot, _)| (slot, wide)));
        let gradients = self.parameters.shape_gradients(&model, gradients);
        let model = self.optimizer.step(rate, model, gradients);
        self.model = Some(self.parameters.tie(self.convert(model, narrow)));
    }

    /// This rank's state. A weight that was never updated has none.
    pub(crate) fn optimizer_state(&self) -> CommResult<OptimizerState> {
        let stepped: HashMap<_, _> = self.parameters.optimized().collect();
        let named = |key: &str| {
            let (id, field) = key.split_once('.')?;
            Some((stepped.get(&id.parse().ok()?)?, field.to_owned()))
        };
        let record = Record::from_bytes(self.optimizer.into_bytes().map_err(unusable)?);
        let (record, mut state) = (record.map_err(unusable)?, OptimizerState::default());
        for (key, &value) in &record.scalars {
            if let Some((Holding { name, .. }, field)) = named(key) {
                state.scalars.push(StateScalar { parameter: name.clone(), field, value });
            }
        }
        for (key, data) in record.tensors {
            let shape = data.shape();
            let Some((Holding { name, region }, field)) = named(&key) else { continue };
            let is_like_weight = shape.as_slice() == region.shape();
            let region =
                if is_like_weight { region.clone() } else { Region::all(shape.as_slice()) };
            state.tensors.push(StateTensor { parameter: name.clone(), field, region, data });
        }
        // Burn's order is that of random ids.
        state.tensors.sort_by(|a, b| (&a.parameter, &a.field).cmp(&(&b.parameter, &b.field)));
        state.scalars.sort_by(|a, b| (&a.parameter, &a.field).cmp(&(&b.parameter, &b.field)));
        Ok(state)
    }

    /// The region of each weight that this rank's optimizer updates, unless it is empty.
    pub(crate) fn stepped_regions(&self) -> Vec<(String, Region)> {
        self.parameters.optimized().map(|(_, holding)| (holding.name, holding.region)).collect()
    }

    /// The optimizer with no other state than that of the [regions](Self::stepped_regions) in `state`.
    pub(crate) fn optimizer_from(&self, state: OptimizerState) -> CommResult<ModuleOptimizer> {
        let ids: HashMap<_, _> =
            self.parameters.optimized().map(|(id, holding)| (holding.name, id)).collect();
        self.check_loadable(state.tensors.iter().map(|tensor| tensor.data.dtype()))?;
        let mut record = Record::default();
        for StateTensor { parameter, field, data, .. } in state.tensors {
            let Some(&id) = ids.get(&parameter) else { continue };
            record.tensors.push((format!("{id}.{field}"), data));
        }
        let count = record.tensors.len();
        for StateScalar { parameter, field, value } in state.scalars {
            if let Some(id) = ids.get(&parameter) {
                record.scalars.insert(format!("{id}.{field}"), value);
            }
        }
        record.paths.extend(ids.into_iter().map(|(name, id)| (id.to_string(), name)));
        let optimizer = self.optimizer_with(record)?;
        // Burn drops what it cannot use without a word.
        if optimizer.to_record().len() != count {
            let message = "the saved state is that of another kind of optimizer";
            return Err(CommError::new(ErrorKind::Mismatch, message));
        }
        Ok(optimizer)
    }

    /// Refuses state with tensors of `dtypes` if Burn would load it in a type that it is not kept in.
    pub(super) fn check_loadable(&self, dtypes: impl IntoIterator<Item = DType>) -> CommResult<()> {
        let mut floats = dtypes.into_iter().filter(DType::is_float).peekable();
        let Some(loaded) = floats.peek().map(|_| self.loaded_dtype()) else { return Ok(()) };
        let wide = update_type(&self.parameters.devices);
        let kept = |dtype: DType| if dtype.size() < wide.size() { wide } else { dtype };
        let Some(odd) = floats.map(kept).find(|dtype| *dtype != loaded) else { return Ok(()) };
        let message = format!(
            "the optimizer has {} state, which Burn would load as {}. Call \
             `Device::flex().configure(FloatDType::{odd:?})` before the program makes any tensor",
            dtype_name(odd),
            dtype_name(loaded)
        );
        Err(CommError::new(ErrorKind::InvalidCall, message))
    }

    /// The optimizer with the state in `record`, which its next step moves to each weight's device.
    pub(super) fn optimizer_with(&self, record: Record) -> CommResult<ModuleOptimizer> {
        let _device = self.record_device();
        record.load_into(self.optimizer.clone()).map_err(unusable)
    }

    /// Burn converts every record to the float type of the device that it loads it on.
    pub(crate) fn loaded_dtype(&self) -> DType {
        let _device = self.record_device();
        Tensor::<1>::zeros([1], &Device::default()).dtype()
    }

    /// A default device with narrower floats than the optimizer's is passed over for the CPU.
    fn record_device(&self) -> RecordDevice {
        let mut devices = self.parameters.devices.clone();
        let wide = update_type(&devices);
        devices.retain(|device| DType::from(device.settings().float_dtype).size() >= wide.size());
        RecordDevice::for_model_on(&devices)
    }

    /// Gives the weights of some slots other types.
    fn convert(&self, model: M, dtypes: impl IntoIterator<Item = (usize, DType)>) -> M {
        self.parameters.replace(model, dtypes, converted)
    }
}

/// `rate` with another `base`, to which each parameter group keeps its ratio.
fn with_base(rate: &ModuleLearningRate, base: f64, parameters: &Parameters) -> ModuleLearningRate {
    let mut groups: HashMap<u64, Vec<ParamId>> = HashMap::new();
    for (slot, holding) in parameters.slots.iter().zip(&parameters.stepped) {
        let id = parameters.ids[slot.position].into();
        let ratio = rate.lr_from_param(id, Some(&holding.name)) / rate.base();
        if ratio != 1.0 && ratio.is_finite() {
            groups.entry(ratio.to_bits()).or_default().push(id);
        }
    }
    // Burn makes rates for groups only through a scheduler.
    let add = |all: ModuleLrScheduler, (ratio, ids)| {
        all.with_group(ParamGroup::from_ids(ids), base * f64::from_bits(ratio))
    };
    groups.into_iter().fold(base.into(), add).step()
}

fn unusable(error: impl Display) -> CommError {
    CommError::new(ErrorKind::Backend, format!("cannot convert the optimizer's record: {error}"))
}
