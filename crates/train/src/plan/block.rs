use burn::module::Module;
use burnring_core::CommResult;

use super::Plan;
use super::config::Axis;
use super::transparent::Either::{Left as Whole, Right as Divided};
use super::transparent::{Either, transparent};
use crate::parallel::invalid;
use crate::sharding::{self, Inputs, Sharded};
use crate::unwinding::or_unwind;

/// A part of a model that its [`Plan`] may [shard](Sharded), [recompute](crate::sharding::recompute()) or leave to
/// other stages. Under `fsdp`, weights that are in no block stay whole. Blocks cannot be nested.
#[derive(Clone, Debug)]
pub struct Block<M> {
    /// Absent on a stage that does not hold it.
    pub(super) module: Option<Either<M, Sharded<M>>>,
    pub(super) recomputes: bool,
}

transparent!(Block<M>);

impl Plan {
    /// A block that every stage of a pipeline holds.
    #[track_caller]
    pub fn block<M: Module>(&self, module: M) -> CommResult<Block<M>> {
        self.held_if(true, module)
    }

    /// A block for what comes before the [`Blocks`](super::Blocks), which only the first stage holds.
    #[track_caller]
    pub fn first<M: Module>(&self, module: M) -> CommResult<Block<M>> {
        self.held_if(self.pipeline().is_none_or(|it| it.is_first()), module)
    }

    /// A block for what comes after them and for the loss, which only the last stage holds.
    #[track_caller]
    pub fn last<M: Module>(&self, module: M) -> CommResult<Block<M>> {
        self.held_if(self.pipeline().is_none_or(|it| it.is_last()), module)
    }

    /// A block that the first and the last stage tie, such as an embedding that is also the output layer.
    #[track_caller]
    pub fn first_and_last<M: Module>(&self, module: M) -> CommResult<Block<M>> {
        self.held_if(self.pipeline().is_none_or(|it| it.is_first() || it.is_last()), module)
    }

    #[track_caller]
    fn held_if<M: Module>(&self, is_held: bool, module: M) -> CommResult<Block<M>> {
        let module = match self.dividing(Axis::Fsdp) {
            _ if !is_held => None,
            Some(group) => Some(Divided(Sharded::new(group, module)?)),
            None => Some(Whole(module)),
        };
        // To recompute an end of the model saves no memory, unless that frees its weights.
        let recomputes = self.along(Axis::Fsdp).is_some() && self.config().recompute != Some(false);
        Ok(Block { module, recomputes }.recompute(recomputes))
    }
}

impl<M: Module> Block<M> {
    /// Says whether backward repeats this block's forward, in place of what the plan says. If not, its activations
    /// stay until backward, and under `fsdp` so do its [whole weights](Sharded::recompute).
    #[must_use]
    pub fn recompute(self, is_on: bool) -> Self {
        let module = self.module.map(|module| match module {
            Divided(sharded) => Divided(sharded.recompute(is_on)),
            whole => whole,
        });
        Self { module, recomputes: is_on }
    }

    /// Returns what `run` makes of the whole module and `inputs`.
    ///
    /// `run` may be called again during backward. So it must depend only on its arguments and on what it owns,
    /// and every tensor that needs a gradient must be among `inputs`.
    #[track_caller]
    pub fn forward<I: Inputs, O: Inputs>(
        &self,
        inputs: I,
        run: impl Fn(&M, I) -> O + Send + 'static,
    ) -> O
    where
        M: 'static,
    {
        or_unwind(match &self.module {
            Some(Whole(module)) if self.recomputes => sharding::recompute(module, inputs, run),
            Some(Whole(module)) => Ok(run(module, inputs)),
            Some(Divided(sharded)) => sharded.forward(inputs, run),
            None => Err(invalid(format_args!(
                "this stage does not hold the block at {}. Use a first or last block only in that closure \
                 of `Blocks::forward`, or a last one in the loss",
                std::panic::Location::caller()
            ))),
        })
    }
}

/// [`sharding::recompute()`] for a forward that returns plain tensors, such as of a piece of a block.
#[track_caller]
pub fn recompute<M: Module + 'static, I: Inputs, O: Inputs>(
    module: &M,
    inputs: I,
    run: impl Fn(&M, I) -> O + Send + 'static,
) -> O {
    or_unwind(sharding::recompute(module, inputs, run))
}
