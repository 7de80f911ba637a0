//! What `cargo xtask bench-memory` and its training program tell each other. xtask compiles this
//! file too, through a link.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Case {
    /// 100 million parameters, on 4 sequences of 64 tokens
    Weights,
    /// A small model on one sequence of 8,192 tokens
    Context,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Strategy {
    /// Burn alone, with no trainer
    Plain,
    Ddp,
    Zero1,
    Zero2,
    Fsdp,
    Ring,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    /// The highest resident memory that any rank had at any time.
    pub(crate) peak_bytes: u64,
    pub(crate) losses: Vec<f64>,
}
