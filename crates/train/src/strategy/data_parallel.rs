//! The two ways in which gradients leave while backward runs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use burn::module::Module;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;
use parking_lot::Mutex;

use super::hooks::{Passes, Strategy};
use crate::autograd::GradientOrdering;
use crate::gradients::Gradients;
use crate::parameters::Parameters;
use crate::reducer::Reducer;
use crate::rows::Segment;
use crate::sharding::Session;

/// Whole weights: their gradients land layer by layer, and the reducer sends them in buckets.
impl<M: Module> Strategy<M> for GradientOrdering {
    fn passes(&self, model: &M, inner: Passes<M>) -> CommResult<()> {
        self.run(model, inner)
    }
}

/// Sharded blocks (FSDP): each gathers its weights for a pass, and sums its own gradients.
pub(crate) struct FullySharded {
    session: Session,
    reducer: Arc<Mutex<Reducer>>,
    /// The slot of each `ParamId`.
    slots: HashMap<u64, usize>,
    /// From the passes until the step's samples are counted.
    rows: Mutex<Vec<(Vec<u64>, Segment)>>,
}

impl FullySharded {
    pub(crate) fn new(
        session: Session,
        reducer: Arc<Mutex<Reducer>>,
        parameters: &Parameters,
    ) -> Self {
        let slots = parameters.slots.iter().map(|slot| parameters.ids[slot.position]).zip(0..);
        Self { session, reducer, slots: slots.collect(), rows: Mutex::default() }
    }
}

impl<M: Module> Strategy<M> for FullySharded {
    fn groups(&self) -> Vec<ProcessGroup> {
        self.session.groups()
    }

    fn passes(&self, model: &M, inner: Passes<M>) -> CommResult<()> {
        self.rows.lock().clear();
        let sums = self.session.step(model, || inner(model))?;
        let own = sums.own.into_iter().filter_map(|(id, sum)| Some((*self.slots.get(&id)?, sum)));
        for (slot, sum) in BTreeMap::from_iter(own).into_iter().rev() {
            self.reducer.lock().add_shard(slot, sum);
        }
        self.rows.lock().extend(sums.rows.into_values());
        Ok(())
    }

    fn reduce(&self, _: &Parameters, gradients: &mut Gradients) -> CommResult<()> {
        for (ids, segment) in self.rows.lock().drain(..) {
            let parts = ids.iter().zip(segment.into_parts(gradients.samples.recip()));
            let parts = parts.filter_map(|(id, part)| Some((*self.slots.get(id)?, part?)));
            parts.for_each(|(slot, part)| gradients.add(slot, part));
        }
        Ok(())
    }
}
