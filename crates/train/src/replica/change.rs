//! Carries the state of training over to a model that the program has changed.

use std::collections::HashMap;

use burn::module::Module;
use burn::optim::OptimizerRecord;
use burnring_core::CommResult;

use super::Replica;
use crate::TrainerOptions;
use crate::parameters::Slot;

impl<M: Module> Replica<M> {
    /// A replica of `model` that has come as far as this one, and has no state for any weight yet.
    pub(crate) fn with_model(&self, model: M, options: &TrainerOptions) -> Self {
        let optimizer = self.optimizer.clone().load_record(OptimizerRecord::default());
        Self {
            first_schedule: self.first_schedule.clone(),
            first_record: self.first_record.clone(),
            user_state: self.user_state.clone(),
            progress: self.progress.clone(),
            shard_lengths: self.shard_lengths.clone(),
            owners: self.owners.clone(),
            shares_updates: self.shares_updates,
            ..Self::new(model, optimizer, self.schedule.clone(), options, false)
        }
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
