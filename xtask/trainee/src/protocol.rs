//! What the harness and its processes tell each other. xtask compiles this file too, through a link.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// A process's one argument, as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) struct Orders {
    /// No other process of the job has had it.
    pub name: usize,
    pub task: Task,
    pub plan: String,
    /// Where to save, in a job that may lose a part of its state.
    pub checkpoints: Option<PathBuf>,
    pub sabotage: Option<Sabotage>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Task {
    /// Train until a signal comes.
    Train,
    /// Train as fast as can be, up to this step.
    Replay(u64),
    /// Train this many steps, and keep a core busy in each for longer than the heartbeat timeout.
    Toil(u64),
    /// Make this many calls in which one rank differs.
    Disagree(u64),
}

/// A defect to give newcomers.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub(crate) enum Sabotage {
    /// Their optimizer rounds differently
    Weights,
    /// They learn from the wrong samples
    Samples,
    /// They never finish a forward pass
    Hang,
    /// They start a job of their own
    Split,
}

/// One line of a process's standard output, as JSON.
#[derive(Serialize, Deserialize)]
pub(crate) enum Event {
    /// It is a rank of the job, though perhaps a spare.
    Joined,
    Step(Step),
    Mismatch {
        round: u64,
        called: SystemTime,
        returned: SystemTime,
    },
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub at: SystemTime,
    pub number: u64,
    pub rank: usize,
    pub ranks: usize,
    /// How often the job has built its model anew.
    pub layout: u64,
    /// Ranks with the same one hold the same weights.
    pub part: usize,
    /// None if it was skipped.
    pub loss: Option<f64>,
    pub weights: u64,
    /// A hash of how often each sample has been learned from.
    pub samples: u64,
    /// A number that depends on which processes have taken part in each step so far.
    pub roll: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub at: SystemTime,
    /// The name of the `ErrorKind`.
    pub kind: String,
    pub ranks: Vec<usize>,
    pub message: String,
}
