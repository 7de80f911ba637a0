//! What a run found, in the shape of bench.json.

use std::collections::BTreeMap;
use std::iter::zip;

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

    /// How many times as fast as `other` the `contender` was in each round.
    fn ratios(&self, contender: Contender, other: Contender) -> Option<Vec<f64>> {
        let rounds = |contender| self.outcomes.get(&contender).map(|outcome| &outcome.rounds_us);
        Some(zip(rounds(other)?, rounds(contender)?).map(|(other, own)| other / own).collect())
    }

    /// The median of those.
    pub(super) fn ratio(&self, contender: Contender, other: Contender) -> Option<f64> {
        self.ratios(contender, other).map(|ratios| median(&ratios))
    }

    /// The ratio against whichever peer makes it least.
    pub(super) fn lead(&self, contender: Contender) -> Option<f64> {
        self.lead_quartiles(contender).map(|[_, median, _]| median)
    }

    /// The lead, between the lower and the upper quartile of its rounds.
    pub(super) fn lead_quartiles(&self, contender: Contender) -> Option<[f64; 3]> {
        let ratios = Contender::PEERS.into_iter().filter_map(|peer| self.ratios(contender, peer));
        let quartiles = |ratios: Vec<f64>| [0.25, 0.5, 0.75].map(|share| quantile(&ratios, share));
        ratios.map(quartiles).min_by(|a, b| a[1].total_cmp(&b[1]))
    }
}

pub(super) fn median(values: &[f64]) -> f64 {
    quantile(values, 0.5)
}

/// The value below which this `share` of `values` lies, interpolated between the two nearest.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let place = share * (sorted.len() - 1) as f64;
    let [below, above] = [place.floor(), place.ceil()].map(|index| sorted[index as usize]);
    below + place.fract() * (above - below)
}
