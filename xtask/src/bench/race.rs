//! Finds each contender's best settings for a case, and has the contenders take turns at it.

use std::time::Duration;

use anyhow::Result;

use super::case::{Case, Link};
use super::contender::Contender;
use super::results::{Measurement, Outcome, Waits, median};
use super::team::{Readings, Schedule, Team};

const SECOND_TRIALS: usize = 4;
const FINALISTS: usize = 2;
/// How many times as long as the best setting another may take, and still race.
const CLOSE: f64 = 1.5;

const TRIAL: Schedule = schedule(Duration::from_micros(300), Duration::from_millis(1));
const ROUND: Schedule = schedule(Duration::from_millis(1), Duration::from_millis(3));
/// One call, for a case that is long enough to warm up by itself.
const ONE_CALL: Schedule = schedule(Duration::ZERO, Duration::ZERO);
const LATE: Schedule = Schedule { lateness: Duration::from_millis(500), ..TRIAL };

const fn schedule(warm_up: Duration, timing: Duration) -> Schedule {
    Schedule { warm_up, timing, lateness: Duration::ZERO }
}

pub(super) struct Race {
    teams: Vec<Team>,
    is_crowded: bool,
    rounds: Option<usize>,
    /// The case of the last trials, and its finalists.
    last: Option<(Case, Vec<Entry>)>,
}

/// A team with one of its algorithms.
#[derive(Clone)]
struct Entry {
    contender: Contender,
    team: usize,
    algorithm: String,
    times_us: Vec<f64>,
}

impl Entry {
    fn is_rival_of(&self, other: &Self) -> bool {
        self.contender == other.contender
    }

    fn is_same_as(&self, other: &Self) -> bool {
        self.team == other.team && self.algorithm == other.algorithm
    }

    fn least_us(&self) -> f64 {
        self.times_us.iter().copied().fold(f64::INFINITY, f64::min)
    }
}

impl Race {
    pub(super) fn new(teams: Vec<Team>, is_crowded: bool, rounds: Option<usize>) -> Self {
        Self { teams, is_crowded, rounds, last: None }
    }

    pub(super) fn run(&mut self, case: &Case) -> Result<Measurement> {
        let (trial_case, mut trials) = (case.for_trials(), Vec::new());
        let mut finalists = match self.last.take() {
            Some((last, finalists)) if last == trial_case => finalists,
            _ => {
                trials = self.entries(&trial_case);
                self.try_out(&trial_case, &mut trials)?;
                self.choose_finalists(&trial_case, trials.clone())?
            }
        };
        let is_very_long = *case != trial_case;
        if is_very_long {
            finalists = self.scale_up(case, finalists)?;
        }
        finalists.iter_mut().for_each(|entry| entry.times_us.clear());

        let schedule = if is_very_long { ONE_CALL } else { ROUND };
        let count = finalists.len();
        for round in 0..self.rounds.unwrap_or(if case.is_long() { 3 } else { 7 }) {
            // No contender always follows the same one.
            for turn in 0..count {
                let index = if round % 2 == 0 { turn } else { count - 1 - turn };
                self.time(case, &mut finalists[(index + round) % count], schedule)?;
            }
        }
        if is_very_long {
            self.teams.iter_mut().try_for_each(Team::trim)?;
        }

        let winners = fastest(finalists.clone(), 1).into_iter();
        let outcomes = winners.map(|entry| self.outcome(entry)).collect();
        self.last = Some((trial_case, finalists));
        let mut measurement = Measurement::new(*case, outcomes);
        measurement.trials = trials.into_iter().map(|entry| self.outcome(entry)).collect();
        Ok(measurement)
    }

    fn entries(&self, case: &Case) -> Vec<Entry> {
        let setups = self.teams.iter().map(|team| &team.setup).enumerate();
        let entered = setups.filter(|(_, setup)| setup.contender.enters(case));
        let entries = entered.flat_map(|(team, setup)| {
            let contender = setup.contender;
            let entry = move |algorithm| Entry { contender, team, algorithm, times_us: Vec::new() };
            setup.algorithms(case, self.is_crowded).into_iter().map(entry)
        });
        entries.collect()
    }

    fn try_out(&mut self, case: &Case, entries: &mut [Entry]) -> Result<()> {
        entries.iter_mut().try_for_each(|entry| self.time(case, entry, TRIAL))
    }

