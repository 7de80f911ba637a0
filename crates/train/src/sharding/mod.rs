//! Divides among data-parallel ranks what each would otherwise hold whole.
//!
//! | Divided | How |
//! |---|---|
//! | The optimizer's state and the gradients (ZeRO) | [`TrainerOptions::zero`](crate::TrainerOptions::zero) |
//! | Those and the weights (FSDP) | Wrap each of the model's blocks in [`Sharded`] |
//!
//! Both cut each parameter along its first dimension, and give the result of one process up to
//! rounding. On a mesh with a `"shard"` axis they do so along that axis only (HSDP).
//!
//! ZeRO sends no more than plain data parallelism. FSDP sends 1.5 times as much, and does so for
//! each batch of a step. Skipped steps, accumulation, ranks with no batch, unused branches and
//! `clip_norm` work as they do without sharding, and the norm is that of the whole model. Weights
//! outside sharded blocks are trained data-parallel, or under ZeRO if that is on.
//!
//! # On a mesh
//!
//! Rows are divided along `"shard"` and replicated along `"data"`. Put `"shard"` after `"data"`, so
//! that weights are gathered within a host. Only the summed rows of the gradients then cross
//! between hosts, once per step, after backward. Every rank along either axis has its own share of
//! each batch, so on a mesh of these two axes give a sampler's `evaluation` the whole group.
//!
//! With no `"shard"` axis, rows are divided among the ranks along `"data"` and `"sequence"`
//! together, so give [`Sharded::new`] a group of exactly those.
//!
//! Split layers and ring attention go inside a sharded block. In a pipeline, a block is gathered
//! for each pass of each micro-batch.
//!
//! # Muon and other optimizers of whole tensors
//!
//! Muon, LAMB, Adafactor and clipping by each tensor's norm cannot update a part of a weight. The
//! trainer detects this by trying the optimizer on a tiny copy of the model, which covers your own
//! optimizers too. It then gives each such weight one rank as its owner. The owner keeps the state,
//! receives all rows of the weight and its gradient, and sends the updated rows back. This costs
//! three more transfers of a rank's share per step, and needs no setting.
//!
//! Parameter groups and their learning rates apply as always. Muon takes only matrices, so select
//! them with a group such as `ParamGroup::from_predicate("linear.weight")`, and pass that to the
//! main optimizer's `with_group`.
//!
//! # Limits
//!
//! - The optimizer must be new. `trainer.optimizer()` has only this rank's rows, so save and resume
//!   with checkpoints.
//! - Sharding needs a trainer. It does not work with Burn's `Learner`, or if you train with your
//!   own `backward`.
//! - An elastic job takes ZeRO as it is, and FSDP through
//!   [`Trainer::build`](crate::Trainer::build).
//! - If a rank is lost while updated rows travel, under ZeRO or from their owners, the weights are
//!   unusable, and the error says so. An elastic job returns to the weights from before the step.
//! - A parameter with fewer rows than there are ranks stays on the first ranks.

mod adapters;
mod cuts;
mod gathered;
mod inputs;
mod recompute;
mod sequence;
mod session;
mod sharded;
mod shards;
mod zero;

pub use inputs::Inputs;
pub use recompute::recompute;
pub(crate) use sequence::Plans;
pub(crate) use session::{Session, begin_backward, begin_pass};
pub use sharded::Sharded;
pub use zero::Zero;
