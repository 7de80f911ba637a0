//! Carries the state of training over to a model that the program has changed.

use std::collections::{BTreeSet, HashMap};

use burn::module::Module;
use burnring_core::CommResult;

use super::{Origin, Replica};
use crate::TrainerOptions;
use crate::parameters::{Role, Slot};
use crate::placement::holdings;

impl<M: Module> Replica<M> {
    /// A replica of the program's changed `model`, which has no state for any weight yet and will take rank 0's values.
    pub(crate) fn changed_to(&self, model: M, options: &TrainerOptions) -> Self {
        let mut changed = Self { origin: Origin::Founder, ..self.with_model(model, options) };
        changed.forget_optimizer_state();
        changed.progress.has_changed_model = true;
        changed
    }

    /// The names of this rank's fields that hold a trained weight.
    pub(crate) fn trained_names(&self) -> BTreeSet<String> {
        let is_weight = |slot: usize| self.parameters.slots[slot].role == Role::Weight;
        let fields = holdings(self.model()).into_iter().zip(&self.parameters.slot_at);
        fields.filter(|(_, slot)| slot.is_some_and(is_weight)).map(|(it, _)| it.name).collect()
    }

    /// Takes the optimizer's state and the average of each weight that `earlier` trained too, in the same shape.
    pub(crate) fn inherit(&mut self, earlier: &Self) -> CommResult<()> {
        let own: HashMap<_, _> = self.parameters.optimized().collect();
        let renamed = earlier.parameters.optimized().filter_map(|(id, old)| {
            Some((old.name, own.get(&id).filter(|new| new.region == old.region)?.name.clone()))
        });
        let names: HashMap<_, _> = renamed.collect();
        let rename = |name: &mut String| names.get(name).map(|new| name.clone_from(new)).is_some();
        let mut state = earlier.optimizer_state()?;
        state.tensors.retain_mut(|tensor| rename(&mut tensor.parameter));
        state.scalars.retain_mut(|scalar| rename(&mut scalar.parameter));
        self.optimizer = self.optimizer_from(state)?;

        let key = |of: &Self, slot: &Slot| (of.parameters.ids[slot.position], slot.shape.clone());
        let averages = earlier.ema.iter();
        let averages: HashMap<_, _> = averages
            .map(|(&slot, it)| (key(earlier, &earlier.parameters.slots[slot]), it))
            .collect();
        let average = |(index, slot): (usize, &Slot)| {
            let average = Clone::clone(*averages.get(&key(self, slot))?);
            Some((index, average.to_device(&slot.device).cast(slot.dtype)))
        };
        self.ema = self.parameters.slots.iter().enumerate().filter_map(average).collect();
        Ok(())
    }
}
