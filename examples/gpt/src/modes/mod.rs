//! The ways of `--parallel`, one to a file.
//!
//! All start from the same whole model and keep its parameters' names, so a checkpoint of one
//! resumes in any other. A model too large to draw whole would be built in parts from the start.

mod data_parallel;
mod fsdp;
mod pipeline;
mod ring;
mod tensor;

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::optim::ModuleOptimizer;
use burn::prelude::*;
use burnring::train::{Batches, Step, Trainer, TrainerOptions};
use burnring::{CommResult, ProcessGroup};

use crate::data::Batch;
use crate::model::Gpt;
use crate::writer::Writer;

pub(crate) use data_parallel::DataParallel;
pub(crate) use fsdp::Fsdp;
pub(crate) use pipeline::Pipelined;
pub(crate) use ring::Ring;
pub(crate) use tensor::TensorParallel;

/// One way to divide the work. Every rank calls each method.
pub(crate) trait Mode: Sized {
    /// What one rank holds of the [`Gpt`].
    type Model: Module;

    fn start(group: &ProcessGroup, recipe: Recipe) -> CommResult<(Self, Trainer<Self::Model>)>;

    fn step(
        &self,
        trainer: &mut Trainer<Self::Model>,
        batches: &mut Batches<Batch>,
    ) -> CommResult<Option<Step>>;

    /// Gives rank 0 a sample of the model's text.
    fn sample(&self, trainer: &Trainer<Self::Model>, writer: &Writer) -> CommResult<Vec<u8>>;
}

/// What one process would train, and how.
pub(crate) struct Recipe {
    pub whole: Gpt,
    pub optimizer: ModuleOptimizer,
    pub schedule: ModuleLrScheduler,
    pub options: TrainerOptions,
}
