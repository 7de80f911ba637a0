//! Which samples a rank learns from, and loading them.

mod batches;
mod deal;
mod loader;
mod sampler;
mod shard;

pub use batches::Batches;
pub(crate) use batches::DataOrder;
pub use sampler::DistributedSampler;
pub use shard::Shard;
