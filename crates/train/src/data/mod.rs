//! Which samples a rank learns from, and loading them.

mod batches;
mod data_order;
mod dataset_shard;
mod deal;
mod failed_batches;
mod loader;
mod mesh;
mod order;
mod sampler;
mod shuffle;
mod stream;
mod stream_sampler;

pub use batches::Batches;
pub(crate) use data_order::DataOrder;
pub use dataset_shard::DatasetShard;
pub use sampler::DistributedSampler;
pub(crate) use stream::{READING_A_SHARD, ShardLengths};
pub use stream_sampler::StreamSampler;
