//! `ring`: each rank has the whole model and some bytes of every sequence. Keys and values go round.

use burn::prelude::*;
use burnring::parallel::RingAttention;
use burnring::train::{Batches, Loss, Step, Trainer};
use burnring::{CommResult, ProcessGroup};

use super::{Mode, Recipe};
use crate::data::Batch;
use crate::model::{CONTEXT, Gpt, cross_entropy, logits};
use crate::writer::Writer;

pub(crate) struct Ring(RingAttention);

impl Mode for Ring {
    type Model = Gpt;

    fn start(group: &ProcessGroup, recipe: Recipe) -> CommResult<(Self, Trainer<Gpt>)> {
        let Recipe { whole, optimizer, schedule, options } = recipe;
        let mesh = group.mesh(&[("sequence", group.world_size())])?;
        let attention = RingAttention::new(mesh.group("sequence")?.clone()).causal(true);
        Ok((Self(attention), Trainer::on_mesh(&mesh, whole, optimizer, schedule, options)?))
    }

    fn step(
        &self,
        trainer: &mut Trainer<Gpt>,
        batches: &mut Batches<Batch>,
    ) -> CommResult<Option<Step>> {
        trainer.step(batches, |model, batch| self.loss(model, batch))
    }

    fn sample(&self, trainer: &Trainer<Gpt>, writer: &Writer) -> CommResult<Vec<u8>> {
        writer.write_on_rank_0(trainer.group(), trainer.model())
    }
}

impl Ring {
    /// The loss of this rank's bytes.
    fn loss(&self, model: &Gpt, Batch { inputs, targets }: Batch) -> CommResult<Loss> {
        let places = Tensor::<1, Int>::from_data(&self.0.positions(CONTEXT)[..], &inputs.device());
        let [inputs, targets] = [inputs, targets].map(|bytes| bytes.select(1, places.clone()));

        let mut hidden = model.positions.forward(places.unsqueeze()) + model.bytes.forward(inputs);
        for layer in &model.layers {
            // Burn's layer too puts `norm_2` before attention.
            hidden = hidden.clone() + self.0.attend(&layer.mha, layer.norm_2.forward(hidden))?;
            hidden = hidden.clone() + layer.pwff.forward(layer.norm_1.forward(hidden));
        }
        Ok(cross_entropy(logits(&model.bytes, model.norm.forward(hidden)), targets))
    }
}
