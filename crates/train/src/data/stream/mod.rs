//! Data that can only be read in order, from shards of unknown length.
//!
//! A fixed number of *readers* each go through every n-th shard of a shuffled list, and each fills the same
//! places of every global batch. So the number of a batch says which samples it has, on any number of ranks, and
//! a run needs no other state to resume. The lengths of the shards that have ended only spare reading them again.

mod lengths;
mod loader;
mod reader;

pub(crate) use lengths::ShardLengths;
pub(super) use loader::{Batcher, StreamLoader, StreamPart};
pub(crate) use reader::READING_A_SHARD;
pub(super) use reader::{Open, Sample, Samples, Shards};
