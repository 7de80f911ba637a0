//! Groups made from a group. They share its connections, and each has its own order of calls.

use std::sync::Arc;

use burnring_core::{CommError, CommResult, ErrorKind, Rank};

use super::{moves, objects};
use crate::ProcessGroup;
use crate::group_ids::Child;
use crate::scope::Scope;
use crate::site::Site;

impl ProcessGroup {
    /// Makes a group of `ranks`, numbered in that order. Only they call it, and they wait for each
    /// other. Lists that differ so that ranks wait in a circle give [`ErrorKind::Deadlock`], and a member
    /// that is busy elsewhere has until the connect timeout.
    #[track_caller]
    #[doc(alias = "new_group")]
    pub fn subgroup(&self, ranks: &[Rank]) -> CommResult<ProcessGroup> {
        self.make_subgroup(ranks, |parent, id, members, rank| parent.child(id, members, rank))
    }

    /// Like [`subgroup`](Self::subgroup), but the group and all that are made from it end when this one does.
    /// So one [`shrink`](Self::shrink) releases every rank, wherever it waits.
    #[track_caller]
    #[doc(hidden)]
    pub fn dependent_subgroup(&self, ranks: &[Rank]) -> CommResult<ProcessGroup> {
        self.make_subgroup(ranks, Scope::dependent)
    }

    #[track_caller]
    fn make_subgroup(
        &self,
        ranks: &[Rank],
        scope: impl FnOnce(&Arc<Scope>, u64, Arc<[Rank]>, Rank) -> Arc<Scope>,
    ) -> CommResult<ProcessGroup> {
        let site = Site::here("subgroup");
        let invalid = |why: String| {
            Err(CommError::new(ErrorKind::InvalidCall, format!("no subgroup of {ranks:?}: {why}")))
        };
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        if let Some(outside) = sorted.last().filter(|last| **last >= self.world_size()) {
            return invalid(format!(
                "rank {outside} is not in this group of {}",
                self.world_size()
            ));
        }
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return invalid(format!("rank {} is listed twice", pair[0]));
        }
        let Some(rank) = ranks.iter().position(|rank| *rank == self.rank()) else {
            return invalid(format!(
                "only its members call subgroup, and rank {} is none",
                self.rank()
            ));
        };

        let parent = &self.member.scope;
        let id = self.group_ids.next_id(parent.id, Child::Subgroup(sorted));
        let members = ranks.iter().map(|rank| parent.members[*rank]).collect();
        let scope = scope(parent, id, members, rank);
        Self::form(scope, self.lease.clone(), site).map_err(|error| {
            // The caller has no subgroup by whose numbers it could go.
            let about = error.ranks().iter().filter_map(|rank| ranks.get(*rank).copied());
            let error = error.clone().about(about);
            match error.kind() {
                ErrorKind::Timeout | ErrorKind::Deadlock => {
                    error.context(format_args!("each of {ranks:?} must list those ranks"))
                }
                _ => error,
            }
        })
    }

    /// Makes another group of the same ranks, for a thread or a library that makes calls of its own.
    ///
    /// Like every subgroup it shares this group's connections. On MPI and Gloo each group also gets
    /// its own communicator, and on NCCL each group that is given tensors on GPUs.
    #[track_caller]
    pub fn duplicate(&self) -> CommResult<ProcessGroup> {
        self.call("duplicate", moves::barrier)?;
        self.subgroup(&(0..self.world_size()).collect::<Vec<_>>())
    }

    /// Makes one group of the ranks that pass the same `colour`, numbered by `key` and then by their
    /// rank here. All ranks call it, and those that pass no colour get no group.
    #[track_caller]
    pub fn split(&self, colour: Option<u64>, key: i64) -> CommResult<Option<ProcessGroup>> {
        let own = objects::encode(&(colour, key));
        let all: Vec<(Option<u64>, i64)> =
            self.call("split", |operation| objects::gather(operation, own, None))?;
        if colour.is_none() {
            return Ok(None);
        }
        let mut ranks: Vec<Rank> = (0..all.len()).filter(|rank| all[*rank].0 == colour).collect();
        ranks.sort_by_key(|rank| all[*rank].1);
        self.subgroup(&ranks).map(Some)
    }
}
