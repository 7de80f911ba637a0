//! The trainer and the sampler on several ranks, checked against plain Burn on one process.

mod card;
mod checkpoints;
mod combined;
mod control;
mod deadlocks;
mod diloco;
mod drift;
#[cfg(unix)]
mod elastic;
mod fixture;
mod gradients;
mod large_datasets;
mod layers;
#[cfg(feature = "learner")]
mod learner;
mod logging;
mod modules;
mod non_finite;
mod pipeline;
mod planned;
mod precision;
mod random;
mod recomputation;
mod repeatability;
mod sampler;
mod sharding;
mod sharing;
mod skipping;
mod start;
mod streams;
