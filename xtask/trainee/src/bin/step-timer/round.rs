//! What the timed ranks report. xtask compiles this file too, through a link.

/// The seconds that each thing took, one after the other.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Round {
    /// A step in plain Burn, on all ranks at once.
    pub(crate) alone: f64,
    /// The backward pass of that step, on rank 0.
    pub(crate) backward: f64,
    /// A step of the trainer.
    pub(crate) synced: f64,
    /// An all-reduce of as many bytes as the trainer sends.
    pub(crate) transfer: f64,
}
