//! Finds out whether an optimizer can update a part of a tensor without seeing the rest.
//!
//! Burn does not say what kind an optimizer is, and a user may write one. So it is tried on a tiny
//! copy of the model, twice: the first value of each weight must not depend on the others.

use std::collections::HashMap;

use burn::Tensor;
use burn::backend::TensorMetadata;
use burn::module::Module;
use burn::optim::{ModuleOptimizer, OptimizerRecord};
use burn::tensor::{DType, TensorData};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::Payload;

use crate::parameters::{Guise, Parameters, Role, Split, bare};

/// Refuses an optimizer whose result would depend on how the weights are divided.
pub(crate) fn check_elementwise<M: Module>(
    optimizer: &ModuleOptimizer,
    model: &M,
    parameters: &Parameters,
) -> CommResult<()> {
    let is_divided = |&index: &usize| {
        let (slot, region) = (&parameters.slots[index], &parameters.stepped[index].region);
        slot.role == Role::Weight && (slot.split != Split::Nothing || !region.is_all())
    };
    let divided: Vec<usize> = (0..parameters.slots.len()).filter(is_divided).collect();
    if divided.is_empty() {
        return Ok(());
    }
    // A record replaces all state.
    let optimizer = &optimizer.clone().load_record(OptimizerRecord::default());
    let trial = Trial { optimizer, model, parameters, divided: &divided };
    // The second trial's first gradient is beyond any limit that clipping might have.
    let (calm, wild) = (trial.first_values(1.0, 1.0)?, trial.first_values(64.0, 1e15)?);
    let Some(&slot) = divided.iter().find(|slot| calm[slot] != wild[slot]) else { return Ok(()) };
    let message = format!(
        "the optimizer of `{}` is not element-wise, so it cannot update a part of that weight on \
         each rank. Muon, LAMB, Adafactor and clipping by each tensor's norm all look at the whole \
         tensor. Use SGD, Adam or the like, and clip with `TrainerOptions::clip_norm`",
        parameters.stepped[slot].name
    );
    Err(CommError::new(ErrorKind::InvalidCall, message))
}

struct Trial<'a, M> {
    optimizer: &'a ModuleOptimizer,
    model: &'a M,
    parameters: &'a Parameters,
    divided: &'a [usize],
}

impl<M: Module> Trial<'_, M> {
    /// By slot, the bits of the first value after three steps, where the other values and their first
    /// gradients are scaled. Adam shows that gradient's size only later, and Lion only beside a tiny one.
    fn first_values(&self, weights: f32, gradients: f32) -> CommResult<HashMap<usize, Vec<u8>>> {
        let Self { parameters, divided, .. } = *self;
        let mut optimizer = self.optimizer.clone();
        let tiny = divided.iter().map(|&slot| (slot, self.values(slot, 0.5, weights)));
        let mut model = parameters.replace(self.model.clone(), tiny, |old, values| {
            Guise { shape: vec![2; old.shape().num_dims()].into(), ..Guise::of(&old) }.on(values)
        });
        for (first, scale) in [(0.25, gradients), (-1e-4, 1.0), (-0.75, 1.0)] {
            let mut means = vec![None; parameters.slots.len()];
            divided.iter().for_each(|&slot| means[slot] = Some(self.values(slot, first, scale)));
            let means = parameters.shape_gradients(&model, means);
            model = optimizer.step(0.125, model, means);
        }
        let leaves = parameters.leaves(&model).into_iter();
        let first =
            |(slot, leaf)| Ok((slot, bare(leaf).slice(0..1).into_host()?.0.as_bytes().to_vec()));
        leaves.filter(|(slot, _)| divided.binary_search(slot).is_ok()).map(first).collect()
    }

    fn values(&self, slot: usize, first: f32, scale: f32) -> Tensor<1> {
        let len = 1 << self.parameters.stepped[slot].region.shape().len();
        let value = |index: usize| if index == 0 { first } else { scale / (2 + index) as f32 };
        let data = TensorData::new((0..len).map(value).collect(), [len]);
        Tensor::from_data(data, (&self.parameters.slots[slot].device, DType::F32))
    }
}
