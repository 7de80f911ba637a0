//! Reads and checks all that a rank needs of a checkpoint, before any of it is put in place.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Bound::{Included, Unbounded};
use std::path::Path;

use burn::Tensor;
use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::module::Module;
use burn::optim::ModuleOptimizer;
use burn::tensor::{DType, TensorData};
use burnring_core::{CommResult, Rank, warn};
use burnring_group::ProcessGroup;

use super::fields::{Field, Read, fields, fill};
use super::folder::Folder;
use super::manifest::{
    EMA, LOSSES, MODEL, Manifest, OUTER_MOMENTUM, OUTER_WEIGHTS, STATISTICS, forecast_name,
    optimizer_prefix, state_name,
};
use super::runs::copy;
use super::shards::Shards;
use super::snapshot::numbers_of;
use super::state_probe::{Fields, RANK_FIELD, StateProbe};
use super::tensor_file::{burn_type, value_size};
use super::{RESET_ADVICE, cbor, fit, misfit, schedule, unusable, user_state};
use crate::data::{DataOrder, ShardLengths};
use crate::outcome::agreed;
use crate::parameters::{Role, Slot};
use crate::placement::{Holding, Region, holdings};
use crate::replica::{Forecast, OuterSlot};
use crate::replica::{OptimizerState, RankState, Replica, SavedStates, StateScalar, StateTensor};

/// This rank's part of a checkpoint, on the host.
pub(crate) struct Loaded {
    manifest: Manifest,
    weights: HashMap<String, TensorData>,
    /// By prefix and slot, what was saved [apart](flat) from the model.
    flat: HashMap<(&'static str, usize), TensorData>,
    optimizer: ModuleOptimizer,
    schedule: ModuleLrScheduler,
    losses: Vec<f64>,
    forecast: Forecast,
    pub(crate) user_state: RankState,
}

/// The newest checkpoint that any rank sees.
pub(crate) struct Found {
    pub(crate) folder: Folder,
    /// The first rank that sees it. Hosts may come in another order than when it was saved.
    finder: Rank,
}

/// Regions of a checkpoint's tensors by name, or their bytes.
pub(super) type Wanted<T> = BTreeMap<String, T>;

impl Found {
    pub(crate) fn in_directory(group: &ProcessGroup, path: &Path) -> CommResult<Option<Self>> {
        let own = agreed(group, Folder::newest(path))?;
        let all = group.all_gather_object(&own.map(|(updates, _)| updates.ok_or(())))?;
        let Some(newest) = all.iter().flatten().max() else {
            // Whoever names one checkpoint does not mean to start afresh.
            let named = Some(Folder(path.to_owned())).filter(Folder::is_named_as_step);
            return agreed(
                group,
                named.map_or(Ok(None), |it| Err(unusable(&it.manifest(), "is missing"))),
            );
        };
        let finder = all.iter().position(|theirs| theirs.as_ref() == Some(newest)).unwrap_or(0);
        let folder = newest.map_or_else(|()| Folder(path.to_owned()), |n| Folder::of_step(path, n));
        Ok(Some(Self { folder, finder }))
    }

    pub(crate) fn manifest(&self, group: &ProcessGroup) -> CommResult<Manifest> {
        let own = (group.rank() == self.finder).then(|| Manifest::read(&self.folder.manifest()));
        group.broadcast_object(agreed(group, own.transpose())?.as_ref(), self.finder)
    }
}

/// How the ranks read a checkpoint.
pub(crate) struct Reading<'a> {
    pub(crate) group: &'a ProcessGroup,
    pub(crate) found: &'a Found,
    pub(crate) is_gathered: bool,
    pub(crate) allows_reset: bool,
}

