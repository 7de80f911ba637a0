//! Takes the gradients of a rank's batches to the reducer, for whatever schedule computes them.

use std::sync::Arc;

use burn::Tensor;
use burn::backend::DispatchTensor;
use burnring_core::{CommError, CommResult, ErrorKind, Rank};
use burnring_group::ProcessGroup;
use parking_lot::Mutex;

use crate::Loss;
use crate::autograd::pass::Pass;
use crate::autograd::{Leaf, gradients_of};
use crate::reducer::Reducer;
use crate::sharding::begin_backward;
use crate::unwinding::try_forward;

pub(crate) struct Accumulator<'a> {
    pub(crate) reducer: &'a Arc<Mutex<Reducer>>,
    pub(crate) weights: Vec<Leaf>,
    /// A power of two near a rank's number of samples over the loss scale, and the same on all ranks.
    pub(crate) unit: f64,
    pub(crate) loss_scale: Option<f64>,
    pub(crate) is_last_batch: bool,
    pub(crate) outlives_groups: bool,
    /// Under DiLoCo, the job's numbers of the ranks in this one's replica.
    pub(crate) replica: Option<&'a [Rank]>,
    pub(crate) shares_layers: bool,
    /// Where the last forward pass made collectives, and so where other ranks may wait in the next.
    pub(crate) forward_groups: &'a mut Vec<ProcessGroup>,
}

impl Accumulator<'_> {
    /// The plain schedule: one forward pass and one backward pass. Returns the number of samples.
    pub(crate) fn forward_backward(
        &mut self,
        forward: impl FnOnce() -> CommResult<Loss>,
    ) -> CommResult<f64> {
        let expected = std::mem::take(self.forward_groups);
        // Other ranks may be waiting in a layer, so the step cannot be skipped.
        let release = |error: CommError| {
            expected.iter().for_each(|group| group.abort(&error));
            if error.tensor_error().is_some() && (self.shares_layers || !expected.is_empty()) {
                return CommError::new(ErrorKind::Aborted, error);
            }
            error
        };
        let mut pass = Pass::default();
        let loss = pass.try_forward(|| try_forward(forward).flatten().map_err(release))?;
        *self.forward_groups = pass.groups().to_vec();
        if pass.communicated() && self.outlives_groups {
            let message = "the model communicates in forward, with ranks that an elastic job may lose. \
                           Run without --min-ranks";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        } else if self.replica.is_some_and(|own| {
            pass.groups().iter().flat_map(ProcessGroup::job_ranks).any(|rank| !own.contains(rank))
        }) {
            let message = "the model communicates in forward with other replicas, as `SyncBatchNorm` does. Under \
                           DiLoCo they take their steps apart, so keep each layer's group within a replica";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        } else if pass.communicated() {
            self.backward(pass, (self.root(&loss), self.unit), true, Vec::new())?;
        } else if loss.samples > 0 {
            // Weighting the gradients, and not the loss, keeps half floats in their range.
            let (mean, samples) = (loss.mean.clone(), loss.samples as f64);
            let root = match self.loss_scale {
                Some(scale) => (mean * scale, samples / scale),
                None => (mean, samples),
            };
            self.backward(pass, root, true, Vec::new())?;
        }
        Ok(self.count(loss))
    }

    /// Keeps `loss` for the step's one read, and returns its number of samples.
    pub(crate) fn count(&self, loss: Loss) -> f64 {
        let samples = loss.samples as f64;
        self.reducer.lock().add_loss(loss);
        samples
    }

    /// Where backward starts if it mixes the gradients of several losses, which must therefore be
    /// weighted first. Its gradients count [`unit`](Self::unit) times.
    pub(crate) fn root(&self, loss: &Loss) -> Tensor<1> {
        match loss.samples {
            // The mean of nothing may be NaN, and so would its gradient be.
            0 => Tensor::zeros([1], (&loss.mean.device(), loss.mean.dtype())),
            samples => loss.mean.clone() * (samples as f64 / self.unit),
        }
    }

    /// Runs the backward half of `pass` from the scalar `root`, and counts the parameters' gradients `weight`
    /// times. Returns the flat gradient of each of `inputs`. `is_last` is for a batch's last call.
    pub(crate) fn backward(
        &self,
        mut pass: Pass,
        (root, weight): (Tensor<1>, f64),
        is_last: bool,
        inputs: Vec<DispatchTensor>,
    ) -> CommResult<Vec<Option<Tensor<1>>>> {
        if is_last && self.is_last_batch {
            self.reducer.lock().begin_final_pass();
        }
        begin_backward(weight, pass.communicated());
        let reducer = self.reducer.clone();
        let receive = move |slot, gradient| reducer.lock().add(slot, gradient, weight);
        let of_inputs = gradients_of(pass.seal(root), inputs, &self.weights, receive);
        pass.check().map(|()| of_inputs)
    }
}
