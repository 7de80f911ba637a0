use burn::backend::TensorMetadata;
use burn::module::Module;
use burnring_core::CommResult;

use super::hooks::{Passes, Strategy};
use crate::floats::{TensorMeta, bare, floats, map_floats};
use crate::parameters::{Parameters, Role};
use crate::precision::Precision;

/// Runs the passes on a narrow copy of the model. The reducer widens each gradient as it lands, and sharded
/// blocks gather the narrow rows that they find.
pub(crate) struct MixedPrecision {
    precision: Precision,
    /// The positions of the running statistics, in rising order.
    statistics: Vec<usize>,
}

impl MixedPrecision {
    pub(crate) fn new(precision: Precision, parameters: &Parameters) -> Option<Self> {
        let statistics = parameters.slots.iter().filter(|slot| slot.role == Role::Statistic);
        let statistics = statistics.map(|slot| slot.position).collect();
        (precision != Precision::F32).then_some(Self { precision, statistics })
    }
}

impl<M: Module> Strategy<M> for MixedPrecision {
    fn passes(&self, model: &M, inner: Passes<M>) -> CommResult<()> {
        let (masters, narrow) = (floats(model), self.precision.narrowed(model.clone()));
        let before = floats(&narrow);
        let outcome = self.precision.during(|| inner(&narrow));
        if !self.statistics.is_empty() {
            // `model` shares them. It gets only their change, so that rounding does not add up over the steps.
            let after = floats(&narrow.valid());
            map_floats(narrow, |at, own| {
                if self.statistics.binary_search(&at).is_err() {
                    return own;
                }
                let [master, before, after] = [&masters, &before, &after]
                    .map(|all| bare(all[at].clone()).cast(masters[at].dtype()));
                TensorMeta::of(&own).on(master + (after - before))
            });
        }
        outcome
    }
}