impl Reading<'_> {
    /// Reads the state of one trainer, whose tensors have `prefix` in the shards.
    pub(crate) fn load<M: Module>(
        &self,
        replica: &Replica<M>,
        manifest: &Manifest,
        prefix: &str,
        data: Option<DataOrder>,
    ) -> CommResult<Loaded> {
        let Self { group, found, is_gathered, allows_reset } = *self;
        let continues = |data: DataOrder| data.check_continues(manifest.data, manifest.position);
        let needs = Needs::of(group, replica, manifest, allows_reset)?;
        agreed(group, data.map_or(Ok(()), continues))?;
        let mut shards = Shards::new(&found.folder, manifest, prefix);
        let bytes = match is_gathered {
            true => self.read_for_all(manifest, &mut shards, &needs.regions)?,
            false => {
                let read =
                    |(name, region): (&String, _)| Ok((name.clone(), shards.read(name, region)?));
                agreed(group, needs.regions.iter().map(read).collect())?
            }
        };
        let stepped = needs.stepped.clone();
        let loaded = agreed(group, needs.filled(group, replica, bytes))?;
        loaded.warn_of_unused_state(group, &stepped, replica.ema_decay.is_some())?;
        Ok(loaded)
    }

    /// Has the finder read each tensor once and send it to all, who keep their region of it.
    fn read_for_all(
        &self,
        manifest: &Manifest,
        shards: &mut Shards,
        wanted: &Wanted<Region>,
    ) -> CommResult<Wanted<Vec<u8>>> {
        let (group, finder, mut kept) = (self.group, self.found.finder, Wanted::new());
        for (name, entry) in &manifest.tensors {
            let (all, size) = (Region::all(&entry.shape), value_size(entry.dtype));
            let own = (group.rank() == finder).then(|| shards.read(name, &all));
            let own = agreed(group, own.transpose())?;
            let mut whole = own.unwrap_or_else(|| vec![0; all.len() * size]);
            group.broadcast_in_place(&mut whole, finder)?;
            if let Some(region) = wanted.get(name) {
                let mut bytes = vec![0; region.len() * size];
                copy((&all, &whole), (region, &mut bytes), size);
                kept.insert(name.clone(), bytes);
            }
        }
        Ok(kept)
    }
}

/// What a rank needs of the state that a manifest describes.
pub(super) struct Needs<'a> {
    manifest: &'a Manifest,
    fields: Vec<(Field, Read)>,
    /// The regions of the weights whose optimizer goes on from that state.
    stepped: Vec<(String, Region)>,
    pub(super) regions: Wanted<Region>,
    allows_reset: bool,
}

impl<'a> Needs<'a> {
    /// Refuses a state that does not fit the models of `group`. Every rank must call it.
    pub(super) fn of<M: Module>(
        group: &ProcessGroup,
        replica: &Replica<M>,
        manifest: &'a Manifest,
        allows_reset: bool,
    ) -> CommResult<Self> {
        let fields = fields(replica.model());
        let described = Vec::from_iter(fields.iter().map(|field| &field.0));
        fit::check_model(group, manifest, &described)?;
        if !allows_reset {
            agreed(group, fit::check_trained(manifest, &described, &replica.trained_names()))?;
        }
        let stepped = agreed(group, continued(manifest, replica, allows_reset))?;
        let regions = agreed(group, wanted(group, manifest, replica, &fields, &stepped))?;
        Ok(Self { manifest, fields, stepped, regions, allows_reset })
    }

    /// `bytes` has those of each of the regions.
    pub(super) fn filled<M: Module>(
        self,
        group: &ProcessGroup,
        replica: &Replica<M>,
        bytes: Wanted<Vec<u8>>,
    ) -> CommResult<Loaded> {
        let Self { manifest, fields, stepped, regions, allows_reset } = self;
        Tensors { manifest, regions, bytes }.into_loaded(
            group,
            replica,
            fields,
            &stepped,
            allows_reset,
        )
    }
}

