use std::ops::Range;
use std::sync::{Arc, Weak};

use burn::tensor::{DType, Device, Tensor};
use burnring_core::{CommResult, Rank};
use burnring_group::ProcessGroup;
use parking_lot::Mutex;

use super::schedule;
use crate::autograd::pass::Pass;
use crate::unwinding::try_forward;

/// Those of this process's pipelines. A trainer sees no pipeline before its first step.
static DEVICES: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

/// One rank's place in a line of *stages*, each of which passes one float tensor on to the next.
///
/// A stage's model has the whole model's type, with `None` for what other stages hold. Its
/// parameters then have the names that they have in the whole model.
///
/// ```
/// # use burn::nn::{Linear, LinearConfig};
/// # use burn::prelude::*;
/// # use burnring_group::ProcessGroup;
/// # use burnring_train::pipeline::Pipeline;
/// # let (group, device) = (ProcessGroup::from_env()?, Device::default());
/// let pipeline = Pipeline::new(&group, &device)?;
/// let own = pipeline.layers(6);
/// let layers: Vec<Option<Linear>> =
///     (0..6).map(|i| own.contains(&i).then(|| LinearConfig::new(4, 4).init(&device))).collect();
/// # burnring_core::CommResult::Ok(())
/// ```
#[derive(Debug)]
pub struct Pipeline {
    /// A duplicate, so that the caller's messages never mix with the stages'.
    pub(super) group: ProcessGroup,
    device: Arc<Device>,
    /// The groups in which this stage's layers make collectives, as far as its passes have shown.
    pub(super) layer_groups: Mutex<Vec<ProcessGroup>>,
}

impl Pipeline {
    /// Makes rank `i` of `group` stage `i`, whose inputs are put on `device`. Every rank of `group`
    /// must call it.
    #[track_caller]
    pub fn new(group: &ProcessGroup, device: &Device) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        let group = group.duplicate().map_err(|error| error.context("cannot form a pipeline"))?;
        let (device, mut devices) = (Arc::new(device.clone()), DEVICES.lock());
        devices.retain(|device| device.strong_count() > 0);
        devices.push(Arc::downgrade(&device));
        Ok(Self { group, device, layer_groups: Mutex::default() })
    }

    /// This rank's stage, from 0.
    pub fn stage(&self) -> usize {
        self.group.rank()
    }

    /// How many stages there are.
    pub fn stages(&self) -> usize {
        self.group.world_size()
    }

    /// Whether this stage starts from the batch.
    pub fn is_first(&self) -> bool {
        self.previous_stage().is_none()
    }

    /// Whether this stage computes the loss.
    pub fn is_last(&self) -> bool {
        self.next_stage().is_none()
    }

    /// This stage's part of `count` layers, which may be empty. Parts differ by at most one layer,
    /// and the first and last stage are the last to get one more.
    pub fn layers(&self, count: usize) -> Range<usize> {
        schedule::layers(self.stage(), self.stages(), count)
    }

    pub(crate) fn job_ranks(&self) -> &[Rank] {
        self.group.job_ranks()
    }

    pub(crate) fn devices_in_use() -> Vec<Device> {
        DEVICES.lock().iter().filter_map(Weak::upgrade).map(Arc::unwrap_or_clone).collect()
    }

    pub(super) fn device(&self) -> Device {
        Device::clone(&self.device)
    }

    /// Runs this stage's layers as `pass`, and notes their groups.
    pub(super) fn run_layers<T>(
        &self,
        pass: &mut Pass,
        layers: impl FnOnce() -> CommResult<T>,
    ) -> CommResult<T> {
        let output = pass.forward(|| try_forward(layers).flatten());
        let mut known = self.layer_groups.lock();
        // A pass that failed may not have come to all of them.
        if output.is_ok() {
            known.clear();
        }
        known.extend_from_slice(pass.groups());
        output.and_then(|output| pass.check().map(|()| output))
    }

    /// Gives every stage the tensor that the last one has as its `own`.
    pub(crate) fn of_last_stage<const D: usize>(
        &self,
        own: Option<Tensor<D>>,
        shape: Vec<usize>,
        dtype: DType,
    ) -> CommResult<Tensor<D>> {
        let own =
            own.unwrap_or_else(|| Tensor::empty(shape, (&self.device().without_autodiff(), dtype)));
        self.group.broadcast(own, self.stages() - 1)
    }

    pub(super) fn previous_stage(&self) -> Option<Rank> {
        self.stage().checked_sub(1)
    }

    pub(super) fn next_stage(&self) -> Option<Rank> {
        Some(self.stage() + 1).filter(|&next| next < self.stages())
    }

    pub(super) fn job_rank(&self) -> Rank {
        self.job_ranks()[self.stage()]
    }

    /// A stage that stops in the middle of a pass would leave the others waiting for it.
    pub(super) fn or_abort<T>(&self, result: CommResult<T>) -> CommResult<T> {
        result.inspect_err(|error| self.group.abort(error))
    }
}
