//! The names of a checkpoint's files, and the order of writing that keeps it whole.
//!
//! A file gets its name only once it is on the disk, and a checkpoint exists from the moment that
//! its manifest does. Each save has files of its own, so it can replace another of the same step.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use burnring_core::{CommError, CommResult};

use super::manifest::Manifest;
use super::tensor_file::WriteError;
use super::{unreadable, unusable};
use crate::hex::Hex;

const MANIFEST: &str = "manifest.json";

/// The folder beside the checkpoints that has the locks and the markers of unfinished saves.
pub(crate) const SAVING: &str = ".saving";

/// The folder of one checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
    pub(crate) fn of_step(directory: &Path, updates: u64) -> Self {
        Self(directory.join(step_name(updates)))
    }

    /// The checkpoint that `path` is, or else the newest in it with its number.
    pub(crate) fn newest(path: &Path) -> CommResult<Option<(Option<u64>, Self)>> {
        let itself = Self(path.to_owned());
        if itself.is_committed()? {
            return Ok(Some((None, itself)));
        }
        for updates in steps(path)? {
            let folder = Self::of_step(path, updates);
            if folder.is_committed()? {
                return Ok(Some((Some(updates), folder)));
            }
        }
        Ok(None)
    }

    pub(crate) fn is_named_as_step(&self) -> bool {
        self.0.file_name().and_then(|name| step_number(name.to_str()?)).is_some()
    }

    pub(crate) fn manifest(&self) -> PathBuf {
        self.0.join(MANIFEST)
    }

    pub(crate) fn shard(&self, id: Hex, index: usize) -> PathBuf {
        self.0.join(shard_name(id, index))
    }

    pub(crate) fn create(&self) -> CommResult<()> {
        create_folders(&self.0)
            .map_err(|error| unusable(&self.0, format_args!("cannot be made: {error}")))
    }

    pub(crate) fn is_committed(&self) -> CommResult<bool> {
        // NFS remembers for up to a minute that a name was absent, unless its folder is opened.
        if self.0.read_dir().is_err_and(|error| error.kind() == io::ErrorKind::NotADirectory) {
            return Ok(false);
        }
        self.manifest().try_exists().map_err(|error| unreadable(&self.manifest(), error))
    }

    /// Those of the manifest's shards that have not been written.
    pub(crate) fn missing_shards(&self, manifest: &Manifest) -> CommResult<Vec<usize>> {
        let names: HashSet<_> = names_in(&self.0)?.into_iter().collect();
        let is_missing = |&index: &usize| !names.contains(&shard_name(manifest.id, index));
        Ok((0..manifest.shards).filter(is_missing).collect())
    }

    /// Removes the shards of one save, whole or not, and then the folder if that leaves it empty.
    pub(crate) fn remove_shards(&self, id: Hex) -> CommResult<()> {
        let mut names = names_in(&self.0)?.into_iter().filter(|name| save_of(name) == Some(id));
        names.try_for_each(|name| remove(&self.0.join(name)))?;
        let _ = fs::remove_dir(&self.0);
        Ok(())
    }
}

/// Writes `draft`, and renames it to `path` once it is on the disk. A failure leaves no draft.
pub(crate) fn write_whole(
    path: &Path,
    draft: &Path,
    contents: impl FnOnce(&mut dyn Write) -> Result<(), WriteError>,
) -> CommResult<()> {
    let file = File::create_new(draft).map_err(|error| unwritable(path, error))?;
    write_as(path, (draft, file), contents).map_err(|error| {
        let _ = fs::remove_file(draft);
        unwritable(path, error)
    })
}

