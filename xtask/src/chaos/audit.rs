//! Checks that all reports tell of one run, and of the same as an undisturbed process's.
//!
//! A process may finish a step and be lost before any other does. The survivors then take that step
//! again, and rightly differ. So a step counts once its process has finished the next, or has ended
//! with the job. A job that has gone back to a checkpoint takes steps again too, but in a later layout.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};

use super::protocol::Step;

/// Rounding differs with the number of ranks, and builds up over thousands of steps.
const LOSS_TOLERANCE: f64 = 1e-3;

/// By part.
type Digests = HashMap<usize, u64>;

#[derive(Default)]
pub(super) struct Audit {
    /// By number, in the latest layout that took it.
    steps: BTreeMap<u64, Step>,
    /// By layout and number, the first report and the weights of each part.
    reports: HashMap<(u64, u64), (usize, Step, Digests)>,
    /// By layout, the times of its first and its last step.
    spans: BTreeMap<u64, (SystemTime, SystemTime)>,
    /// The layouts that began at a checkpoint.
    pub rewinds: BTreeSet<u64>,
}

impl Audit {
    /// Takes in that process `name` went from one step to the `next`. Only a new layout may have been without it,
    /// or have gone back.
    pub(super) fn follow(&mut self, name: usize, step: Step, next: Step) -> Result<()> {
        let (from, to) = (step.number, next.number);
        ensure!(
            to == from + 1 || next.layout > step.layout,
            "lost or repeated step: process {name} went from {from} to {to}"
        );
        self.rewinds.extend((to <= from).then_some(next.layout));
        self.count(name, step)
    }

    pub(super) fn count(&mut self, name: usize, step: Step) -> Result<()> {
        let span = self.spans.entry(step.layout).or_insert((step.at, step.at));
        *span = (span.0.min(step.at), span.1.max(step.at));
        let spans = self.spans.values();
        let do_overlap =
            spans.clone().zip(spans.skip(1)).any(|(earlier, later)| earlier.1 > later.0);
        let latest = self.steps.entry(step.number).or_insert(step);
        *latest = std::cmp::max_by_key(step, *latest, |it| it.layout);

        let (other, known, weights) =
            self.reports.entry((step.layout, step.number)).or_insert((name, step, HashMap::new()));
        let problem = match step {
            Step { roll, .. } if roll != known.roll || do_overlap => "two groups trained at once",
            _ if *weights.entry(step.part).or_insert(step.weights) != step.weights => {
                "the weights differ"
            }
            Step { loss, .. } if loss.map(f64::to_bits) != known.loss.map(f64::to_bits) => {
                "the losses differ"
            }
            _ => return Ok(()),
        };
        bail!("{problem}: see processes {other} and {name} in step {}", step.number)
    }

    pub(super) fn last_step(&self) -> u64 {
        self.steps.last_key_value().map_or(0, |(number, _)| *number)
    }

    /// Returns the largest relative difference in loss from `undisturbed`.
    pub(super) fn compare(&self, undisturbed: &Self) -> Result<f64> {
        let mut largest = 0f64;
        for number in 1..=self.last_step().max(undisturbed.last_step()) {
            let [Some(step), Some(expected)] =
                [self, undisturbed].map(|audit| audit.steps.get(&number))
            else {
                bail!("lost step: no process took step {number}");
            };
            ensure!(step.samples == expected.samples, "lost or repeated samples in step {number}");
            let (loss, expected) = (step.loss.unwrap_or(1.0), expected.loss.unwrap_or(1.0));
            let difference = (loss / expected - 1.0).abs();
            ensure!(
                difference <= LOSS_TOLERANCE,
                "the loss of step {number} is {loss}, but {expected} in an undisturbed run"
            );
            largest = largest.max(difference);
        }
        Ok(largest)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn step(number: u64) -> Step {
        let (at, loss) = (SystemTime::UNIX_EPOCH + Duration::from_secs(number), Some(0.5));
        Step {
            at,
            number,
            rank: 0,
            ranks: 2,
            layout: 0,
            part: 0,
            loss,
            weights: number,
            samples: number,
            roll: 7,
        }
    }

    fn audit(steps: impl IntoIterator<Item = Step>) -> Audit {
        let mut audit = Audit::default();
        steps.into_iter().for_each(|step| audit.count(0, step).unwrap());
        audit
    }

    #[test]
    fn a_process_that_strays_is_caught_with_its_next_step() {
        let follow = |step, next| audit([1, 2].map(self::step)).follow(1, step, next);
        follow(step(1), Step { weights: 0, roll: 0, ..step(2) }).unwrap();

        for (step, next, expected) in [
            (step(1), step(3), "lost or repeated step"),
            (step(1), step(1), "lost or repeated step"),
            (Step { weights: 0, ..step(1) }, step(2), "the weights differ"),
            (Step { loss: None, ..step(1) }, step(2), "the losses differ"),
            (Step { roll: 0, ..step(1) }, step(2), "two groups"),
            (Step { layout: 1, ..step(1) }, Step { layout: 1, ..step(2) }, "two groups"),
        ] {
            assert!(follow(step, next).unwrap_err().to_string().starts_with(expected));
        }
    }

    #[test]
    fn a_run_must_match_the_undisturbed_one() {
        let compare =
            |second| audit([step(1), second, step(3)]).compare(&audit([1, 2, 3].map(step)));
        assert!(compare(Step { loss: Some(0.500_01), ..step(2) }).unwrap() > 1e-5);

        for (second, expected) in [
            (step(1), "lost step"),
            (Step { samples: 0, ..step(2) }, "lost or repeated samples"),
            (Step { loss: Some(0.51), ..step(2) }, "the loss of step 2"),
            (Step { loss: Some(f64::NAN), ..step(2) }, "the loss of step 2"),
        ] {
            assert!(compare(second).unwrap_err().to_string().starts_with(expected));
        }
    }
}
