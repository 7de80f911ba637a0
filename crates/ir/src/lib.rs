//! Tensor handles and the errors that they carry.
//!
//! A failure lives on the tensor: work that did not run leaves its outputs [`Handle::Errored`], and
//! the caller meets the [`TensorError`] on reading one.
//!
//! The `commands` feature adds what only the router needs: the table of a device's handles, and the
//! stream of commands that a driver sends to its workers.

#[cfg(feature = "commands")]
pub mod commands;
mod error;
mod handle;
#[cfg(feature = "commands")]
mod table;

pub use error::TensorError;
pub use handle::Handle;
#[cfg(feature = "commands")]
pub use table::HandleTable;
