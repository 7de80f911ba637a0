use std::ops::Range;

use burn::Tensor;
use burn::module::Module;
use burnring_core::CommResult;

use super::config::Axis;
use super::transparent::transparent;
use super::{Block, Plan, stage};
use crate::unwinding::or_unwind;

/// The layers that a model runs one after another, each a [`Block`]. A pipeline divides them among its stages.
/// Their parameters are named as those of a `Vec`.
#[derive(Clone, Debug)]
pub struct Blocks<M> {
    module: Vec<Block<M>>,
    /// This stage's layers, by chunk.
    chunks: Vec<Range<usize>>,
    plan: Plan,
}

transparent!(Blocks<M>);

impl Plan {
    /// Makes `count` blocks, and calls `layer` with the number of each that this stage holds.
    #[track_caller]
    pub fn blocks<M: Module>(
        &self,
        count: usize,
        mut layer: impl FnMut(usize) -> CommResult<M>,
    ) -> CommResult<Blocks<M>> {
        let pipeline = self.dividing(Axis::Pipeline).and(self.pipeline());
        let chunks = pipeline
            .map_or_else(|| Vec::from_iter(std::iter::once(0..count)), |it| it.layers(count));
        let recomputes = self.config().recompute.unwrap_or(self.along(Axis::Fsdp).is_some());
        let block = |index| match chunks.iter().any(|chunk| chunk.contains(&index)) {
            true => Ok(self.block(layer(index)?)?.recompute(recomputes)),
            false => Ok(Block { module: None, recomputes }),
        };
        let module = (0..count).map(block).collect::<CommResult<_>>()?;
        Ok(Blocks { module, chunks, plan: self.clone() })
    }
}

impl<M: Module + 'static> Blocks<M> {
    /// [Recomputes](Block::recompute) the blocks whose numbers are `chosen`, and no others.
    #[must_use]
    pub fn recompute(self, mut chosen: impl FnMut(usize) -> bool) -> Self {
        let blocks = self.module.into_iter().enumerate();
        Self {
            module: blocks.map(|(index, block)| block.recompute(chosen(index))).collect(),
            ..self
        }
    }

    /// Returns `last` of what the blocks make of `first`. `run` is as for [`Block::forward`].
    ///
    /// In a pipeline only the first stage calls `first`, and only the last calls `last`. So put all of the model
    /// in the three closures, and call this once in a pass. In training the other stages get a single zero, which
    /// no loss sees. Otherwise all get the result.
    #[track_caller]
    pub fn forward<const D: usize, const E: usize>(
        &self,
        first: impl FnOnce() -> Tensor<D>,
        run: impl Fn(&M, Tensor<D>) -> Tensor<D> + Clone + Send + 'static,
        last: impl FnOnce(Tensor<D>) -> Tensor<E>,
    ) -> Tensor<E> {
        let _line = crate::user_line::here().enter();
        let run_chunk = |chunk: usize, hidden| {
            let blocks = &self.module[self.chunks[chunk].clone()];
            blocks.iter().fold(hidden, |hidden, block| block.forward(hidden, run.clone()))
        };
        match self.plan.pipeline() {
            Some(pipeline) => or_unwind(stage::forward(pipeline, first, run_chunk, last)),
            None => last(run_chunk(0, first())),
        }
    }
}
