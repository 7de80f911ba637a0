//! Training of Burn modules on several ranks: the trainer, its parallel strategies and checkpoints.
//!
//! A [`Trainer`] keeps one model the same on every rank while each rank learns from its own
//! batches, which a [`DistributedSampler`] deals out.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.

mod accumulator;
mod agreement;
mod autograd;
pub mod checkpoint;
mod checks;
mod copies;
mod data;
mod devices;
mod diloco;
mod flat;
mod floats;
mod gradients;
mod groups;
mod hex;
mod hook;
#[cfg(feature = "learner")]
pub mod learner;
mod lineage;
mod logger;
mod metrics;
mod names;
mod non_finite;
mod optimizer_probe;
mod options;
mod outcome;
pub mod parallel;
mod parallelism;
mod parameters;
pub mod pipeline;
mod placement;
pub mod plan;
mod precision;
mod preemption;
mod random;
mod record_device;
mod reducer;
mod replica;
mod report;
mod rows;
pub mod sharding;
mod state_dict;
mod step;
mod strategy;
mod trainer;
mod unwinding;
mod user_line;
mod waits;
mod weights;

pub use data::{Batches, DatasetShard, DistributedSampler, StreamSampler};
pub use hook::Update;
pub use logger::Logger;
pub use options::{Diloco, TrainerOptions};
pub use precision::{Precision, autocast, in_f32};
pub use preemption::PREEMPTED_EXIT_CODE;
pub use report::{Loss, Step};
pub use trainer::Trainer;
