//! What each way of dividing the work adds to a step.
//!
//! Every step averages its gradients in the [reducer](crate::reducer). A strategy wraps the passes or the
//! update, or works on the averaged gradients. A trainer has a list of them, of which the first is outermost.

mod data_parallel;
mod hooks;
mod mixed_precision;
mod owners;
mod shared_updates;
mod summed_copies;
mod tensor_parallel;
mod zero;

pub(crate) use data_parallel::FullySharded;
pub(crate) use hooks::{Strategies, Strategy};
pub(crate) use mixed_precision::MixedPrecision;
pub(crate) use owners::Owners;
pub(crate) use shared_updates::{DeviceKinds, SharedUpdates};
pub(crate) use summed_copies::SummedCopies;
pub(crate) use tensor_parallel::TensorParallel;
pub(crate) use zero::Zero;
