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
