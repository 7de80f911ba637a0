//! Copies the state of training to the host. Of each replicated region, one rank takes the copy.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use burn::Tensor;
use burn::module::Module;
use burn::tensor::TensorData;
use burn_pack::Reader;
use burnring_core::{CommError, CommResult, ErrorKind, Rank, dtype_name};
use burnring_group::{Payload, ProcessGroup};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::fields::{Read, fields};
use super::manifest::{
    EMA, Entry, MODEL, Manifest, Numbers, OUTER_MOMENTUM, OUTER_WEIGHTS, Part, STATISTICS,
    forecast_name, optimizer_prefix, state_name,
};
use super::notation::Number;
use super::state_probe::{Fields, RANK_FIELD, StateProbe};
use super::tensor_file::stored_type;
use super::{cbor, misfit, unrecordable};
use crate::hex::Hex;
use crate::outcome::agreed;
use crate::placement::{Holding, Region, answers_for, holdings};
use crate::replica::{Replica, SavedStates};

/// The named tensors of one rank's file.
pub(crate) type Shard = Vec<(String, TensorData)>;

/// What one rank adds to the manifest.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// Each with this rank's part, or with none if it is empty.
    pub(super) tensors: Vec<(String, Entry)>,
    optimizer: BTreeMap<String, Numbers>,
    algorithms: BTreeMap<String, String>,
    trained: BTreeSet<String>,
}

struct Held {
    holding: Holding,
    export_transposed: bool,
    read: Read,
}

/// Returns this rank's shard, and on rank 0 the manifest of all.
pub(crate) fn take<M: Module>(
    group: &ProcessGroup,
    replica: &Replica<M>,
    id: Hex,
) -> CommResult<(Shard, Option<Manifest>)> {
    replica.check_before_saving(group)?;
    if replica.progress.data_order.is_some_and(|data| data.stream.is_some()) {
        replica.shard_lengths.share(group)?;
    }
    // Under DiLoCo each replica has an optimizer of its own, and a checkpoint has room for one.
    let own = (replica.outer.replica == 0).then(|| held_by(replica));
    let (mut held, mut index) = agreed(group, own.transpose())?.unwrap_or_default();
    let forecast = agreed(group, cbor::encode(&replica.forecast).map_err(unrecordable))?;
    let SavedStates { holders, values } = replica.user_state.gather(group)?;
    held.push(Held::bytes(&forecast_name(group.rank()), forecast));
    if group.rank() == 0 {
        for (holder, bytes) in values {
            held.push(Held::bytes(&state_name(holder), bytes));
        }
    }
    let holdings: Vec<_> = held.iter().map(|held| held.holding.clone()).collect();
    let answers = answers_for(group, &holdings)?;

    let mut shard = Shard::new();
    let mut own = held.into_iter().zip(answers).filter(|(_, answers)| *answers);
    let copied = own.try_for_each(|(held, _)| held.copy(group.rank(), &mut shard, &mut index));
    agreed(group, copied)?;
    let indexes = group.gather_object(&index, 0)?;
    let manifest = indexes.map(|indexes| {
        let mut manifest =
            Manifest { id, shards: indexes.len(), states: holders, ..header(replica)? };
        indexes.into_iter().try_for_each(|index| index.add_to(&mut manifest))?;
        let whole = manifest.check().map_err(misfit);
        whole.map_err(|it| it.context("the ranks' pieces do not make up a model"))?;
        Ok(manifest)
    });
    Ok((shard, agreed(group, manifest.transpose())?))
}

/// All that this rank holds, also where other ranks have copies.
pub(super) fn take_own<M: Module>(replica: &Replica<M>, rank: Rank) -> CommResult<(Shard, Index)> {
    let (mut shard, (held, mut index)) = (Shard::new(), held_by(replica)?);
    held.into_iter().try_for_each(|held| held.copy(rank, &mut shard, &mut index))?;
    Ok((shard, index))
}

/// The scalars of a schedule's record.
pub(crate) fn numbers_of(record: burn::lr_scheduler::LrSchedulerRecord) -> CommResult<Numbers> {
    let reader = Reader::from_bytes(record.into_bytes().map_err(unrecordable)?);
    let scalars = reader.map_err(unrecordable)?.scalars().clone();
    Ok(scalars.into_iter().map(|(name, value)| (name, Number(value))).collect())
}

