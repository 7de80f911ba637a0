//! `pipeline`: each rank has some of the layers, and each batch flows through them in pieces.

use burn::nn::{Embedding, LayerNorm};
use burn::prelude::*;
use burnring::pipeline::Pipeline;
use burnring::train::{Batches, Step, Trainer};
use burnring::{CommResult, ProcessGroup};

use super::{Mode, Recipe};
use crate::data::Batch;
use crate::model::{Gpt, Layer, causal, cross_entropy, logits, places};
use crate::writer::{Writer, last_row};

/// More micro-batches leave the stages idle for less of a step, and make each pass less efficient.
const MICRO_BATCHES_PER_STAGE: usize = 4;

pub(crate) struct Pipelined(Pipeline);

impl Mode for Pipelined {
    type Model = Stage;

    fn start(group: &ProcessGroup, recipe: Recipe) -> CommResult<(Self, Trainer<Stage>)> {
        let Recipe { whole, optimizer, schedule, options } = recipe;
        let mesh = group.mesh(&[("pipeline", group.world_size())])?;
        let pipeline = Pipeline::new(mesh.group("pipeline")?, &whole.bytes.weight.device())?;
        let model = Stage::of(whole, &pipeline);
        Ok((Self(pipeline), Trainer::on_mesh(&mesh, model, optimizer, schedule, options)?))
    }

    fn step(
        &self,
        trainer: &mut Trainer<Stage>,
        batches: &mut Batches<Batch>,
    ) -> CommResult<Option<Step>> {
        trainer.step_pipelined(
            &self.0,
            batches,
            |batch| batch.split(MICRO_BATCHES_PER_STAGE * self.0.stages()),
            |stage, batch, input| Ok(stage.forward(&batch.inputs, input)),
            |stage, batch, hidden| Ok(cross_entropy(stage.logits(hidden), batch.targets)),
        )
    }

    fn sample(&self, trainer: &Trainer<Stage>, writer: &Writer) -> CommResult<Vec<u8>> {
        let stage = trainer.model().valid();
        writer.write(|bytes| {
            self.0.forward(
                |input| Ok(stage.forward(&bytes, input)),
                |hidden| Ok(last_row(stage.logits(hidden))),
            )
        })
    }
}

/// A [`Gpt`] with `None` for what other stages hold.
#[derive(Module, Debug)]
pub(crate) struct Stage {
    /// On the first stage and the last. Having one name keeps the two tied.
    bytes: Option<Embedding>,
    positions: Option<Embedding>,
    layers: Vec<Option<Layer>>,
    norm: Option<LayerNorm>,
}

impl Stage {
    fn of(whole: Gpt, pipeline: &Pipeline) -> Self {
        let (own, layers) = (pipeline.layers(whole.layers.len()), whole.layers.into_iter());
        Self {
            bytes: (pipeline.is_first() || pipeline.is_last()).then_some(whole.bytes),
            positions: pipeline.is_first().then_some(whole.positions),
            layers: layers
                .enumerate()
                .map(|(i, layer)| own.contains(&i).then_some(layer))
                .collect(),
            norm: pipeline.is_last().then_some(whole.norm),
        }
    }

    /// Runs this stage's layers on the previous stage's output, or else on the embedded `bytes`.
    fn forward(&self, bytes: &Tensor<2, Int>, input: Option<Tensor<3>>) -> Tensor<3> {
        let hidden = input.unwrap_or_else(|| {
            held(&self.positions).forward(places(bytes)) + held(&self.bytes).forward(bytes.clone())
        });
        self.layers.iter().flatten().fold(hidden, |hidden, layer| causal(layer, hidden))
    }

    fn logits(&self, hidden: Tensor<3>) -> Tensor<3> {
        logits(held(&self.bytes), held(&self.norm).forward(hidden))
    }
}

fn held<M>(module: &Option<M>) -> &M {
    module.as_ref().expect("only the first stage embeds, and only the last makes logits")
}