/// Fills a draft that is open, and renames it to `path` once it is on the disk.
pub(crate) fn write_as(
    path: &Path,
    (draft, file): (&Path, File),
    contents: impl FnOnce(&mut dyn Write) -> Result<(), WriteError>,
) -> Result<(), WriteError> {
    let mut file = BufWriter::new(file);
    contents(&mut file)?;
    let file = file.into_inner().map_err(|error| error.into_error())?;
    file.sync_all()?;
    let written = identity(file);
    // NFS reports a failure if it has to repeat a rename that the server has made.
    let is_there = || written.is_some() && File::open(path).ok().and_then(identity) == written;
    fs::rename(draft, path).or_else(|error| if is_there() { Ok(()) } else { Err(error) })?;
    Ok(sync_parent(path)?)
}

pub(crate) fn unwritable(path: &Path, error: impl Display) -> CommError {
    unusable(path, format_args!("cannot be written: {error}"))
}

/// Creates a new file, and the folders that it needs.
pub(crate) fn create_with_folders(path: &Path) -> io::Result<File> {
    let mut retries = 0..3;
    loop {
        // A process that leaves removes the folder if it finds it empty.
        match path.parent().map_or(Ok(()), create_folders).and_then(|()| File::create_new(path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && retries.next().is_some() => {}
            created => return created,
        }
    }
}

pub(crate) fn remove(path: &Path) -> CommResult<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(unusable(path, format_args!("cannot be removed: {error}")))
        }
        _ => Ok(()),
    }
}

/// The numbers of the entries in `directory` that are named as checkpoints, the newest first.
pub(crate) fn steps(directory: &Path) -> CommResult<Vec<u64>> {
    let step = |name: String| step_number(&name).filter(|&updates| step_name(updates) == name);
    let mut steps: Vec<_> = names_in(directory)?.into_iter().filter_map(step).collect();
    steps.sort_unstable_by(|a, b| b.cmp(a));
    Ok(steps)
}

/// A folder that does not exist is empty.
pub(crate) fn names_in(folder: &Path) -> CommResult<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    match folder.read_dir().and_then(|entries| entries.map(name).collect()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => names.map_err(|error| unreadable(folder, error)),
    }
}

fn create_folders(path: &Path) -> io::Result<()> {
    let new: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
    fs::create_dir_all(path)?;
    new.into_iter().try_for_each(sync_parent)
}

/// Makes the name of `path` survive a power cut.
fn sync_parent(path: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, Unsupported};

    let Some(parent) = path.parent().filter(|_| cfg!(unix)) else { return Ok(()) };
    match File::open(Path::new(".").join(parent))?.sync_all() {
        // Some network file systems have no such call for folders.
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported) => Ok(()),
        outcome => outcome,
    }
}

/// What tells a file from the others of its file system, whatever its name.
#[cfg(unix)]
fn identity(file: File) -> Option<u64> {
    file.metadata().ok().map(|metadata| std::os::unix::fs::MetadataExt::ino(&metadata))
}

#[cfg(not(unix))]
fn identity(_: File) -> Option<u64> {
    None
}

fn step_name(updates: u64) -> String {
    format!("step-{updates:08}")
}

fn step_number(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok()
}

fn shard_name(id: Hex, index: usize) -> String {
    format!("shard-{index:05}-{id}.safetensors")
}

/// The id of the save that a file belongs to, if it is named as a shard or as the draft of one.
fn save_of(name: &str) -> Option<Hex> {
    let (stem, "safetensors" | "draft") = name.rsplit_once('.')? else { return None };
    let (index, id) = stem.strip_prefix("shard-")?.split_once('-')?;
    index.parse::<u32>().ok().and(Hex::parse(id))
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_rename_that_fails_counts_only_if_the_draft_has_arrived() {
        let folder = tempfile::tempdir().unwrap();
        let [draft, path, elsewhere] = ["a", "b", "c"].map(|name| folder.path().join(name));
        let write_moved =
            |to: &Path| write_whole(&path, &draft, |_| Ok(fs::rename(&draft, to)?)).is_ok();
        assert!(write_moved(&path));
        assert!(!write_moved(&elsewhere));
    }
}
