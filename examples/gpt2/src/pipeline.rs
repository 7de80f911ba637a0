//! Pipeline parallelism: every rank holds a run of whole blocks.

use anyhow::Result;
use burn::nn::{Embedding, LayerNorm};
use burn::prelude::*;
use burnring::pipeline::Pipeline;

use crate::generation::{Text, from_position, read};
use crate::job::Job;
use crate::model::{Block, Gpt2, logits, positions};

pub(crate) fn generate(job: &mut Job) -> Result<Text> {
    let device = Device::flex();
    let pipeline = Pipeline::new(job.group, &device)?;
    let stage = job.load(Stage::of(Gpt2::new(job.config(), &device), &pipeline))?;
    job.request.generate(&device, |tokens, start| {
        Ok(pipeline.forward(
            |hidden| Ok(stage.forward(tokens, hidden)),
            |hidden| Ok(read(stage.logits(from_position(hidden, start)))),
        )?)
    })
}

/// What other stages hold is `None`, so that the rest keeps its names.
#[derive(Module, Debug)]
struct Stage {
    wte: Option<Embedding>,
    wpe: Option<Embedding>,
    h: Vec<Option<Block>>,
    ln_f: Option<LayerNorm>,
}

impl Stage {
    fn of(Gpt2 { wte, wpe, h, ln_f }: Gpt2, pipeline: &Pipeline) -> Self {
        let own = pipeline.layers(h.len());
        Self {
            wte: (pipeline.is_first() || pipeline.is_last()).then_some(wte),
            wpe: pipeline.is_first().then_some(wpe),
            h: (0..).zip(h).map(|(index, block)| own.contains(&index).then_some(block)).collect(),
            ln_f: pipeline.is_last().then_some(ln_f),
        }
    }

    /// `hidden` is the output of the stage before this one.
    fn forward(&self, tokens: Tensor<2, Int>, hidden: Option<Tensor<3>>) -> Tensor<3> {
        let x = hidden.unwrap_or_else(|| {
            let (wte, wpe) = self.wte.as_ref().zip(self.wpe.as_ref()).expect("the first stage");
            wpe.forward(positions(&tokens)) + wte.forward(tokens)
        });
        self.h.iter().flatten().fold(x, |x, block| block.forward(x))
    }

    fn logits(&self, hidden: Tensor<3>) -> Tensor<2> {
        let (wte, ln_f) = self.wte.as_ref().zip(self.ln_f.as_ref()).expect("the last stage");
        logits(wte, ln_f.forward(hidden))
    }
}
