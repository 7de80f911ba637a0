//! Takes the directory for this job, and finds out early whether it can be saved to.

use burn::module::Module;
use burnring_core::{CommResult, RankList, warn};
use burnring_group::ProcessGroup;

use super::Checkpoints;
use super::history::Checkpoint;
use super::lock::Lock;
use super::room::check_room;
use crate::lineage::Lineage;
use crate::outcome::agreed;
use crate::replica::Replica;
use crate::state_dict::folder::Folder;
use crate::state_dict::unusable;

impl Checkpoints {
    /// Locks the directory for saves that are yet to come, if it has room for one.
    pub(super) fn hold_ahead<M: Module>(
        &mut self,
        group: &ProcessGroup,
        replica: &Replica<M>,
    ) -> CommResult<()> {
        self.hold(group, &replica.progress.lineage)?;
        let room = (group.rank() == 0).then(|| check_room(&self.directory, replica.model()));
        agreed(group, room.unwrap_or(Ok(())))
    }

    /// On rank 0, returns the checkpoint that a save would follow.
    pub(super) fn checkpoint_to_follow(
        &self,
        group: &ProcessGroup,
        lineage: &Lineage,
        updates: u64,
    ) -> CommResult<Option<Checkpoint>> {
        let listing = self.listing.as_ref();
        let newest = (group.rank() == 0)
            .then(|| Checkpoint::to_follow(&self.directory, listing, lineage, updates));
        agreed(group, newest.unwrap_or(Ok(None)))
    }

    /// Sees that each rank that writes has a lock, which shows that it can write there too.
    pub(super) fn hold(&mut self, group: &ProcessGroup, lineage: &Lineage) -> CommResult<()> {
        self.lock.take_if(|lock| !lock.is_in_place());
        let writers = if self.is_gathered { 1 } else { group.world_size() };
        let jobs = group.all_gather_object(&self.lock.as_ref().map(|lock| lock.job))?;
        if jobs[..writers].iter().all(Option::is_some) {
            return Ok(());
        }

        // A job that has the directory looks for no rival, or it could find one that is only asking.
        let holder = jobs.into_iter().flatten().next();
        let job = group.broadcast_object(Some(&holder.unwrap_or(lineage.job)), 0)?;
        let first = (holder.is_none() && group.rank() == 0).then(|| {
            if Folder(self.directory.clone()).is_committed()? {
                let problem = "is itself a checkpoint. Save to the directory that holds it";
                return Err(unusable(&self.directory, problem));
            }
            Lock::acquire(&self.directory, job).inspect(|lock| self.warn_unless_enforced(lock))
        });
        let first = agreed(group, first.transpose())?;
        let joins = group.rank() < writers && self.lock.is_none() && first.is_none();
        let joined = agreed(group, joins.then(|| Lock::join(&self.directory, job)).transpose())?;
        let new = first.or(joined);
        self.check_shared(group, new.as_ref().or(self.lock.as_ref()))?;
        self.lock = new.or(self.lock.take());
        Ok(())
    }

    /// Checks that rank 0 sees the file of each rank's lock, as it will have to see their shards.
    fn check_shared(&self, group: &ProcessGroup, own: Option<&Lock>) -> CommResult<()> {
        let names = group.gather_object(&own.map(|lock| lock.name.clone()), 0)?;
        let checked = names.zip(own).map_or(Ok(()), |(names, own)| {
            let seen = own.holders()?;
            let is_apart =
                |&rank: &usize| names[rank].as_ref().is_some_and(|it| !seen.contains(it));
            let apart: Vec<_> = (0..names.len()).filter(is_apart).collect();
            let problem = format!(
                "is not the same directory on {}. Name one on a disk that all ranks share, or set \
                 `gathered(true)`",
                RankList(&apart)
            );
            if apart.is_empty() { Ok(()) } else { Err(unusable(&self.directory, problem)) }
        });
        agreed(group, checked)
    }

    fn warn_unless_enforced(&self, lock: &Lock) {
        if !lock.is_enforced {
            warn(format_args!(
                "{} is on a file system without locks. If two jobs save there, the one that saves \
                 second is refused only then",
                self.directory.display()
            ));
        }
    }
}