impl Loaded {
    /// Returns the position in the data.
    pub(crate) fn put_into<M: Module>(mut self, replica: &mut Replica<M>) -> u64 {
        replica.replace_model(|model| fill(model, |field| self.weights.remove(&field.name)));
        for (slot, value) in &mut replica.statistics {
            if let Some(data) = self.flat.remove(&(STATISTICS, *slot)) {
                *value = Tensor::from_data(data, (&value.device(), value.dtype()));
            }
        }
        replica.ema.clear();
        replica.outer.slots.clear();
        for (index, Slot { device, dtype, .. }) in replica.parameters.slots.iter().enumerate() {
            let mut take = |prefix| self.flat.remove(&(prefix, index));
            replica
                .ema
                .extend(take(EMA).map(|data| (index, Tensor::from_data(data, (device, *dtype)))));
            if let Some((weights, momentum)) = take(OUTER_WEIGHTS).zip(take(OUTER_MOMENTUM)) {
                let [weights, momentum] =
                    [weights, momentum].map(|data| data.iter::<f32>().collect());
                replica.outer.slots.insert(index, OuterSlot { weights, momentum });
            }
        }
        replica.shard_lengths = ShardLengths::default();
        replica.shard_lengths.extend(self.manifest.shard_lengths.iter().copied());
        (replica.optimizer, replica.schedule) = (self.optimizer, self.schedule);
        replica.progress.lineage.resume(&self.manifest, self.losses.len() as u64);
        let Manifest { position, skipped_in_a_row, data, .. } = self.manifest;
        let progress = &mut replica.progress;
        (progress.position, progress.data_order) = (position, data);
        (progress.losses, progress.skipped_in_a_row) = (self.losses, skipped_in_a_row);
        progress.seed = self.manifest.seed.map_or(progress.seed, |seed| seed.0);
        (progress.loss_unit, progress.last_step) = (self.manifest.loss_unit, None);
        progress.loss_scale =
            progress.loss_scale.map(|own| self.manifest.loss_scale.unwrap_or(own));
        progress.learning_rate = self.manifest.learning_rate;
        progress.has_changed_model = self.manifest.trained.is_some();
        replica.forecast = self.forecast;
        position
    }

    /// Names the saved state that the program has no use for, and that later saves will lack.
    fn warn_of_unused_state(
        &self,
        group: &ProcessGroup,
        stepped: &[(String, Region)],
        keeps_ema: bool,
    ) -> CommResult<()> {
        let Self { manifest, schedule, losses, .. } = self;
        let has_state =
            |name: &&str| saved_fields(manifest, name).is_some_and(|it| !it.1.is_empty());
        let saved = manifest.optimizer.keys().map(String::as_str).filter(has_state);
        let own = stepped.iter().map(|(name, _)| name.as_str());
        let unused = fit::held_by_none(group, saved.collect(), own.collect())?;
        if group.rank() != 0 {
            return Ok(());
        }
        if let [first, more @ ..] = &unused[..] {
            warn(format_args!(
                "the run resumes without the optimizer's saved state for `{first}` and {} more \
                 weights, which are now frozen, tied to others or under another optimizer",
                more.len()
            ));
        }
        if !keeps_ema && manifest.tensors.keys().any(|name| name.starts_with(EMA)) {
            warn(
                "the run resumes without the saved moving average, since `TrainerOptions::ema` is not set",
            );
        }
        if let Some(rate) = manifest.learning_rate {
            warn(format_args!(
                "the run resumes with the learning rate {rate}, which was set in place of the \
                 schedule's. `set_learning_rate(None)` returns to the schedule"
            ));
        } else if numbers_of(schedule.to_record()).is_ok_and(|own| own != manifest.schedule) {
            warn(format_args!(
                "the schedule is not the one that was saved. The run resumes with this program's, \
                 as it stands after {} steps",
                losses.len()
            ));
        }
        Ok(())
    }
}

fn continued<M: Module>(
    manifest: &Manifest,
    replica: &Replica<M>,
    allows_reset: bool,
) -> CommResult<Vec<(String, Region)>> {
    let mut stepped = replica.stepped_regions();
    let saved = stepped.iter().filter_map(|(name, _)| saved_fields(manifest, name));
    let differences = StateProbe::of(replica).differences(saved.collect(), &manifest.algorithms)?;
    if let (Some((_, difference)), false) = (differences.first(), allows_reset) {
        return Err(misfit(format_args!("{difference}. {RESET_ADVICE}")));
    }
    let reset: HashSet<_> = differences.iter().map(|(name, _)| name).collect();
    stepped.retain(|(name, _)| !reset.contains(name));
    Ok(stepped)
}

