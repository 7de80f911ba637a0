//! A checkpoint on its way to the disk.

use std::path::PathBuf;

use burnring_core::{CommResult, Rank};

use super::folder::{Folder, Keep, sweep, write_whole};
use super::manifest::Manifest;
use super::notation::Hex;
use super::snapshot::{Shard, type_of};
use super::tensor_file::write;

pub(super) struct Draft {
    pub(super) directory: PathBuf,
    pub(super) folder: Folder,
    pub(super) id: Hex,
    pub(super) keep: Option<usize>,
    /// Only the rank that commits has it.
    pub(super) manifest: Option<Manifest>,
}

impl Draft {
    pub(super) fn write(&self, rank: Rank, shard: &Shard) -> CommResult<()> {
        let tensors = shard.iter().map(|(name, data)| {
            Ok((name.as_str(), type_of(name, data)?, data.shape().as_slice().to_vec()))
        });
        let tensors = tensors.collect::<CommResult<Vec<_>>>()?;
        let path = self.folder.shard(self.id, rank);
        self.folder.create()?;
        write_whole(&path, &path.with_extension("draft"), |file| {
            write(file, &tensors, |index| Ok(shard[index].1.as_bytes()))
        })
    }

    /// Whether this rank has to wait for another's shard before it commits.
    pub(super) fn lacks_shards(&self) -> bool {
        let lacks = |manifest| matches!(self.folder.missing_shard(manifest), Ok(Some(_)));
        self.manifest.as_ref().is_some_and(lacks)
    }

    /// Makes this the newest checkpoint, and only then removes older ones.
    pub(super) fn commit(&self) -> CommResult<()> {
        let Some(manifest) = &self.manifest else { return Ok(()) };
        self.folder.commit(manifest)?;
        tracing::info!(target: "burnring", path = %self.folder.0.display(), "saved a checkpoint");
        sweep(&self.directory, self.keep.map(|newest| Keep { run: manifest.run, newest }));
        Ok(())
    }

    /// Gives back the space of a save that has failed, once no rank writes any more.
    pub(super) fn discard(&self) {
        sweep(&self.directory, None);
        let _ = std::fs::remove_dir(&self.folder.0);
    }
}
