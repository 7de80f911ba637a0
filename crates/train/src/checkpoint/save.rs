//! One attempt at a save, on all ranks.

use burn::module::Module;
use burnring_core::{CommResult, Rank, warn};
use burnring_group::ProcessGroup;
use safetensors::Dtype;

use super::background::Background;
use super::draft::{Draft, OpenSave, tidy};
use super::history::Listing;
use super::marker::Marker;
use super::other::OtherTrainer;
use super::{Checkpoints, losses};
use crate::hex::Hex;
use crate::lineage::Lineage;
use crate::outcome::agreed;
use crate::replica::Replica;
use crate::state_dict::manifest::{Manifest, OPTIMIZER, trainer_prefix};
use crate::state_dict::metric::Metric;
use crate::state_dict::snapshot::{self, Shard};
use crate::state_dict::unusable;

impl Checkpoints {
    /// No earlier save may be under way.
    pub(super) fn try_save<M: Module>(
        &mut self,
        group: &ProcessGroup,
        replica: &Replica<M>,
        others: &mut [&mut dyn OtherTrainer],
        metric: Option<Metric>,
        in_background: bool,
    ) -> CommResult<()> {
        let (lineage, losses) = (&replica.progress.lineage, &replica.progress.losses);
        let updates = losses.len() as u64;
        self.hold(group, lineage)?;
        let previous = self.checkpoint_to_follow(group, lineage, updates)?;
        agreed(
            group,
            previous.as_ref().map_or(Ok(()), |it| it.check_has_no_more_than(others.len())),
        )?;
        let opened = (group.rank() == 0).then(|| self.open(lineage, updates));
        let (save, leftovers) = agreed(group, opened.transpose())?.unzip();
        let ids = save.as_ref().map(|save| (save.marker.job, save.marker.id));
        let (job, id) = group.broadcast_object(ids.as_ref(), 0)?;
        let marker = Marker { directory: self.directory.clone(), job, id, updates };
        let (mut shard, mut manifest) = snapshot::take(group, replica, id)?;
        for (index, other) in others.iter_mut().enumerate() {
            let (own, its_manifest) = other.snapshot(group, id)?;
            shard.extend(own.into_iter().map(|(name, data)| (trainer_prefix(index) + &name, data)));
            manifest.iter_mut().zip(its_manifest).for_each(|(first, it)| first.trainers.push(it));
        }
        if let Some(manifest) = &mut manifest {
            // The last save of a run often replaces one that was made with a metric.
            let replaced = previous.as_ref().filter(|it| it.updates == updates);
            manifest.metric = metric.or_else(|| replaced?.manifest.metric);
            warn_of_state_type(manifest);
        }
        // The other ranks have answered since these were listed. So this one had not been dropped
        // from the job then, and none of them is a later save by the survivors.
        leftovers.iter().flatten().for_each(|leftover| tidy(leftover.discard()));

        let mut shards = manifest.as_mut().map_or_else(Vec::new, |manifest| {
            losses::add(losses, (manifest, &mut shard), &marker.folder(), previous.as_ref())
        });
        let draft = Draft { marker, commit: save.zip(manifest) };
        if in_background {
            self.hand_out(group, shard, |rank, shard| shards.push((rank, shard)))?;
            let started = Background::start(group, draft, shards, replica.saves.begin());
            return agreed(group, started.map(|started| self.background = Some(started)));
        }
        let mut written = shards.iter().try_for_each(|(index, shard)| draft.write(*index, shard));
        self.hand_out(group, shard, |rank, shard| {
            written = written.clone().and_then(|()| draft.write(rank, &shard));
        })?;
        agreed(group, written)?;
        agreed(group, draft.commit())
    }

    /// Starts a save, and lists the earlier ones that were cut short.
    fn open(&mut self, lineage: &Lineage, updates: u64) -> CommResult<(OpenSave, Vec<Marker>)> {
        let lock = self.lock.as_ref().expect("rank 0 always writes");
        let mut leftovers = Marker::all_in(&self.directory)?;
        if leftovers.iter().any(OpenSave::is_under_way) {
            let problem = "is being saved to by another `Checkpoints`. Use one for each directory";
            return Err(unusable(&self.directory, problem));
        }
        // Only the lock shows that another job has ended.
        leftovers.retain(|leftover| lock.is_enforced || leftover.job == lock.job);
        let (directory, id) = (self.directory.clone(), Hex::random());
        let marker = Marker { directory, job: lock.job, id, updates };
        let save = OpenSave::new(marker, lineage.clone(), self.keep)?;
        self.listing = Listing::of(&self.directory, updates);
        Ok((save, leftovers))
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
            "`{name}` is {}. Burn can resume it only if that is the float type of the device that \
             it loads it on",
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
