//! `ddp` and `zero`: each rank has the whole model and a part of each batch. ZeRO is one option more.

use burnring::train::{Batches, Step, Trainer};
use burnring::{CommResult, ProcessGroup};

use super::{Mode, Recipe};
use crate::data::Batch;
use crate::model::Gpt;
use crate::writer::Writer;

pub(crate) struct DataParallel;

impl Mode for DataParallel {
    type Model = Gpt;

    fn start(group: &ProcessGroup, recipe: Recipe) -> CommResult<(Self, Trainer<Gpt>)> {
        let Recipe { whole, optimizer, schedule, options } = recipe;
        Ok((Self, Trainer::with_options(group, whole, optimizer, schedule, options)?))
    }

    fn step(
        &self,
        trainer: &mut Trainer<Gpt>,
        batches: &mut Batches<Batch>,
    ) -> CommResult<Option<Step>> {
        trainer.step(batches, Gpt::loss)
    }

    fn sample(&self, trainer: &Trainer<Gpt>, writer: &Writer) -> CommResult<Vec<u8>> {
        writer.write_on_rank_0(trainer.group(), trainer.model())
    }
}
