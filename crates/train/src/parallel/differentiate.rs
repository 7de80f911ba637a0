use burn::Tensor;
use burn::tensor::Gradients;
use burnring_core::CommResult;

use super::invalid;
use crate::autograd::gradients;
use crate::autograd::pass::Pass;
use crate::unwinding::try_forward;

/// Runs `forward` and then backward from the loss that it returns. Every rank must call it.
///
/// Backward takes the collectives that `forward` made on this thread in reverse order, all of them,
/// whatever else differs between the ranks' graphs. `Tensor::backward` promises neither, and can
/// only warn of a failure. A tensor that no rank's loss depends on gets no gradient.
///
/// Burn's own order follows the depth of each operation, so ranks whose graphs differ could pair
/// the wrong tensors, and after a failure `Tensor::backward` gives NaN gradients. Here the ranks
/// also exchange one byte before each collective of backward, to learn whether any rank's loss uses
/// it.
///
/// It may be called within a trainer's loss, as for the gradient of an input. That adds nothing to
/// the gradients of the step.
///
/// ```
/// # use burn::prelude::*;
/// # use burnring_train::parallel::{Losses, all_reduce, differentiate};
/// # let group = burnring_group::ProcessGroup::from_env()?;
/// let own = Tensor::<1>::from_data([3.0], &Device::default().autodiff()).require_grad();
/// let (loss, gradients) =
///     differentiate(|| Ok(all_reduce(&group, own.clone(), Losses::Repeated)?.square()))?;
/// assert_eq!(own.grad(&gradients).unwrap().into_scalar::<f32>(), 6.0);
/// # burnring_core::CommResult::Ok(())
/// ```
///
/// # Errors
///
/// The error of `forward`, or else the first failure in backward, such as a lost rank. An error of
/// `forward` also aborts the groups that it has used, whose other ranks may have gone on.
///
/// In a trainer, such a step is not skipped. The ring of a `RingAttention` cannot be aborted, so
/// without a trainer, end the process or abort the ring's group.
#[track_caller]
pub fn differentiate(
    forward: impl FnOnce() -> CommResult<Tensor<1>>,
) -> CommResult<(Tensor<1>, Gradients)> {
    let _line = crate::user_line::here().enter();
    let mut pass = Pass::default();
    let loss = pass.try_forward(|| try_forward(forward).flatten())?;
    let loss = pass.seal(loss);
    if !loss.is_tracked() {
        return Err(invalid("the loss depends on no tensor that requires a gradient"));
    }
    let gradients = gradients(loss.clone());
    pass.check().map(|()| (loss.without_autodiff(), gradients))
}