/// The tensors of the optimizer's state for `parameter`, each with its name and its field's.
fn state_of<'a>(manifest: &'a Manifest, parameter: &str) -> Vec<(&'a String, &'a str)> {
    let prefix = optimizer_prefix(parameter);
    let later = manifest.tensors.range::<str, _>((Included(prefix.as_str()), Unbounded));
    later.map_while(|(name, _)| Some((name, name.strip_prefix(&prefix)?))).collect()
}

fn saved_fields(manifest: &Manifest, parameter: &str) -> Option<(String, Fields)> {
    let scalars = manifest.optimizer.get(parameter)?.keys().cloned();
    let tensors = state_of(manifest, parameter).into_iter().map(|(_, field)| field.to_owned());
    Some((parameter.to_owned(), scalars.chain(tensors).collect()))
}

/// The running statistics, moving averages and outer state that were saved apart from the model, and that this
/// run has a use for. Each has its prefix and slot, its saved name and this rank's region.
fn flat<M: Module>(
    manifest: &Manifest,
    replica: &Replica<M>,
) -> Vec<((&'static str, usize), Holding)> {
    let (held, mut saved) = (holdings(replica.model()), Vec::new());
    for (index, slot) in replica.parameters.slots.iter().enumerate().filter(|(_, it)| it.len > 0) {
        let (own, is_weight) = (&held[slot.position], slot.role == Role::Weight);
        for (prefix, is_used, Holding { name, region }) in [
            (STATISTICS, !is_weight, &replica.parameters.stepped[index]),
            (EMA, is_weight && replica.ema_decay.is_some(), own),
            (OUTER_WEIGHTS, replica.outer.is_used, own),
            (OUTER_MOMENTUM, replica.outer.is_used, own),
        ] {
            let name = format!("{prefix}{name}");
            let entry = manifest.tensors.get(&name).filter(|_| is_used);
            if entry.is_some_and(|it| {
                it.shape == region.whole && burn_type(it.dtype) == Some(slot.dtype)
            }) {
                saved.push(((prefix, index), Holding { name, region: region.clone() }));
            }
        }
    }
    saved
}

fn wanted<M: Module>(
    group: &ProcessGroup,
    manifest: &Manifest,
    replica: &Replica<M>,
    fields: &[(Field, Read)],
    stepped: &[(String, Region)],
) -> CommResult<Wanted<Region>> {
    let mut wanted: Wanted<_> =
        fields.iter().map(|(it, _)| (format!("{MODEL}{}", it.name), it.region.clone())).collect();
    for (parameter, region) in stepped {
        for (name, _) in state_of(manifest, parameter) {
            let shape = &manifest.tensors[name].shape;
            let region = match (*shape == region.whole, region.is_all()) {
                (true, _) => region.clone(),
                (false, true) if shape.len() == region.whole.len() => Region::all(shape),
                _ => {
                    return Err(misfit(format_args!("`{name}` is {shape:?}, and has no {region}")));
                }
            };
            wanted.insert(name.clone(), region);
        }
    }
    wanted.extend(flat(manifest, replica).into_iter().map(|(_, it)| (it.name, it.region)));
    let states = manifest.states.iter().flatten().map(|it| state_name(*it));
    for name in states.chain([forecast_name(group.rank()), LOSSES.into()]) {
        let entry = manifest.tensors.get(&name);
        wanted.extend(entry.map(|entry| (name, Region::all(&entry.shape))));
    }
    Ok(wanted)
}

/// What a rank has read.
struct Tensors<'a> {
    manifest: &'a Manifest,
    regions: Wanted<Region>,
    bytes: Wanted<Vec<u8>>,
}

