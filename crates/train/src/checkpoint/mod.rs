//! Checkpoints that load at any world size and under any strategy.
//!
//! [`Checkpoints`] saves and resumes a [`Trainer`](crate::Trainer), [`export`] makes one safetensors
//! file of a checkpoint, and [`Pretrained`] fills a rank's part of a model from such files. [`Export`] is the
//! inverse of that.

mod background;
mod calls;
mod checkpoints;
mod draft;
mod export;
mod find;
mod history;
mod joint;
mod lock;
mod losses;
mod marker;
mod other;
mod pretrained;
mod publish;
mod reserve;
mod room;
mod save;

pub use checkpoints::Checkpoints;
pub use export::{export, export_ema};
pub use find::{best, newest};
pub use joint::JointCheckpoints;
pub use pretrained::{Pretrained, Source};
pub use publish::Export;

pub use crate::state_dict::metric::Metric;
