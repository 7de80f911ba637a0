//! Which samples a rank learns from, and loading them.

mod batches;
mod loader;
mod sampler;

pub use batches::Batches;
pub use sampler::DistributedSampler;
