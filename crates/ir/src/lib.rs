//! Tensor handles and the errors that they carry.
//!
//! A failure lives on the tensor: work that did not run leaves its outputs [`Handle::Errored`], and
//! the caller meets the [`TensorError`] on reading one.

mod error;
mod handle;

pub use error::TensorError;
pub use handle::Handle;
