//! ZeRO: a rank's optimizer sees only that rank's rows of each weight.
//!
//! For one update the rows stand in the model in place of the weights. They keep their names and
//! ids there, so Burn's parameter groups and learning rates apply as always.

use std::time::Duration;

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;

use super::Replica;
use crate::backward::Leaf;
use crate::buckets;
use crate::parameters::{Guise, Role, Split, bare};
use crate::reducer::timed;
use crate::sharding::{Gathering, Rows, Zero};

/// The updated weights come in messages of about this size, each of which frees the old ones.
const GATHERED_BYTES: usize = 16 << 20;

impl<M: Module> Replica<M> {
    /// Leaves this rank its rows of every weight that is not sharded already.
    pub(crate) fn divide_rows(&mut self, stage: Zero, group: &ProcessGroup) {
        let (rank, ranks) = (group.rank(), group.world_size());
        for (slot, stepped) in self.parameters.slots.iter_mut().zip(&mut self.parameters.stepped) {
            if slot.role == Role::Weight && slot.split == Split::Nothing {
                slot.split = match stage {
                    Zero::OptimizerState => Split::State,
                    Zero::Gradients => Split::Gradient,
                };
                slot.own = Rows::of(slot, slot.stored).part(rank, ranks);
                stepped.region = stepped.region.split(0, rank, ranks);
            }
        }
    }

    /// Cuts the `used` weights down to this rank's rows, and returns them as they were.
    pub(super) fn keep_own_rows(&mut self, used: &[bool]) -> Vec<Leaf> {
        let slots = &self.parameters.slots;
        if !slots.iter().any(|slot| slot.split.is_zero()) {
            return Vec::new();
        }
        let mut wholes = self.parameters.leaves(self.model());
        wholes.retain(|(slot, _)| used[*slot] && slots[*slot].split.is_zero());
        let rows = |(slot, whole): &Leaf| {
            let shape = self.parameters.stepped[*slot].region.shape().to_vec().into();
            let guise = Guise { shape, ..Guise::of(whole) };
            Some((*slot, guise.on(slots[*slot].own_of(bare(whole.clone()))?)))
        };
        let rows: Vec<_> = wholes.iter().filter_map(rows).collect();
        let model = self.take_model();
        self.model = Some(self.parameters.replace(model, rows, |_, rows| rows));
        wholes
    }

    /// Puts `wholes` back, and then all ranks' updated rows in them. If that fails, only some of the
    /// weights are updated.
    pub(super) fn gather_rows(
        &mut self,
        group: &ProcessGroup,
        wholes: Vec<Leaf>,
        waited: &mut Duration,
    ) -> CommResult<()> {
        if wholes.is_empty() {
            return Ok(());
        }
        let slots = self.parameters.slots.clone();
        let mut rows = vec![None; slots.len()];
        for (slot, leaf) in self.parameters.leaves(self.model()) {
            rows[slot] = (!slots[slot].own.is_empty()).then_some(leaf);
        }
        let buckets = buckets::fill(&slots, wholes.iter().map(|(slot, _)| *slot), GATHERED_BYTES);
        let model = self.take_model();
        self.model = Some(self.parameters.replace(model, wholes, |_, whole| whole));

        for bucket in buckets {
            let own =
                |&at: &usize| (Rows::of(&slots[at], slots[at].stored), rows[at].take().map(bare));
            let gathering = Gathering::start(group, bucket.iter().map(own).collect());
            let updated = timed(waited, || gathering.wait()).map_err(half_updated)?;
            let (model, updated) =
                (self.take_model(), Vec::from_iter(bucket.into_iter().zip(updated)));
            self.model = Some(self.parameters.set(model, &updated));
        }
        Ok(())
    }
}

/// The step cannot be skipped any more, so an errored tensor ends training too.
fn half_updated(error: CommError) -> CommError {
    let error = match error.tensor_error() {
        Some(cause) => CommError::new(ErrorKind::Backend, cause),
        None => error,
    };
    error.context("only some weights are updated, so resume from a checkpoint")
}
