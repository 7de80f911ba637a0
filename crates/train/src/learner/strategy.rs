//! The two ways into the loop, as Burn's `SupervisedLearningStrategy`.

use std::cell::Cell;
use std::rc::Rc;

use burn::train::{
    EventProcessorTraining, InferenceStep, Interruption, Learner, LearnerModel, LearningResult,
    SupervisedLearningStrategy, SupervisedTrainingEventProcessor, TrainLoader, TrainStep,
    TrainingComponents, ValidLoader,
};
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use super::PortableOutput;
use super::epochs::Epochs;
use crate::record_device::RecordDevice;

/// The loop. Around it, Burn tells the renderer and the loggers of the start and the end.
pub(super) struct Together {
    pub(super) group: ProcessGroup,
    /// Burn's result has no place for a `CommError`.
    pub(super) outcome: Rc<Cell<CommResult<Option<Interruption>>>>,
    /// For the checkpoint that Burn loads before the loop.
    pub(super) record_device: Rc<Cell<Option<RecordDevice>>>,
}

impl<M> SupervisedLearningStrategy<M> for Together
where
    M: LearnerModel + TrainStep<Output: PortableOutput> + InferenceStep<Output: PortableOutput>,
{
    fn fit(
        &self,
        mut components: TrainingComponents<M>,
        mut learner: Learner<M>,
        training: TrainLoader<M>,
        validation: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        self.record_device.take();
        let loaders = (training, validation);
        let outcome = Epochs::run(&self.group, &mut learner, &mut components, loaders, first_epoch);
        self.outcome.set(outcome);
        (learner.model(), components.event_processor)
    }
}

/// The loop with nothing around it, for the ranks that do not lead.
pub(super) struct Following(pub(super) Together);

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Following
where
    Together: SupervisedLearningStrategy<M>,
{
    fn train(
        &self,
        learner: Learner<M>,
        training: TrainLoader<M>,
        validation: ValidLoader<M>,
        components: TrainingComponents<M>,
    ) -> LearningResult<M> {
        let first_epoch = components.checkpoint.unwrap_or(0) + 1;
        let (model, events) = self.fit(components, learner, training, validation, first_epoch);
        let (model, renderer) = (model.valid(), events.renderer());
        LearningResult { model, renderer, interrupted: None, error: None }
    }

    fn fit(
        &self,
        components: TrainingComponents<M>,
        learner: Learner<M>,
        training: TrainLoader<M>,
        validation: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        self.0.fit(components, learner, training, validation, first_epoch)
    }
}
