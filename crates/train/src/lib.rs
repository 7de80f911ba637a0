//! Data-parallel training for Burn modules.
//!
//! A [`Trainer`] keeps one model the same on every rank while each rank learns from its own
//! batches, which a [`DistributedSampler`] deals out.

mod agreement;
mod any_backend;
mod backward;
mod buckets;
pub mod checkpoint;
mod custom;
mod data;
mod ladder;
#[cfg(feature = "learner")]
pub mod learner;
mod options;
pub mod parallel;
mod parameters;
mod pass;
pub mod pipeline;
mod placement;
mod preemption;
mod reducer;
mod replica;
pub mod sharding;
mod step;
mod teams;
mod trainer;
mod twins;
mod weights;

pub use data::{Batches, DistributedSampler, Shard};
pub use options::TrainerOptions;
pub use placement::{Piece, Region};
pub use preemption::PREEMPTED_EXIT_CODE;
pub use step::{Loss, Step};
pub use trainer::Trainer;
