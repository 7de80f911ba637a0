//! The proof that a save's files are no checkpoint, without which none is ever removed.
//!
//! A save starts by creating the draft of its manifest, and ends in one of two renames of that
//! file: to the checkpoint's manifest, or to a tombstone. Only one can succeed, so a process that
//! wakes late can neither commit a save that was given up nor remove one that was committed.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use burnring_core::CommResult;

use crate::hex::Hex;
use crate::state_dict::folder::{
    Folder, SAVING, create_with_folders, names_in, remove, unwritable, write_as,
};
use crate::state_dict::manifest::Manifest;
use crate::state_dict::unusable;

#[derive(Clone)]
pub(super) struct Marker {
    pub(super) directory: PathBuf,
    pub(super) job: Hex,
    pub(super) id: Hex,
    pub(super) updates: u64,
}

const DRAFT: &str = "draft";
const TOMBSTONE: &str = "discarded";

impl Marker {
    /// Those of the saves in `directory` that are under way or were cut short.
    pub(super) fn all_in(directory: &Path) -> CommResult<Vec<Self>> {
        let parse = |name: &String| {
            let (stem, DRAFT | TOMBSTONE) = name.split_once('.')? else { return None };
            let ["manifest", job, id, updates] = Vec::from_iter(stem.split('-'))[..] else {
                return None;
            };
            let (job, id, updates) = (Hex::parse(job)?, Hex::parse(id)?, updates.parse().ok()?);
            Some(Self { directory: directory.to_owned(), job, id, updates })
        };
        Ok(names_in(&directory.join(SAVING))?.iter().filter_map(parse).collect())
    }

    pub(super) fn folder(&self) -> Folder {
        Folder::of_step(&self.directory, self.updates)
    }

    /// Starts the save.
    pub(super) fn open(&self) -> CommResult<()> {
        self.create(DRAFT)
    }

    /// Whether the save has been neither committed nor discarded.
    pub(super) fn is_open(&self) -> bool {
        // NFS asks the server when a file is opened, and otherwise may answer from its cache.
        fs::File::open(self.path(DRAFT)).is_ok()
    }

    /// Makes the save a checkpoint, unless it has been discarded.
    pub(super) fn commit(&self, manifest: &Manifest) -> CommResult<()> {
        let (draft, path) = (self.path(DRAFT), self.folder().manifest());
        let file = fs::File::options().write(true).open(&draft);
        let contents = |file: &mut dyn Write| Ok(file.write_all(manifest.encode()?.as_bytes())?);
        file.map_err(Into::into)
            .and_then(|file| write_as(&path, (&draft, file), contents))
            .map_err(|error| unwritable(&path, error))
    }

    /// Removes the save's files, unless it has been committed.
    pub(super) fn discard(&self) -> CommResult<()> {
        self.bury(&self.path(DRAFT))?;
        let (folder, tombstone) = (self.folder(), self.path(TOMBSTONE));
        if fs::File::open(&tombstone).is_err() {
            return Ok(());
        }
        // A copy of a directory that was in use can have both the marker and the manifest.
        let is_in_use = folder.is_committed()?
            && Manifest::read(&folder.manifest()).map_or(true, |it| it.id == self.id);
        if !is_in_use {
            folder.remove_shards(self.id)?;
        }
        remove(&tombstone)
    }

    /// Removes the checkpoint that the save has become.
    pub(super) fn prune(&self) -> CommResult<()> {
        self.bury(&self.folder().manifest())?;
        self.discard()
    }

    /// Lets the files of a checkpoint be discarded once another has replaced its manifest.
    pub(super) fn supersede(&self) -> CommResult<()> {
        if self.path(TOMBSTONE).exists() { Ok(()) } else { self.create(TOMBSTONE) }
    }

    fn bury(&self, manifest: &Path) -> CommResult<()> {
        match fs::rename(manifest, self.path(TOMBSTONE)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(unusable(manifest, format_args!("cannot be removed: {error}")))
            }
            _ => Ok(()),
        }
    }

    fn create(&self, extension: &str) -> CommResult<()> {
        let path = self.path(extension);
        create_with_folders(&path).map(drop).map_err(|error| unwritable(&path, error))
    }

    fn path(&self, extension: &str) -> PathBuf {
        let Self { directory, job, id, updates } = self;
        directory.join(SAVING).join(format!("manifest-{job}-{id}-{updates}.{extension}"))
    }
}
