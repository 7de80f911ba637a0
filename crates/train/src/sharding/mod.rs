//! Divides among data-parallel ranks what each would otherwise hold whole.
//!
//! | Divided | How |
//! |---|---|
//! | The optimizer's state and the gradients (ZeRO) | [`TrainerOptions::zero`](crate::TrainerOptions::zero) |
//! | Those and the weights (FSDP) | Wrap each of the model's blocks in [`Sharded`] |
//!
//! Both cut each parameter along its first dimension, and give the result of one process up to
//! rounding. On a mesh with a `"shard"` axis they do so along that axis only (HSDP). An elastic job refuses
//! them, since a lost rank would take the only copy of its rows with it.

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
