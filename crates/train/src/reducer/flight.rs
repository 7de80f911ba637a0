//! Buckets on their way.

use std::time::Duration;

use burn::Tensor;
use burnring_core::{CommResult, DeviceBuffer};
use burnring_group::Pending;
use burnring_ir::TensorError;

use super::timed;
use crate::sharding::Scattering;

pub(super) enum InFlight {
    Whole(CommResult<Pending<Box<dyn DeviceBuffer>>>),
    /// Each rank gets only the rows that it updates.
    Own(Scattering),
}

pub(super) enum Arrived {
    Whole(Box<dyn DeviceBuffer>),
    Own(Vec<Option<Tensor<1>>>),
}

/// Waits for all buckets. If a device failed on one, all ranks have that same error.
pub(super) fn arrival(
    in_flight: Vec<InFlight>,
    waited: &mut Duration,
) -> CommResult<Result<Vec<Arrived>, TensorError>> {
    let wait = |bucket: InFlight| {
        apart(match bucket {
            InFlight::Whole(pending) => pending?.wait().map(Arrived::Whole),
            InFlight::Own(scattering) => scattering.wait().map(Arrived::Own),
        })
    };
    // They finish in order, so this thread stops only for the last.
    let sums: CommResult<Vec<_>> =
        timed(waited, || in_flight.into_iter().rev().map(wait).collect());
    Ok(sums?.into_iter().rev().collect())
}

/// Tells an errored tensor, which costs only the step, from a failure of the call itself.
pub(crate) fn apart<T>(outcome: CommResult<T>) -> CommResult<Result<T, TensorError>> {
    match outcome {
        Ok(value) => Ok(Ok(value)),
        Err(error) => error.tensor_error().cloned().map(Err).ok_or(error),
    }
}