fn held_by<M: Module>(replica: &Replica<M>) -> CommResult<(Vec<Held>, Index)> {
    let mut index = Index { trained: replica.trained_names(), ..Index::default() };
    let (mut held, mut dtypes) = (Vec::new(), HashMap::new());
    for (field, read) in fields(replica.model()) {
        let holding = Holding { name: format!("{MODEL}{}", field.name), region: field.region };
        held.push(Held { holding, export_transposed: field.is_stored_transposed, read });
        dtypes.insert(field.name, field.dtype);
    }
    for (slot, value) in &replica.statistics {
        let holding = &replica.parameters.stepped[*slot];
        if dtypes[&holding.name] != value.dtype() {
            held.push(Held::flat(STATISTICS, holding, value.clone()));
        }
    }
    for (holding, slot) in holdings(replica.model()).iter().zip(&replica.parameters.slot_at) {
        let average = slot.and_then(|slot| replica.ema.get(&slot).cloned());
        held.extend(average.map(|average| Held::flat(EMA, holding, average)));
        let Some(outer) = slot.and_then(|slot| replica.outer.slots.get(&slot)) else { continue };
        for (prefix, values) in [(OUTER_WEIGHTS, &outer.weights), (OUTER_MOMENTUM, &outer.momentum)]
        {
            let data = TensorData::new(values.to_vec(), holding.region.shape.clone());
            held.push(Held::part(
                format!("{prefix}{}", holding.name),
                holding.region.clone(),
                data,
            ));
        }
    }

    let (optimizer, mut kept) = (replica.optimizer_state()?, BTreeMap::<_, Fields>::new());
    for tensor in optimizer.tensors {
        let name = optimizer_prefix(&tensor.parameter) + &tensor.field;
        held.push(Held::part(name, tensor.region, tensor.data));
        kept.entry(tensor.parameter).or_default().insert(tensor.field);
    }
    for scalar in optimizer.scalars {
        let numbers = index.optimizer.entry(scalar.parameter.clone()).or_default();
        if scalar.field != RANK_FIELD {
            numbers.insert(scalar.field.clone(), Number(scalar.value));
            kept.entry(scalar.parameter).or_default().insert(scalar.field);
        }
    }
    index.algorithms = StateProbe::of(replica).algorithms(&kept);
    Ok((held, index))
}

impl Held {
    fn part(name: String, region: Region, data: TensorData) -> Self {
        let read = Box::new(|| Ok(data));
        Self { holding: Holding { name, region }, export_transposed: false, read }
    }

    fn whole(name: &str, data: TensorData) -> Self {
        Self::part(name.to_owned(), Region::all(data.shape().as_slice()), data)
    }

    fn bytes(name: &str, bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self::whole(name, TensorData::new(bytes, [len]))
    }

    fn flat(prefix: &str, Holding { name, region }: &Holding, flat: Tensor<1>) -> Self {
        let holding = Holding { name: format!("{prefix}{name}"), region: region.clone() };
        let shape = region.shape.clone();
        let read = Box::new(|| {
            let (bytes, _, dtype) = flat.into_host()?.0.into_parts();
            Ok(TensorData::from_bytes(bytes, shape, dtype))
        });
        Self { holding, export_transposed: false, read }
    }

    fn copy(self, rank: usize, shard: &mut Shard, index: &mut Index) -> CommResult<()> {
        let Self { holding: Holding { name, region }, export_transposed, read } = self;
        let data = read().map_err(|error| error.context(format_args!("cannot read `{name}`")))?;
        let (dtype, mut parts) = (type_of(&name, &data)?, Vec::new());
        if region.len() > 0 {
            let xxh3 = Hex::of(data.as_bytes());
            parts.push(Part { shard: rank, start: region.start, shape: region.shape, xxh3 });
            shard.push((name.clone(), data));
        }
        index.tensors.push((name, Entry { dtype, shape: region.whole, export_transposed, parts }));
        Ok(())
    }
}

pub(crate) fn type_of(name: &str, data: &TensorData) -> CommResult<Dtype> {
    stored_type(data.dtype()).ok_or_else(|| {
        let dtype = dtype_name(data.dtype());
        CommError::new(ErrorKind::InvalidCall, format!("safetensors cannot hold `{name}`: {dtype}"))
    })
}

/// A manifest with no tensors yet.
pub(super) fn header<M: Module>(replica: &Replica<M>) -> CommResult<Manifest> {
    Ok(Manifest {
        run: replica.progress.lineage.run,
        ancestors: replica.progress.lineage.ancestors.clone(),
        id: Hex(0),
        shards: 0,
        seed: Some(Hex(replica.progress.seed)),
        position: replica.progress.position,
        skipped_in_a_row: replica.progress.skipped_in_a_row,
        loss_unit: replica.progress.loss_unit,
        loss_scale: replica.progress.loss_scale,
        learning_rate: replica.progress.learning_rate,
        trained: replica.progress.has_changed_model.then(BTreeSet::new),
        metric: None,
        data: replica.progress.data_order,
        shard_lengths: replica.shard_lengths.all(),
        schedule: numbers_of(replica.schedule.to_record())?,
        first_schedule: replica.first_record.clone().map(numbers_of).transpose()?,
        optimizer: BTreeMap::new(),
        algorithms: BTreeMap::new(),
        states: Vec::new(),
        tensors: BTreeMap::new(),
        trainers: Vec::new(),
    })
}

impl Index {
    pub(super) fn add_to(self, manifest: &mut Manifest) -> CommResult<()> {
        manifest.optimizer.extend(self.optimizer);
        manifest.algorithms.extend(self.algorithms);
        if let Some(trained) = &mut manifest.trained {
            trained.extend(self.trained);
        }
        for (name, mut own) in self.tensors {
            let parts = std::mem::take(&mut own.parts);
            let entry = manifest.tensors.entry(name.clone()).or_insert_with(|| own.clone());
            if (entry.dtype, &entry.shape) != (own.dtype, &own.shape) {
                return Err(misfit(format_args!(
                    "`{name}` is {} {:?} on one rank but {} {:?} on another",
                    entry.dtype, entry.shape, own.dtype, own.shape
                )));
            }
            entry.parts.extend(parts);
        }
        Ok(())
    }
}
