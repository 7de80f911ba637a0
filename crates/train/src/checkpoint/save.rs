//! One attempt at a save, on all ranks.

use burn::module::Module;
use burnring_core::{CommResult, Rank, warn};
use burnring_group::ProcessGroup;
use safetensors::Dtype;

use super::background::Background;
use super::draft::Draft;
use super::folder::{Folder, sweep};
use super::manifest::{Hex, Manifest, OPTIMIZER};
use super::snapshot::{self, Shard};
use super::verdict::{agreed, verdict};
use super::{Checkpoints, unusable};
use crate::replica::Replica;

impl Checkpoints {
    /// No earlier save may be under way.
    pub(super) fn try_save<M: Module>(
        &mut self,
        group: &ProcessGroup,
        replica: &Replica<M>,
        in_background: bool,
    ) -> CommResult<()> {
        let (updates, commits) = (replica.progress.losses.len() as u64, group.rank() == 0);
        agreed(group, if commits { self.make_room(updates) } else { Ok(()) })?;
        let id = group.broadcast_object(commits.then(Hex::random).as_ref(), 0)?;
        let (shard, manifest) = snapshot::take(group, replica, self.state.as_deref(), id)?;
        manifest.iter().for_each(warn_of_state_type);
        let (directory, folder) =
            (self.directory.clone(), Folder::of_step(&self.directory, updates));
        let draft = Draft { directory, folder, id, keep: self.keep, manifest };

        if in_background {
            let mut shards = Vec::new();
            self.hand_out(group, shard, |rank, shard| shards.push((rank, shard)))?;
            let started = Background::start(group, draft, shards);
            return agreed(group, started.map(|started| self.background = Some(started)));
        }
        let mut written = Ok(());
        self.hand_out(group, shard, |rank, shard| {
            written = written.clone().and_then(|()| draft.write(rank, &shard));
        })?;
        let outcome = match verdict(group, written)? {
            Ok(()) => verdict(group, draft.commit())?,
            failed => failed,
        };
        outcome.inspect_err(|_| draft.discard())
    }

    /// Refuses to mix this run's checkpoints with those of one that came further, which would be
    /// resumed and kept in their place.
    fn make_room(&self, updates: u64) -> CommResult<()> {
        match Folder::newest(&self.directory)? {
            Some((None, _)) => {
                let problem = "is itself a checkpoint. Save to the directory that holds it";
                return Err(unusable(&self.directory, problem));
            }
            Some((Some(newest), folder)) if newest > updates => {
                let problem = format!(
                    "is ahead of this run, which has made {updates} updates. Resume from it, remove \
                     it, or save to another directory"
                );
                return Err(unusable(&folder.0, problem));
            }
            // Only a manifest of our own is replaced.
            Some((Some(newest), folder)) if newest == updates => {
                Manifest::read(&folder.manifest())?;
            }
            _ => {}
        }
        sweep(&self.directory, None);
        Ok(())
    }

    /// Gives each rank's shard to `write` on the rank that stores it.
    fn hand_out(
        &self,
        group: &ProcessGroup,
        own: Shard,
        mut write: impl FnMut(Rank, Shard),
    ) -> CommResult<()> {
        if !self.is_gathered {
            write(group.rank(), own);
            return Ok(());
        }
        let mut own = Some(own);
        // One at a time, so that rank 0 can write a shard before it takes the next.
        for rank in 0..group.world_size() {
            match (own.take_if(|_| rank == group.rank()), group.rank()) {
                (Some(shard), 0) => write(rank, shard),
                (Some(shard), _) => send(group, shard)?,
                (None, 0) => write(rank, receive(group, rank)?),
                (None, _) => {}
            }
            group.barrier()?;
        }
        Ok(())
    }
}

/// Tells the user now of what would otherwise show only when the job needs to resume.
fn warn_of_state_type(manifest: &Manifest) {
    let mut state = manifest.tensors.iter().filter(|(name, _)| name.starts_with(OPTIMIZER));
    let is_odd = |dtype| matches!(dtype, Dtype::F64 | Dtype::F16 | Dtype::BF16);
    if let Some((name, entry)) = state.find(|(_, entry)| is_odd(entry.dtype)) {
        warn(format_args!(
            "`{name}` is {}. Burn can resume it only where that is the default device's float type",
            entry.dtype
        ));
    }
}

const TAG: u64 = u64::from_be_bytes(*b"\0\0\0shard");

fn send(group: &ProcessGroup, shard: Shard) -> CommResult<()> {
    let (names, tensors): (Vec<_>, Vec<_>) = shard.into_iter().unzip();
    group.send_object(&names, 0, TAG)?;
    tensors.into_iter().try_for_each(|data| group.send_to(data, 0, TAG))
}

fn receive(group: &ProcessGroup, from: Rank) -> CommResult<Shard> {
    let names: Vec<String> = group.recv_object(from, TAG)?;
    names.into_iter().map(|name| Ok((name, group.recv_from(from, TAG)?))).collect()
}
