//! What a run found, in the shape of bench.json.

use std::collections::BTreeMap;

use serde::Serialize;

use super::case::{Case, Link};
use super::contender::Contender;
use super::machine::Machine;
use super::setups::Setup;
use super::targets::Verdict;

#[derive(Serialize)]
pub(super) struct Report {
    format_version: u32,
    pub(super) machine: Machine,
    pub(super) versions: BTreeMap<Contender, String>,
    pub(super) seconds: f64,
    pub(super) left_out: Vec<String>,
    pub(super) targets: Vec<Verdict>,
    pub(super) setups: Vec<SetupRecord>,
    pub(super) measurements: Vec<Measurement>,
    pub(super) waits: Vec<Waits>,
}

#[derive(Serialize)]
pub(super) struct SetupRecord {
    pub(super) link: Link,
    pub(super) ranks: usize,
    #[serde(flatten)]
    pub(super) setup: Setup,
}

#[derive(Serialize)]
pub(super) struct Measurement {
    #[serde(flatten)]
    pub(super) case: Case,
    count: usize,
    calls_per_batch: usize,
    pub(super) outcomes: BTreeMap<Contender, Outcome>,
    trial_bytes: usize,
    /// Every setting with its time at that size, unless an earlier measurement lists them.
    pub(super) trials: Vec<(Contender, Outcome)>,
}

/// A contender's time for one call, and its settings.
#[derive(Serialize)]
pub(super) struct Outcome {
    pub(super) time_us: f64,
    pub(super) rounds_us: Vec<f64>,
    pub(super) setup: String,
    pub(super) algorithm: String,
}

/// What the busiest rank used while another was late.
#[derive(Serialize)]
pub(super) struct Waits {
    #[serde(flatten)]
    pub(super) case: Case,
    pub(super) lateness_s: f64,
    pub(super) shares_of_a_core: BTreeMap<Contender, f64>,
}

impl Report {
    pub(super) fn new(machine: Machine, left_out: Vec<String>) -> Self {
        Self {
            format_version: 1,
            machine,
            versions: BTreeMap::new(),
            seconds: 0.0,
            left_out,
            targets: Vec::new(),
            setups: Vec::new(),
            measurements: Vec::new(),
            waits: Vec::new(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.measurements.is_empty() && self.waits.is_empty()
    }
}

impl Measurement {
    pub(super) fn new(case: Case, outcomes: BTreeMap<Contender, Outcome>) -> Self {
        let (count, calls_per_batch) = (case.count(), case.calls_per_batch());
        let trial_bytes = case.for_trials().bytes;
        Self { case, count, calls_per_batch, outcomes, trial_bytes, trials: Vec::new() }
    }

    /// How many times as fast as `other` the `contender` was: the median of the rounds' ratios.
    pub(super) fn ratio(&self, contender: Contender, other: Contender) -> Option<f64> {
        let rounds = |contender| self.outcomes.get(&contender).map(|outcome| &outcome.rounds_us);
        let ratios = rounds(other)?.iter().zip(rounds(contender)?).map(|(other, own)| other / own);
        Some(median(&ratios.collect::<Vec<_>>()))
    }

    /// The ratio against whichever peer makes it least.
    pub(super) fn lead(&self, contender: Contender) -> Option<f64> {
        Contender::PEERS.into_iter().filter_map(|peer| self.ratio(contender, peer)).reduce(f64::min)
    }
}

pub(super) fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}
