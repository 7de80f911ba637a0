//! Data-parallel training for Burn modules.
//!
//! A [`Trainer`] keeps one model the same on every rank while each rank learns from its own
//! batches, which a [`DistributedSampler`] deals out.

mod agreement;
mod backward;
mod buckets;
mod options;
mod parameters;
mod reducer;
mod sampler;
mod step;
mod trainer;
mod weights;

pub use options::TrainerOptions;
pub use sampler::DistributedSampler;
pub use step::{Loss, Step};
pub use trainer::Trainer;
