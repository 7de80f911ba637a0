//! The arithmetic of dealing an epoch's samples out to ranks.

use std::cmp::Reverse;
use std::ops::Range;

use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;

use crate::agreement::{Fact, agree};

/// A dataset of `len` samples, in global batches.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deal {
    pub(super) len: usize,
    pub(super) global_batch: usize,
    /// This rank's part of each batch, relative to the other ranks'.
    pub(super) share: u32,
}

impl Deal {
    pub(super) fn equal(len: usize, global_batch: usize) -> Self {
        Self { len, global_batch, share: 1 }
    }

    pub(super) fn batches_per_epoch(self) -> usize {
        self.len.div_ceil(self.global_batch.max(1))
    }

    pub(super) fn facts(self) -> Vec<Fact> {
        vec![
            Fact::new("the dataset's length", self.len),
            Fact::new("the global batch size", self.global_batch),
        ]
    }

    /// Checks that all ranks have the same `facts`, which include this deal's, and returns the places in each
    /// global batch that are this rank's.
    pub(super) fn divide(self, group: &ProcessGroup, facts: Vec<Fact>) -> CommResult<Range<usize>> {
        let shares = agree(group, &facts)
            .and_then(|()| group.all_gather_object(&self.share))
            .map_err(|error| error.context(UNDIVIDED))?;
        if self.global_batch == 0 {
            return Err(refusal("the global batch size is 0, but it must be at least 1"));
        } else if shares.iter().all(|&share| share == 0) {
            return Err(refusal("every rank's share is 0, but one must be at least 1"));
        }
        let counts = apportion(self.global_batch, &shares);
        let start = counts[..group.rank()].iter().sum();
        Ok(start..start + counts[group.rank()])
    }
}

/// Cuts `samples` into up to `count` runs, whose lengths differ by at most one.
pub(super) fn micro_batches<T>(samples: Vec<T>, count: usize) -> impl Iterator<Item = Vec<T>> {
    let lens = apportion(samples.len(), &vec![1; count.min(samples.len())]);
    let mut samples = samples.into_iter();
    lens.into_iter().map(move |len| samples.by_ref().take(len).collect())
}

const UNDIVIDED: &str = "cannot divide the dataset";

pub(super) fn refusal(problem: &str) -> CommError {
    CommError::new(ErrorKind::InvalidCall, problem).context(UNDIVIDED)
}

/// Divides `total` in proportion to `shares`. What rounding down leaves over goes to those who lost
/// most by it, and among equals to the first.
fn apportion(total: usize, shares: &[u32]) -> Vec<usize> {
    let whole: u128 = shares.iter().copied().map(u128::from).sum();
    let due = |rank: usize| total as u128 * u128::from(shares[rank]);
    let mut ranks: Vec<_> = (0..shares.len()).collect();
    let mut counts: Vec<_> = ranks.iter().map(|&rank| (due(rank) / whole) as usize).collect();
    let left_over = total - counts.iter().sum::<usize>();
    ranks.sort_by_key(|&rank| Reverse(due(rank) % whole));
    ranks[..left_over].iter().for_each(|&rank| counts[rank] += 1);
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_divided_in_proportion_with_nothing_left_over() {
        assert_eq!(apportion(8, &[1, 1, 1]), [3, 3, 2]);
        assert_eq!(apportion(16, &[1, 3]), [4, 12]);
        assert_eq!(apportion(10, &[0, 1, 5]), [0, 2, 8]);
        assert_eq!(apportion(1, &[2, 0, 3]), [0, 0, 1]);
        assert_eq!(apportion(usize::MAX, &[u32::MAX; 3]), [usize::MAX / 3; 3]);
    }
}
