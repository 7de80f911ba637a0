//! What `cargo xtask bench-memory` and its training program tell each other. xtask compiles this
//! file too, through a link.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Case {
    /// 100 million parameters, on 4 sequences of 64 tokens
    Weights,
    /// 10 million parameters, on 8 sequences of 256 tokens
    Activations,
    /// A small model on one sequence of 8,192 tokens
    Context,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    /// The highest resident memory that any rank had at any time.
    pub(crate) peak_bytes: u64,
    /// That of rank 0's fastest step.
    pub(crate) step_seconds: f64,
    pub(crate) losses: Vec<f64>,
}
