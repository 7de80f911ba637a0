use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::Step;
use crate::data::DataOrder;
use crate::lineage::Lineage;
use crate::precision::LossScale;
use crate::reducer::BucketForecast;
use crate::sharding::Plans;

/// How far training has come. It is the same on all ranks.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) lineage: Lineage,
    /// Decides the random numbers of every step.
    pub(crate) seed: u64,
    /// How many turns are finished, as the trainer counts them.
    pub(crate) turns: u64,
    /// How many steps have been taken or skipped in the present data.
    pub(crate) position: u64,
    /// That of the present data, unless the caller divides it.
    pub(crate) data_order: Option<DataOrder>,
    /// One for each update of the weights.
    pub(crate) losses: Vec<f64>,
    pub(crate) skipped_in_a_row: u64,
    /// How many calls for a step have found no batch since the last that did.
    pub(crate) empty_in_a_row: u64,
    /// The [unit](crate::accumulator::Accumulator::unit), once a step has counted its samples.
    pub(crate) loss_unit: Option<f64>,
    /// Only under `f16`.
    pub(crate) loss_scale: Option<LossScale>,
    /// The one that the program has set in place of the schedule's.
    pub(crate) learning_rate: Option<f64>,
    /// Whether the program has changed the model since it began.
    pub(crate) has_changed_model: bool,
    /// What the latest call for a step returns, also on a rank that did not finish it.
    pub(crate) last_step: Option<Step>,
    pub(crate) is_preempted: bool,
    /// The directories that the run has resumed from or saves to, and whether one rank reads each for all.
    pub(crate) checkpoints: Vec<(OsString, bool)>,
}

impl Progress {
    pub(crate) fn updates(&self) -> u64 {
        self.losses.len() as u64
    }
}

/// What earlier steps have shown of this rank's passes. It decides which values are added in which order,
/// so a resumed run needs it to get the same bits.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Forecast {
    pub(crate) buckets: BucketForecast,
    /// That of the [ordering](crate::autograd::GradientOrdering) of gradients.
    pub(crate) spacing: Option<usize>,
    pub(crate) plans: Plans,
}