impl Tensors<'_> {
    fn take(&mut self, name: &str) -> CommResult<(Vec<u8>, DType)> {
        let dtype = self.manifest.tensors.get(name).and_then(|entry| burn_type(entry.dtype));
        self.bytes.remove(name).zip(dtype).ok_or_else(|| misfit(format_args!("it lacks `{name}`")))
    }

    fn into_loaded<M: Module>(
        mut self,
        group: &ProcessGroup,
        replica: &Replica<M>,
        fields: Vec<(Field, Read)>,
        stepped: &[(String, Region)],
        allows_reset: bool,
    ) -> CommResult<Loaded> {
        let weights = self.weights(fields)?;
        fit::check_ties(replica.model(), &weights)?;
        let flat =
            flat(self.manifest, replica).into_iter().map(|(key, Holding { name, region })| {
                let (bytes, dtype) = self.take(&name)?;
                Ok((key, TensorData::from_bytes_vec(bytes, [region.len()], dtype)))
            });
        let flat = flat.collect::<CommResult<_>>()?;
        let optimizer = replica.optimizer_from(self.optimizer_state(stepped)?)?;
        let (losses, _) = self.take(LOSSES)?;
        let losses = Vec::from_iter(losses.as_chunks().0.iter().copied().map(f64::from_le_bytes));
        let (first, updates) = (&replica.first_schedule, losses.len());
        let schedule = match schedule::resumed(self.manifest, first, updates) {
            Err(_) if allows_reset => schedule::replayed(first, updates),
            resumed => resumed,
        }?;
        let user_state = user_state::resumed(group, self.user_states()?);
        let forecast = self.bytes.get(&forecast_name(group.rank())).map(|it| cbor::decode(it));
        let forecast = forecast.transpose().map_err(misfit)?.unwrap_or_default();
        let manifest = self.manifest.clone();
        Ok(Loaded { manifest, weights, flat, optimizer, schedule, losses, forecast, user_state })
    }

    fn weights(&mut self, fields: Vec<(Field, Read)>) -> CommResult<HashMap<String, TensorData>> {
        let mut weights = HashMap::new();
        for (field, read) in fields {
            let (bytes, dtype) = self.take(&format!("{MODEL}{}", field.name))?;
            if !field.is_quantized() {
                weights.insert(field.name.clone(), field.values(bytes, dtype)?);
            } else if read()?.as_bytes() != bytes {
                return Err(misfit(format_args!(
                    "`{}` is quantized, so it cannot be loaded, and it differs from the \
                     checkpoint's. Build the model from the same weights",
                    field.name
                )));
            }
        }
        Ok(weights)
    }

    fn user_states(&mut self) -> CommResult<SavedStates> {
        let holders = self.manifest.states.clone();
        let distinct: HashSet<_> = holders.iter().flatten().copied().collect();
        let values = distinct.into_iter().map(|rank| Ok((rank, self.take(&state_name(rank))?.0)));
        Ok(SavedStates { values: values.collect::<CommResult<_>>()?, holders })
    }

    fn optimizer_state(&mut self, stepped: &[(String, Region)]) -> CommResult<OptimizerState> {
        let mut state = OptimizerState::default();
        for (parameter, region) in stepped {
            let Some(numbers) = self.manifest.optimizer.get(parameter) else { continue };
            let numbers = numbers.iter().map(|(field, number)| (field.clone(), number.0));
            for (field, value) in numbers.chain([(RANK_FIELD.into(), region.whole.len().into())]) {
                state.scalars.push(StateScalar { parameter: parameter.clone(), field, value });
            }
            for (name, field) in state_of(self.manifest, parameter) {
                let ((bytes, dtype), region) = (self.take(name)?, self.regions[name].clone());
                let data = TensorData::from_bytes_vec(bytes, region.shape.clone(), dtype);
                let (parameter, field) = (parameter.clone(), field.to_owned());
                state.tensors.push(StateTensor { parameter, field, region, data });
            }
        }
        Ok(state)
    }
}