    /// A trial is short and may be unlucky, so the best get a second, and close rivals both race.
    fn choose_finalists(&mut self, case: &Case, tried: Vec<Entry>) -> Result<Vec<Entry>> {
        let mut finalists = Vec::new();
        for entries in fastest(tried, SECOND_TRIALS).chunk_by_mut(Entry::is_rival_of) {
            if entries.len() > FINALISTS {
                self.try_out(case, entries)?;
            }
            entries.sort_by(|a, b| a.least_us().total_cmp(&b.least_us()));
            let is_close = |entry: &&Entry| entry.least_us() <= entries[0].least_us() * CLOSE;
            finalists.extend(entries.iter().take(FINALISTS).take_while(is_close).cloned());
        }
        Ok(finalists)
    }

    /// Warms up the winners of a smaller size, as many as there is time for.
    fn scale_up(&mut self, case: &Case, winners: Vec<Entry>) -> Result<Vec<Entry>> {
        let room = if case.bytes > 4 * case.for_trials().bytes { 1 } else { FINALISTS };
        let mut entries = fastest(winners, room);
        if case.link == Link::Gigabit {
            // The link lets a burst through, which can make the wrong algorithm win a trial.
            let mut defaults = self.defaults(case);
            defaults.retain(|default| !entries.iter().any(|entry| entry.is_same_as(default)));
            entries.extend(defaults);
        }
        for entry in &mut entries {
            entry.times_us.clear();
            self.time(case, entry, ONE_CALL)?;
        }
        Ok(fastest(entries, room))
    }

    fn defaults(&self, case: &Case) -> Vec<Entry> {
        let mut entries = self.entries(case);
        entries.dedup_by_key(|entry| entry.contender);
        entries
    }

    fn time(&mut self, case: &Case, entry: &mut Entry, schedule: Schedule) -> Result<()> {
        let readings = self.teams[entry.team].time(case, &entry.algorithm, schedule)?;
        entry.times_us.push(batch_ns(&readings) / 1e3 / case.calls_per_batch() as f64);
        Ok(())
    }

    fn outcome(&self, entry: Entry) -> (Contender, Outcome) {
        let Entry { contender, team, algorithm, times_us: rounds_us } = entry;
        let setup = self.teams[team].setup.label();
        (contender, Outcome { time_us: median(&rounds_us), rounds_us, setup, algorithm })
    }

    /// Each contender waits with its defaults.
    pub(super) fn wait_for_late_peer(&mut self, case: &Case) -> Result<Waits> {
        let entries = self.defaults(case);
        let share = |entry: Entry| {
            let readings = self.teams[entry.team].time(case, &entry.algorithm, LATE)?;
            let busiest = readings.iter().map(|rank| rank.cpu).max().unwrap_or_default();
            Ok((entry.contender, busiest as f64 / batch_ns(&readings)))
        };
        let shares_of_a_core = entries.into_iter().map(share).collect::<Result<_>>()?;
        Ok(Waits { case: *case, lateness_s: LATE.lateness.as_secs_f64(), shares_of_a_core })
    }
}

/// Each contender's `count` fastest entries, in order.
fn fastest(mut entries: Vec<Entry>, count: usize) -> Vec<Entry> {
    entries.sort_by(|a, b| {
        a.contender.cmp(&b.contender).then(median(&a.times_us).total_cmp(&median(&b.times_us)))
    });
    let by_contender = entries.chunk_by(Entry::is_rival_of);
    by_contender.flat_map(|entries| entries.iter().take(count)).cloned().collect()
}

/// The median batch, each from the first rank's start to the last rank's end.
fn batch_ns(ranks: &[Readings]) -> f64 {
    let span = |batch: usize| {
        let readings = ranks.iter().map(|rank| rank.starts_and_ends[batch]);
        let [start, end] = readings.fold([u64::MAX, 0], |a, b| [a[0].min(b[0]), a[1].max(b[1])]);
        (end - start) as f64
    };
    median(&(0..ranks[0].starts_and_ends.len()).map(span).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_lasts_from_the_first_start_to_the_last_end() {
        let rank = |batches: [[u64; 2]; 3]| Readings { cpu: 0, starts_and_ends: batches.into() };
        let root = rank([[0, 1], [100, 101], [200, 201]]);
        let other = rank([[4, 5], [106, 107], [201, 290]]);
        assert_eq!(batch_ns(&[root, other]), 7.0);
    }
}
