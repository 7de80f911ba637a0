//! The arithmetic of dealing an epoch's samples out to ranks.

use std::ops::Range;

use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::agreement::{Fact, agree};

/// A dataset of `len` samples, in global batches.
#[derive(Clone, Copy, Debug)]
pub(super) struct Deal {
    pub(super) len: usize,
    pub(super) global_batch: usize,
}

impl Deal {
    pub(super) fn batches_per_epoch(self) -> usize {
        self.len.div_ceil(self.global_batch.max(1))
    }

    /// The places in each global batch that are this rank's.
    pub(super) fn places(self, group: &ProcessGroup) -> Range<usize> {
        let ranks = group.world_size();
        let (each, extra) = (self.global_batch / ranks, self.global_batch % ranks);
        let start = |rank: usize| rank * each + rank.min(extra);
        start(group.rank())..start(group.rank() + 1)
    }

    /// A Fisher-Yates shuffle of the samples. It draws from a hash because `rand` may change its
    /// output in a new release, and a run must be repeatable after an upgrade.
    pub(super) fn shuffled(self, seed: u64, epoch: u64) -> Vec<usize> {
        let key = xxh3_64_with_seed(&epoch.to_le_bytes(), seed);
        let mut order: Vec<usize> = (0..self.len).collect();
        for last in 1..self.len {
            let random = xxh3_64_with_seed(&(last as u64).to_le_bytes(), key);
            order.swap(last, (random % (last as u64 + 1)) as usize);
        }
        order
    }

    /// The samples at `places` of one batch. The last batch is filled up with the epoch's first.
    pub(super) fn for_training(
        self,
        order: &[usize],
        batch: usize,
        places: Range<usize>,
    ) -> Vec<usize> {
        places.map(|place| order[(batch * self.global_batch + place) % order.len()]).collect()
    }

    /// The samples at `places` of each batch, for as long as there are any.
    pub(super) fn for_evaluation(
        self,
        places: Range<usize>,
    ) -> impl Iterator<Item = Vec<usize>> + Clone {
        (0..self.len)
            .step_by(self.global_batch)
            .map(move |batch| {
                Vec::from_iter(batch + places.start..self.len.min(batch + places.end))
            })
            .take_while(|samples| !samples.is_empty())
    }

    pub(super) fn facts(self) -> Vec<Fact> {
        vec![
            Fact::new("the dataset's length", self.len),
            Fact::new("the global batch size", self.global_batch),
        ]
    }

    pub(super) fn check(self) -> CommResult<()> {
        if self.global_batch == 0 {
            let message = "the global batch size is 0, but it must be at least 1";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        Ok(())
    }

    /// Checks that all ranks have this deal, and the same `others`.
    pub(super) fn agree(self, group: &ProcessGroup, others: Vec<Fact>) -> CommResult<()> {
        agree(group, &Vec::from_iter(self.facts().into_iter().chain(others)))
            .and_then(|()| self.check())
            .map_err(|error| error.context("cannot divide the dataset"))
    }
}
