//! Makes one rank's failure every rank's, so that none waits for it.

use burnring_core::{CommError, CommResult, ErrorKind, RankList};
use burnring_group::ProcessGroup;
use burnring_ir::TensorError;

/// Why a step does not update the weights.
pub(crate) enum StepError {
    /// All ranks know the cause, and go on to the next step.
    Skipped(TensorError),
    /// A skip that the loss scale may have caused, and the step's number of samples.
    Overflowed(TensorError, f64),
    Failed(CommError),
}

pub(crate) type StepResult<T> = Result<T, StepError>;

impl From<CommError> for StepError {
    fn from(error: CommError) -> Self {
        Self::Failed(error)
    }
}

impl From<StepError> for CommError {
    fn from(error: StepError) -> Self {
        match error {
            StepError::Skipped(cause) | StepError::Overflowed(cause, _) => cause.into(),
            StepError::Failed(error) => error,
        }
    }
}

/// Tells an errored tensor, which costs only the step, from a failure of the call itself.
pub(crate) fn apart<T>(outcome: CommResult<T>) -> CommResult<Result<T, TensorError>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(error) => error.tensor_error().cloned().map(Err).ok_or(error),
    }
}

/// Whether `error` is one that shrinking can cure.
pub(crate) fn ends_group(error: &CommError) -> bool {
    matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Aborted | ErrorKind::Timeout)
}

/// Returns `own` if all ranks succeeded, and otherwise the first failure.
pub(crate) fn agreed<T>(group: &ProcessGroup, own: CommResult<T>) -> CommResult<T> {
    verdict(group, own)?
}

/// Like [`agreed`], after work that communicates. An error that has ended a group is not shared, since the other
/// ranks may never come to hear of it.
pub(crate) fn agreed_unless_ended<T>(group: &ProcessGroup, own: CommResult<T>) -> CommResult<T> {
    match own {
        Err(error) if ends_group(&error) => Err(error),
        own => agreed(group, own),
    }
}

/// Like [`agreed`], with a failure to communicate kept apart as the outer error.
pub(crate) fn verdict<T>(group: &ProcessGroup, own: CommResult<T>) -> CommResult<CommResult<T>> {
    let errors = group.all_gather_object(&own.as_ref().err().cloned())?;
    let Some(first) = errors.iter().flatten().next() else { return Ok(own) };
    let ranks: Vec<_> =
        (0..errors.len()).filter(|&rank| errors[rank].as_ref() == Some(first)).collect();
    Ok(Err(match ranks.len() == errors.len() {
        // An error that all have found together may know better whom it is about.
        true if !first.ranks().is_empty() => first.clone(),
        true => first.clone().about(ranks),
        false => first.clone().context(format_args!("on {}", RankList(&ranks))).about(ranks),
    }))
}

/// Waits until all ranks have an `error` that they have found together. A rank that went on to shrink the job would
/// otherwise end the call from which a slower one is yet to learn that it must leave.
pub(crate) fn let_all_hear(group: &ProcessGroup, error: &CommError) {
    if !ends_group(error) && error.kind() != ErrorKind::Deadlock {
        // A loss is met again in the next call.
        let _ = group.barrier();
    }
}

/// Waits until the results that `group` has only queued are there, on every rank's card. Nothing may
/// be kept of them before.
pub(crate) fn confirm_queued(group: &ProcessGroup) -> CommResult<()> {
    group.card_backend().map_or(Ok(()), |_| group.barrier())
}
