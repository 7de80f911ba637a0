//! One model for every strategy.
//!
//! Build the model from the layers and blocks of a [`Plan`], and write its forward once. The plan, which may come
//! from the command line, says what is sharded, split, staged or recomputed. Parameters have the names that
//! they have in Burn's own layers, so a checkpoint of one plan resumes under any other. Where the plan does not
//! divide a layer, it is Burn's, and costs nothing more.
//!
//! ```
//! use burn::nn::{EmbeddingConfig, LinearConfig};
//! use burn::prelude::*;
//! use burnring_train::plan::{Block, Blocks, Embedding, Linear, Plan, PlanConfig};
//! # use burnring_core::CommResult;
//!
//! #[derive(Module, Debug)]
//! struct Model {
//!     words: Block<Embedding>,
//!     layers: Blocks<(Linear, Linear)>,
//! }
//!
//! impl Model {
//!     fn new(plan: &Plan, device: &Device) -> CommResult<Self> {
//!         let linear = |from, to| LinearConfig::new(from, to).init(device);
//!         Ok(Self {
//!             words: plan.first_and_last(plan.embedding(EmbeddingConfig::new(100, 8).init(device))?)?,
//!             layers: plan.blocks(4, |_| Ok((plan.columns(linear(8, 32))?, plan.rows(linear(32, 8))?)))?,
//!         })
//!     }
//!
//!     fn forward(&self, tokens: Tensor<2, Int>) -> Tensor<3> {
//!         self.layers.forward(
//!             || self.words.forward(tokens, Embedding::forward),
//!             |(up, down), hidden| hidden.clone() + down.forward(up.forward(hidden).tanh()),
//!             |hidden| self.words.forward(hidden, Embedding::logits),
//!         )
//!     }
//! }
//!
//! # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default());
//! let plan = "fsdp".parse::<PlanConfig>()?.init(&group, &device)?;
//! let logits = Model::new(&plan, &device)?.forward(Tensor::from_data([[7, 99, 3]], &device));
//! assert_eq!(logits.dims(), [1, 3, 100]);
//! # CommResult::Ok(())
//! ```
//!
//! These layers return plain tensors. If one fails, as when a rank is lost, it unwinds to the trainer's call or to
//! [`try_forward`], which returns the error.
//!
//! [`PlanConfig`] has the syntax of a plan. Train with
//! [`Trainer::with_plan`](crate::Trainer::with_plan) and `step_planned`. Without a pipeline, `step`
//! works too.
//!
//! # Layers
//!
//! Each method of [`Plan`] below takes Burn's own layer and keeps this rank's share. A layer whose
//! weights are already drawn or loaded must be the same on all ranks. Any other Burn module may
//! stand beside them, and is whole on every `tensor` rank.
//!
//! | Method | Makes | Under `tensor` |
//! |---|---|---|
//! | `columns`, then `rows` | [`Linear`] | Split by outputs, then by inputs. Use no dropout between the two |
//! | `output_layer` | [`Linear`] | Split by outputs, which are then gathered |
//! | `replicated` | [`Linear`] | Whole |
//! | `embedding` | [`Embedding`] | Split by words. The logits of a tied head are gathered |
//! | `attention` | [`Attention`] | Split by heads |
//! | `rotary` | [`Rotary`]. Under `ring` a trainer refuses Burn's own `RotaryEncoding` | Whole |
//! | `batch_norm` | [`SyncBatchNorm`] | Whole |
//!
//! Every rank gets all logits, so any loss is correct. If the logits do not fit in memory, use
//! `ParallelEmbedding` and `ParallelCrossEntropy` of [`parallel`](crate::parallel) on
//! [`Plan::mesh`]. Split layers refuse LoRA.
//!
//! An attention layer of your own is made of [`Plan::columns_by_head`], [`AttentionCore`] and
//! [`Plan::rows_by_head`]. Pass a whole weight that works on a rank's own heads, such as a norm's,
//! through [`Plan::fan_out`].
//!
//! # In a pipeline
//!
//! | Made with | Held by | Call it in |
//! |---|---|---|
//! | `blocks` | The stages in turn | [`Blocks::forward`] |
//! | `first` | The first stage | The first closure of `Blocks::forward` |
//! | `last` | The last stage | The third closure, or the loss |
//! | `first_and_last` | Both, tied | Either |
//! | `block`, or in no block | Every stage, tied | Any closure |
//!
//! One float tensor of up to 6 dimensions passes between the stages. Later stages draw their own
//! initial weights, so with one seed a pipeline starts from other values than one process. In the
//! trainer's `evaluate`, the stages work one after another, and all get the model's output.

mod attention;
mod batch_norm;
mod block;
mod blocks;
mod config;
mod embedding;
mod linear;
mod ranks;
mod rotary;
mod stage;
mod tokens;
mod transparent;

pub use crate::unwinding::try_forward;
pub use attention::{Attention, AttentionCore};
pub use batch_norm::SyncBatchNorm;
pub use block::{Block, recompute};
pub use blocks::Blocks;
pub use config::PlanConfig;
pub(crate) use config::Shape;
pub use embedding::Embedding;
pub use linear::Linear;
pub use ranks::Plan;
pub use rotary::Rotary;
pub(crate) use stage::{run_stage, unpadded};
