use burnring_core::{CommError, CommResult, ErrorKind};

const DEFAULT_FRAGMENTS: u64 = 8;

/// After this many periods the outer momentum may be one half.
const WARM_UP_PERIODS: f32 = 8.0;

/// Training with rare synchronisation, for links that are too slow to carry every step's gradients.
///
/// Each replica along the data axis takes its own steps on its own share of each batch. Every `period` steps the
/// replicas average how far they have moved from the global weights, weighted by their samples, and an outer
/// optimizer moves the global weights by that. The model does so in fragments, in turn, while training goes on.
///
/// ```
/// # use burnring_train::{Diloco, TrainerOptions};
/// let options = TrainerOptions::default().diloco(Diloco::every(100).bits(4));
/// ```
///
/// A [`Step`](crate::Step) then tells of this rank's replica alone. The replicas have one model at the end of the
/// data, in a checkpoint and inside [`together`](crate::Trainer::together), for which they average their weights.
/// So does any other call that all ranks make between steps, such as `set_learning_rate`. Averaging sends 8 bits or
/// more and leaves the outer optimizer alone. [`losses`](crate::Trainer::losses) then has the means of all replicas,
/// except that it has those of one replica from the last averaging up to a step at which ranks came or went.
///
/// A skipped step counts as an update that changes nothing. Running statistics travel in 32 bits, and are plainly
/// averaged. A checkpoint has the first replica's inner optimizer and moving average, which all replicas resume with.
/// When replicas come or go the others keep their own state, a newcomer copies the first one's, and a replica that was
/// some steps behind skips those steps.
#[derive(Clone, Copy, Debug, PartialEq)]
#[doc(alias = "local_sgd", alias = "sync_every")]
pub struct Diloco {
    pub(crate) period: u64,
    fragments: Option<u64>,
    overlap: Option<u64>,
    pub(crate) bits: u8,
    rate: f32,
    momentum: f32,
}

impl Diloco {
    /// Synchronises each weight once in `period` steps.
    pub fn every(period: u64) -> Self {
        Self { period, fragments: None, overlap: None, bits: 8, rate: 1.0, momentum: 0.9 }
    }

    /// Divides the model into `count` fragments, whose turns are spread evenly over the period. The default is 8,
    /// or the period if that is less. A tensor is never cut.
    #[must_use]
    pub fn fragments(self, count: u64) -> Self {
        Self { fragments: Some(count), ..self }
    }

    /// Takes this many `steps` while a fragment travels, and waits for it only then. They must be fewer than the
    /// period. By default a fragment has until the next one leaves.
    #[must_use]
    pub fn overlap(self, steps: u64) -> Self {
        Self { overlap: Some(steps), ..self }
    }

    /// Sends 4, 8 or 32 `bits` for each weight. The default is 8, and each 128 share a scale. What
    /// rounding leaves out is sent the next time.
    #[must_use]
    pub fn bits(self, bits: u8) -> Self {
        Self { bits, ..self }
    }

    /// Sets the learning `rate` and the Nesterov `momentum` of the outer optimizer, which is SGD. The defaults are
    /// 1 and 0.9. With 1 and 0 the replicas plainly average their weights.
    ///
    /// The momentum warms up: after `t` periods it is at most `t / (t + 8)`. Early in training one period's progress
    /// says little about the next, and the full momentum would overshoot.
    #[must_use]
    pub fn outer_sgd(self, rate: f32, momentum: f32) -> Self {
        Self { rate, momentum, ..self }
    }

    pub(crate) fn fragment_count(&self) -> u64 {
        self.fragments.unwrap_or(DEFAULT_FRAGMENTS.min(self.period))
    }

    pub(crate) fn steps_of_overlap(&self) -> u64 {
        self.overlap.unwrap_or_else(|| (self.period / self.fragment_count()).min(self.period - 1))
    }

    /// The rate and the momentum of an outer step after this many `updates`.
    pub(crate) fn outer_sgd_after(&self, updates: u64) -> [f32; 2] {
        let periods = updates as f32 / self.period as f32;
        [self.rate, self.momentum.min(periods / (periods + WARM_UP_PERIODS))]
    }

    /// The fragment that leaves after this many `updates`.
    pub(crate) fn fragment_after(&self, updates: u64) -> Option<usize> {
        let (count, within) =
            (u128::from(self.fragment_count()), updates.checked_sub(1)? % self.period);
        let left_by = |steps: u64| u128::from(steps) * count / u128::from(self.period);
        (left_by(within + 1) > left_by(within)).then(|| left_by(within) as usize)
    }

    pub(crate) fn check(&self) -> CommResult<()> {
        let Self { period, bits, rate, momentum, .. } = *self;
        let problem = if period == 0 {
            "its period is 0, but it must be at least 1 step".to_owned()
        } else if !(1..=period.min(1024)).contains(&self.fragment_count()) {
            format!(
                "it has {} fragments, but must have 1 to {}",
                self.fragment_count(),
                period.min(1024)
            )
        } else if self.steps_of_overlap() >= period {
            format!(
                "its overlap is {} steps, but it must be below the period of {period}",
                self.steps_of_overlap()
            )
        } else if ![4, 8, 32].contains(&bits) {
            format!("it has {bits} bits, but must have 4, 8 or 32")
        } else if !(rate > 0.0 && rate.is_finite() && (0.0..1.0).contains(&momentum)) {
            format!(
                "its outer rate is {rate} and its momentum {momentum}, but the rate must be above 0, and the \
                 momentum at least 0 and below 1"
            )
        } else {
            return Ok(());
        };
        Err(CommError::new(ErrorKind::InvalidCall, problem).context("cannot use DiLoCo"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fragment_leaves_once_in_a_period_and_the_last_at_its_end() {
        let turns = |diloco: Diloco| {
            let turn = |updates| Some((updates, diloco.fragment_after(updates)?));
            Vec::from_iter((0..=2 * diloco.period).filter_map(turn))
        };
        assert_eq!(turns(Diloco::every(1)), [(1, 0), (2, 0)]);
        assert_eq!(turns(Diloco::every(5).fragments(1)), [(5, 0), (10, 0)]);
        assert_eq!(
            turns(Diloco::every(7).fragments(3)),
            [(3, 0), (5, 1), (7, 2), (10, 0), (12, 1), (14, 2)]
        );
    }
}
