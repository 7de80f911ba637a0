//! The exponential moving average of the weights.

use burn::module::Module;

use super::Replica;
use crate::floats::bare;

impl<M: Module> Replica<M> {
    pub(crate) fn update_ema(&mut self) {
        let Some(decay) = self.ema_decay else { return };
        let slots = &self.parameters.slots;
        for (slot, weight) in self.weights().into_iter().filter(|(slot, _)| slots[*slot].len > 0) {
            let weight = bare(weight).cast(slots[slot].dtype);
            let average = match self.ema.remove(&slot) {
                Some(average) => average.clone() + (weight - average) * (1.0 - decay),
                None => weight,
            };
            self.ema.insert(slot, average);
        }
    }

    /// The validation copy of the model, with the averages in place of the weights.
    pub(crate) fn ema_model(&self) -> M {
        let averages = Vec::from_iter(self.ema.clone());
        self.parameters.tie(self.parameters.set(self.model().valid(), &averages))
    }
}
