//! Averages the values that a loss names over all ranks, inside a sum that the step makes anyway.

use std::collections::{BTreeMap, BTreeSet};

use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use parking_lot::Mutex;

/// Each name adds two numbers to a message of every later step.
const MAX_NAMES: usize = 1024;

/// By name, the sum of a metric's terms and their count.
#[derive(Debug, Default)]
pub(crate) struct MetricSums(BTreeMap<String, [f64; 2]>);

impl MetricSums {
    pub(crate) fn add(&mut self, name: &str, [sum, count]: [f64; 2]) {
        let total = self.0.entry(name.to_owned()).or_default();
        *total = [total[0] + sum, total[1] + count];
    }

    pub(crate) fn means(self) -> BTreeMap<String, f64> {
        let counted = self.0.into_iter().filter(|(_, [_, count])| *count > 0.0);
        counted.map(|(name, [sum, count])| (name, sum / count)).collect()
    }
}

/// The names that any rank has used. A rank with no batch, or an early stage, has none of its own.
#[derive(Default)]
pub(crate) struct MetricNames(Mutex<BTreeSet<String>>);

impl MetricNames {
    /// This rank's terms of the sum: whether it has a new name, and then two for each known one.
    pub(crate) fn terms(&self, own: &MetricSums) -> Vec<f64> {
        let known = self.0.lock();
        let has_new = own.0.keys().any(|name| !known.contains(name));
        let pairs = known.iter().flat_map(|name| own.0.get(name).copied().unwrap_or_default());
        [has_new.into()].into_iter().chain(pairs).collect()
    }

    /// The means, from the `sums` of all ranks' terms. Only a step with a new name communicates here.
    pub(crate) fn means(
        &self,
        group: &ProcessGroup,
        own: &MetricSums,
        sums: &[f64],
    ) -> CommResult<BTreeMap<String, f64>> {
        let (mut known, mut all) = (self.0.lock(), MetricSums::default());
        if sums[0] == 0.0 {
            known.iter().zip(sums[1..].as_chunks().0).for_each(|(name, pair)| all.add(name, *pair));
            return Ok(all.means());
        }
        for (name, pair) in group.all_gather_object(&own.0)?.into_iter().flatten() {
            all.add(&name, pair);
            known.insert(name);
        }
        if known.len() > MAX_NAMES {
            let message = format!("the losses have named more than {MAX_NAMES} metrics");
            return Err(CommError::new(ErrorKind::Limit, message));
        }
        Ok(all.means())
    }
}
