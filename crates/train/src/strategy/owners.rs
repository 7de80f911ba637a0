//! Optimizers that look at a whole tensor, such as Muon, on weights that are divided by rows.
//!
//! Each such weight has an *owner*, whose optimizer alone keeps state for it. The owner gets all rows of the
//! weight and of its gradient, updates it, and sends the rows back.

use burn::Tensor;
use burn::backend::TensorMetadata;
use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind, Rank, ReduceOp};
use burnring_group::ProcessGroup;

use super::hooks::{Strategy, Update, half_updated};
use crate::flat::runs;
use crate::floats::{TensorMeta, bare};
use crate::gradients::Gradients;
use crate::optimizer_probe::OptimizerProbe;
use crate::outcome::{StepResult, agreed, confirm_queued};
use crate::parameters::{Role, Slot, Split};
use crate::replica::Replica;
use crate::rows::FlatBuffer;
use crate::waits::timed;

pub(crate) struct Owners {
    group: ProcessGroup,
    /// Slots and their owners.
    owned: Vec<(usize, Rank)>,
}

/// Flat tensors by slot.
type BySlot = Vec<Option<Tensor<1>>>;

impl Owners {
    /// Gives an owner in `group` to each weight that needs one. Every rank of it must call this.
    pub(crate) fn choose<M: Module>(
        group: &ProcessGroup,
        replica: &mut Replica<M>,
    ) -> CommResult<Option<Self>> {
        let mut wanted = not_elementwise(group, replica)?;
        let parameters = &mut replica.parameters;
        let is_piece =
            |&&at: &&usize| parameters.slots[at].shape != parameters.stepped[at].region.whole();
        if let Some(&slot) = wanted.iter().find(is_piece) {
            let message = format!(
                "the optimizer of `{}` is not element-wise, so it cannot update a part of that weight \
                 on each rank of the tensor axis. Muon, LAMB, Adafactor and clipping by each tensor's \
                 norm all look at the whole tensor. Use SGD, Adam or the like, and clip with \
                 `TrainerOptions::clip_norm`",
                parameters.stepped[slot].name
            );
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        // The small ones even out what the large ones have left.
        let id = |slot: &Slot| parameters.ids[slot.position];
        wanted.sort_by_key(|&slot| {
            let slot = &parameters.slots[slot];
            (!replica.owners.contains_key(&id(slot)), usize::MAX - whole_len(slot))
        });
        let (mut loads, mut owned) = (vec![0; group.world_size()], Vec::new());
        for slot in wanted {
            let idlest = (0..loads.len()).min_by_key(|&rank| loads[rank]).unwrap_or(0);
            let owner = *replica.owners.entry(id(&parameters.slots[slot])).or_insert(idlest);
            loads[owner] += whole_len(&parameters.slots[slot]);
            parameters.slots[slot].is_owner = Some(owner == group.rank());
            owned.push((slot, owner));
        }
        Ok((!owned.is_empty()).then(|| Self { group: group.clone(), owned }))
    }

    /// For each message of the `used` weights, and each rank: the slots that it owns, and their layout.
    fn messages(&self, slots: &[Slot], used: &[bool]) -> Vec<Vec<(Vec<usize>, FlatBuffer)>> {
        let owned: Vec<_> = self.owned.iter().filter(|(slot, _)| used[*slot]).collect();
        let rows = |slot: usize| slots[slot].rows(slots[slot].dtype);
        let message = |run: &[&(usize, Rank)]| {
            let buffer = FlatBuffer::new(&self.group, vec![rows(run[0].0)]);
            let of_owner = |rank| {
                let own = Vec::from_iter(run.iter().filter(|it| it.1 == rank).map(|it| it.0));
                let buffer = buffer.holding(own.iter().map(|&slot| rows(slot)).collect());
                (own, buffer)
            };
            (0..self.group.world_size()).map(of_owner).collect()
        };
        let own_len = |slot: &Slot| whole_len(slot) / self.group.world_size();
        runs(&owned, |(slot, _)| (slots[*slot].dtype, own_len(&slots[*slot])))
            .map(message)
            .collect()
    }

    /// Replaces this rank's rows in `tensors` with the wholes that it owns.
    fn collect(
        &self,
        message: &[(Vec<usize>, FlatBuffer)],
        tensors: &mut BySlot,
    ) -> CommResult<()> {
        let segment = |(slots, buffer): &(Vec<usize>, FlatBuffer)| {
            buffer.own_segment(slots.iter().map(|&slot| tensors[slot].take()).collect())
        };
        let segments = message.iter().map(segment).collect();
        let (own, buffer) = &message[self.group.rank()];
        for (&slot, whole) in
            own.iter().zip(buffer.wholes(timed(|| self.group.all_to_all(segments))?))
        {
            tensors[slot] = Some(whole);
        }
        Ok(())
    }

    /// The inverse of [`collect`](Self::collect).
    fn distribute(
        &self,
        message: &[(Vec<usize>, FlatBuffer)],
        tensors: &mut BySlot,
    ) -> CommResult<()> {
        let (own, buffer) = &message[self.group.rank()];
        let segments =
            buffer.segments(&Vec::from_iter(own.iter().map(|&slot| tensors[slot].take())));
        for ((slots, buffer), segment) in
            message.iter().zip(timed(|| self.group.all_to_all(segments))?)
        {
            slots
                .iter()
                .zip(buffer.own_parts(segment))
                .for_each(|(&slot, rows)| tensors[slot] = rows);
        }
        Ok(())
    }
}

impl<M: Module> Strategy<M> for Owners {
    fn update(
        &self,
        replica: &mut Replica<M>,
        mut gradients: Gradients,
        inner: Update<M>,
    ) -> StepResult<()> {
        let slots = replica.parameters.slots.clone();
        let (messages, used) = (self.messages(&slots, &gradients.used), gradients.used.clone());
        let owned = |replica: &Replica<M>| {
            let is_owned = |slot: usize| used[slot] && slots[slot].is_owner.is_some();
            Vec::from_iter(replica.weights().into_iter().filter(|(slot, _)| is_owned(*slot)))
        };
        let (rows, mut weights) = (owned(replica), vec![None; slots.len()]);
        for (slot, rows) in rows.iter().filter(|(slot, _)| !slots[*slot].own.is_empty()) {
            weights[*slot] = Some(bare(rows.clone()));
        }
        for message in &messages {
            self.collect(message, &mut weights).map_err(half_updated)?;
            self.collect(message, &mut gradients.means).map_err(half_updated)?;
        }
        let wholes = rows.iter().filter_map(|(slot, rows)| {
            let meta =
                TensorMeta { shape: slots[*slot].shape.clone().into(), ..TensorMeta::of(rows) };
            Some((*slot, meta.on(weights[*slot].take()?.cast(rows.dtype()))))
        });
        replica.replace_weights(wholes.collect());
        let outcome = inner(replica, gradients);
        for (slot, whole) in
            owned(replica).into_iter().filter(|it| slots[it.0].is_owner == Some(true))
        {
            weights[slot] = Some(bare(whole));
        }
        replica.replace_weights(rows);
        outcome?;

        let sent = messages.iter().try_for_each(|message| self.distribute(message, &mut weights));
        sent.and_then(|()| timed(|| confirm_queued(&self.group))).map_err(half_updated)?;
        let stored =
            |(slot, rows): (usize, Option<Tensor<1>>)| Some((slot, rows?.cast(slots[slot].stored)));
        replica.set_values(weights.into_iter().enumerate().filter_map(stored).collect());
        Ok(())
    }
}

/// The divided weights whose optimizer cannot update a part without seeing the rest. It is tried twice: the
/// first value of each weight must not depend on the others.
fn not_elementwise<M: Module>(
    group: &ProcessGroup,
    replica: &Replica<M>,
) -> CommResult<Vec<usize>> {
    let Replica { optimizer, parameters, .. } = replica;
    let is_divided = |&index: &usize| {
        let (slot, region) = (&parameters.slots[index], &parameters.stepped[index].region);
        slot.role == Role::Weight && (slot.split != Split::Nothing || !region.is_all())
    };
    let divided: Vec<usize> = (0..parameters.slots.len()).filter(is_divided).collect();
    let probe = OptimizerProbe { optimizer, model: replica.model(), parameters, slots: &divided };
    // The second try's first gradient is beyond any limit that clipping might have.
    let tries =
        probe.first_values(1.0, 1.0).and_then(|calm| Ok((calm, probe.first_values(64.0, 1e15)?)));
    let (calm, wild) = agreed(group, tries)?;
    let differs =
        calm.iter().zip(wild).map(|(calm, wild)| u8::from(calm.to_bits() != wild.to_bits()));
    let on_any = group.all_reduce(Vec::from_iter(differs), ReduceOp::Max)?;
    Ok(divided.into_iter().zip(on_any).filter(|(_, differs)| *differs > 0).map(|it| it.0).collect())
}

fn whole_len(slot: &Slot) -> usize {
    slot.shape.iter().product()
}
