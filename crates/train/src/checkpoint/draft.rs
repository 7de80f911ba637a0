//! A checkpoint on its way to the disk.

use std::fs;

use burnring_core::{CommResult, warn};
use parking_lot::Mutex;

use super::history::Checkpoint;
use super::marker::Marker;
use crate::hex::Hex;
use crate::lineage::Lineage;
use crate::state_dict::folder::{create_with_folders, steps, unwritable, write_as};
use crate::state_dict::manifest::Manifest;
use crate::state_dict::metric::Metric;
use crate::state_dict::snapshot::{Shard, type_of};
use crate::state_dict::tensor_file::write;
use crate::state_dict::unusable;

/// The saves that this process has opened and may still commit.
static UNDER_WAY: Mutex<Vec<Hex>> = Mutex::new(Vec::new());

pub(super) struct Draft {
    pub(super) marker: Marker,
    /// Only the rank that commits has it.
    pub(super) commit: Option<(OpenSave, Manifest)>,
}

/// Rank 0's hold on a save. Dropping it discards the save, unless that has been committed.
pub(super) struct OpenSave {
    pub(super) marker: Marker,
    lineage: Lineage,
    keep: Keep,
}

/// How many checkpoints outlast a save.
#[derive(Clone, Copy)]
pub(super) struct Keep {
    /// With none, all do.
    pub(super) newest: Option<usize>,
    pub(super) best: usize,
}

impl Draft {
    pub(super) fn write(&self, index: usize, shard: &Shard) -> CommResult<()> {
        let tensors = shard.iter().map(|(name, data)| {
            Ok((name.as_str(), type_of(name, data)?, data.shape().as_slice().to_vec()))
        });
        let tensors = tensors.collect::<CommResult<Vec<_>>>()?;
        let folder = self.marker.folder();
        let path = folder.shard(self.marker.id, index);
        let draft = path.with_extension("draft");
        let written = create_with_folders(&draft).map_err(Into::into).and_then(|file| {
            // If the save is discarded after this look, the draft is found.
            if !self.marker.is_open() {
                return Err("the save was given up".into());
            }
            let bytes_of = |index: usize| Ok(shard[index].1.as_bytes());
            write_as(&path, (&draft, file), |file| write(file, &tensors, None, bytes_of))
        });
        written.or_else(|error| {
            let _ = (fs::remove_file(&draft), fs::remove_dir(&folder.0));
            // If the save was given up, the cause is another rank's to tell.
            if self.marker.is_open() { Err(unwritable(&path, error)) } else { Ok(()) }
        })
    }

    /// The shards that this rank has to wait for before it commits.
    pub(super) fn awaited_shards(&self) -> Vec<usize> {
        let commit = self.commit.as_ref().filter(|_| self.marker.is_open());
        let missing = commit.map(|(_, manifest)| self.marker.folder().missing_shards(manifest));
        missing.and_then(Result::ok).unwrap_or_default()
    }

    /// Makes this the newest checkpoint, and only then removes older ones.
    pub(super) fn commit(&self) -> CommResult<()> {
        let Some((save, manifest)) = &self.commit else { return Ok(()) };
        let Marker { directory, updates, id, .. } = &self.marker;
        let folder = self.marker.folder();
        if let Some(&index) = folder.missing_shards(manifest)?.first() {
            let problem = "is missing. Its rank failed or was lost";
            return Err(unusable(&folder.shard(*id, index), problem));
        }
        let replaced = Checkpoint::at(directory, *updates)?.map(|replaced| {
            replaced.check_precedes(&save.lineage, *updates)?;
            let marker = save.marker_of(&replaced);
            marker.supersede().map(|()| marker)
        });
        let replaced = replaced.transpose()?;
        let committed = self.marker.commit(manifest);
        tidy(replaced.map_or(Ok(()), |replaced| replaced.discard()));
        committed?;
        tracing::info!(target: "burnring", path = %folder.0.display(), "saved a checkpoint");
        tidy(save.prune(manifest.metric));
        Ok(())
    }
}

impl OpenSave {
    pub(super) fn new(marker: Marker, lineage: Lineage, keep: Keep) -> CommResult<Self> {
        UNDER_WAY.lock().push(marker.id);
        let save = Self { marker, lineage, keep };
        save.marker.open()?;
        save.marker.folder().create()?;
        Ok(save)
    }

    pub(super) fn is_under_way(marker: &Marker) -> bool {
        UNDER_WAY.lock().contains(&marker.id)
    }

    /// Removes the checkpoints that led to this one, but for those that are kept. Later ones are
    /// not looked at, since this process may have been frozen while its job went on.
    fn prune(&self, metric: Option<Metric>) -> CommResult<()> {
        let Some(keep) = self.keep.newest else { return Ok(()) };
        let Marker { directory, updates, .. } = &self.marker;
        let mut earlier = steps(directory)?;
        earlier.retain(|step| step < updates);
        if earlier.len() < keep {
            return Ok(());
        }
        // What this release cannot read is not its to remove.
        let read = earlier.into_iter().filter_map(|step| Checkpoint::at(directory, step).ok()?);
        let own = read.filter(|it| it.precedes(&self.lineage) && !it.folder.0.is_symlink());
        let (markers, metrics): (Vec<_>, Vec<_>) =
            own.map(|it| (self.marker_of(&it), it.manifest.metric)).unzip();
        let ranking = Metric::ranking(&[&[metric], &metrics[..]].concat());
        let old = markers.iter().zip(&ranking[1..]).skip(keep - 1);
        let unwanted =
            old.filter(|(_, better)| better.is_none_or(|better| better >= self.keep.best));
        unwanted.map(|(marker, _)| marker.prune()).fold(Ok(()), Result::and)
    }

    fn marker_of(&self, checkpoint: &Checkpoint) -> Marker {
        Marker { id: checkpoint.manifest.id, updates: checkpoint.updates, ..self.marker.clone() }
    }
}

impl Drop for OpenSave {
    fn drop(&mut self) {
        tidy(self.marker.discard());
        UNDER_WAY.lock().retain(|id| *id != self.marker.id);
    }
}

/// A failure to remove files costs only space, so it is a warning.
pub(super) fn tidy(removal: CommResult<()>) {
    if let Err(error) = removal {
        warn(format_args!("old checkpoint files are left: {error}"));
    }
}
