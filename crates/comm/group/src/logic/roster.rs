use burnring_control::Departure;
use burnring_core::{CommError, ErrorKind, Rank};

/// A group's members as one of them names them in messages.
#[derive(Clone, Copy)]
pub struct Roster<'a> {
    /// The job's rank for each rank of the group.
    pub members: &'a [Rank],
    /// This process's rank in the group.
    pub rank: Rank,
}

impl Roster<'_> {
    /// The error for `departures`, in the order seen. A rank that left may have done so over an
    /// earlier loss, so any other departure is the more likely root.
    pub(crate) fn loss(&self, departures: &[(Rank, Departure)]) -> Option<CommError> {
        let is_root = |how: &Departure| !matches!(how, Departure::Left | Departure::Resigned);
        let root = departures.iter().find(|(_, how)| is_root(how));
        let &(peer, how) = root.or(departures.first())?;
        let culprit = if how.is_own_fault() { Some(self.rank) } else { self.rank_of(peer) };
        let message = how.describe(self.name(peer), self.own_name());
        Some(CommError::new(ErrorKind::RankLost, message).about(culprit))
    }

    /// Keeps the items of members, and turns their ranks in the job into ranks in the group.
    pub fn renumber<T>(&self, items: impl IntoIterator<Item = (Rank, T)>) -> Vec<(Rank, T)> {
        items.into_iter().filter_map(|(rank, item)| Some((self.rank_of(rank)?, item))).collect()
    }

    pub(super) fn rank_of(&self, job_rank: Rank) -> Option<Rank> {
        self.members.iter().position(|member| *member == job_rank)
    }

    pub(super) fn name(&self, job_rank: Rank) -> String {
        match self.rank_of(job_rank) {
            Some(rank) if rank != job_rank => format!("rank {rank} (rank {job_rank} of the job)"),
            _ => format!("rank {job_rank}"),
        }
    }

    pub(super) fn own_name(&self) -> String {
        self.name(self.members[self.rank])
    }
}
