//! `fsdp`: each rank has a part of each batch and a shard of each layer, which is whole only while
//! it runs.

use burn::nn::{Embedding, LayerNorm};
use burn::prelude::*;
use burnring::sharding::Sharded;
use burnring::train::{Batches, Loss, Step, Trainer};
use burnring::{CommResult, ProcessGroup};

use super::{Mode, Recipe};
use crate::data::Batch;
use crate::model::{Gpt, Layer, causal, cross_entropy, logits, places};
use crate::writer::Writer;

pub(crate) struct Fsdp;

impl Mode for Fsdp {
    type Model = Shard;

    fn start(group: &ProcessGroup, recipe: Recipe) -> CommResult<(Self, Trainer<Shard>)> {
        let Recipe { whole, optimizer, schedule, options } = recipe;
        let model = Shard::of(whole, group)?;
        Ok((Self, Trainer::with_options(group, model, optimizer, schedule, options)?))
    }

    fn step(
        &self,
        trainer: &mut Trainer<Shard>,
        batches: &mut Batches<Batch>,
    ) -> CommResult<Option<Step>> {
        trainer.step(batches, Shard::loss)
    }

    fn sample(&self, trainer: &Trainer<Shard>, writer: &Writer) -> CommResult<Vec<u8>> {
        writer.write_on_rank_0(trainer.group(), &trainer.model().gather()?)
    }
}

#[derive(Module, Debug)]
pub(crate) struct Shard {
    bytes: Embedding,
    positions: Embedding,
    layers: Vec<Sharded<Layer>>,
    norm: LayerNorm,
}

impl Shard {
    fn of(Gpt { bytes, positions, layers, norm }: Gpt, group: &ProcessGroup) -> CommResult<Self> {
        let layers = layers.into_iter().map(|layer| Sharded::new(group, layer));
        Ok(Self { bytes, positions, layers: layers.collect::<CommResult<_>>()?, norm })
    }

    fn loss(&self, Batch { inputs, targets }: Batch) -> CommResult<Loss> {
        let mut hidden = self.positions.forward(places(&inputs)) + self.bytes.forward(inputs);
        for layer in &self.layers {
            hidden = layer.forward(hidden, causal)?;
        }
        Ok(cross_entropy(logits(&self.bytes, self.norm.forward(hidden)), targets))
    }

    fn gather(&self) -> CommResult<Gpt> {
        let Self { bytes, positions, layers, norm } = self.valid();
        let layers = layers.iter().map(Sharded::gather).collect::<CommResult<_>>()?;
        Ok(Gpt { bytes, positions, layers, norm })
    }
}
