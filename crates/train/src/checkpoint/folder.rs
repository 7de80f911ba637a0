//! The names of a checkpoint's files, and the order of writing that keeps it whole.
//!
//! A file gets its name only once it is on the disk, and a checkpoint exists from the moment that
//! its manifest does. Each save has files of its own, so it can replace another of the same step.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use burnring_core::{CommResult, warn};

use super::manifest::Manifest;
use super::notation::Hex;
use super::{unreadable, unusable};

const MANIFEST: &str = "manifest.json";

/// The folder of one checkpoint.
#[derive(Clone, Debug)]
pub(super) struct Folder(pub(super) PathBuf);

impl Folder {
    pub(super) fn of_step(directory: &Path, updates: u64) -> Self {
        Self(directory.join(step_name(updates)))
    }

    /// The checkpoint that `path` is, or else the newest in it with its number.
    pub(super) fn newest(path: &Path) -> CommResult<Option<(Option<u64>, Self)>> {
        let itself = Self(path.to_owned());
        if itself.is_committed()? {
            return Ok(Some((None, itself)));
        }
        for (updates, folder) in steps(path)? {
            if folder.is_committed()? {
                return Ok(Some((Some(updates), folder)));
            }
        }
        Ok(None)
    }

    /// The newest checkpoint in `directory` whose manifest can be read.
    pub(super) fn newest_readable(directory: &Path) -> CommResult<Option<(Self, Manifest)>> {
        let read = |(_, folder): (u64, Self)| {
            Manifest::read(&folder.manifest()).ok().map(|manifest| (folder, manifest))
        };
        Ok(steps(directory)?.into_iter().find_map(read))
    }

    pub(super) fn is_named_as_step(&self) -> bool {
        self.0.file_name().and_then(|name| step_number(name.to_str()?)).is_some()
    }

    pub(super) fn manifest(&self) -> PathBuf {
        self.0.join(MANIFEST)
    }

    pub(super) fn shard(&self, id: Hex, index: usize) -> PathBuf {
        self.0.join(shard_name(id, index))
    }

    pub(super) fn create(&self) -> CommResult<()> {
        let new: Vec<_> = self.0.ancestors().take_while(|path| !path.exists()).collect();
        fs::create_dir_all(&self.0)
            .and_then(|()| new.into_iter().try_for_each(sync_parent))
            .map_err(|error| unusable(&self.0, format_args!("cannot be made: {error}")))
    }

    /// The first of the manifest's shards that has not been written.
    pub(super) fn missing_shard(&self, manifest: &Manifest) -> CommResult<Option<usize>> {
        // A network file system remembers for a while that a name was absent, but lists afresh.
        let names: HashSet<_> = names_in(&self.0)?.into_iter().collect();
        Ok((0..manifest.shards).find(|&index| !names.contains(&shard_name(manifest.id, index))))
    }

    pub(super) fn commit(&self, manifest: &Manifest) -> CommResult<()> {
        let path = self.manifest();
        // The shards are looked for once the draft exists, since a sweep removes drafts first.
        write_whole(&path, &self.0.join(format!("manifest-{}.draft", manifest.id)), |file| {
            if let Some(index) = self.missing_shard(manifest)? {
                let advice = "is missing. Its rank was lost, or the ranks share no disk and need \
                              `gathered(true)`";
                return Err(unusable(&self.shard(manifest.id, index), advice).into());
            }
            Ok(file.write_all(manifest.encode()?.as_bytes())?)
        })
    }

    fn is_committed(&self) -> CommResult<bool> {
        self.manifest().try_exists().map_err(|error| unreadable(&self.manifest(), error))
    }

    /// Removes the files of every save but the one that is `spared`, and then the folder if that
    /// leaves it empty.
    fn clear(&self, mut files: Vec<(String, Hex)>, spared: Option<Hex>) -> CommResult<()> {
        files.sort_by_key(|(name, _)| !name.ends_with(".draft"));
        for (name, _) in files.iter().filter(|(_, id)| Some(*id) != spared) {
            remove(&self.0.join(name))?;
        }
        let _ = fs::remove_dir(&self.0);
        Ok(())
    }
}

/// How many of one run's checkpoints stay.
#[derive(Clone, Copy)]
pub(super) struct Keep {
    pub(super) run: Hex,
    pub(super) newest: usize,
}

/// Removes what unfinished and replaced saves have left in `directory`, and the checkpoints that
/// `keep` lets go. No save may be under way. A failure costs only space, so it is a warning.
pub(super) fn sweep(directory: &Path, keep: Option<Keep>) {
    let mut kept = 0;
    let mut sweep_one = |folder: Folder| {
        let names = names_in(&folder.0)?.into_iter();
        let files: Vec<_> =
            names.filter_map(|name| Some((name.clone(), save_of(&name)?))).collect();
        if folder.0.is_symlink() || files.is_empty() {
            return Ok(());
        } else if !folder.is_committed()? {
            return folder.clear(files, None);
        } else if keep.is_none() && files.iter().all(|(_, id)| *id == files[0].1) {
            return Ok(());
        }
        // What this release cannot read is not its to remove.
        let Ok(manifest) = Manifest::read(&folder.manifest()) else { return Ok(()) };
        let keep = keep.filter(|keep| keep.run == manifest.run);
        kept += usize::from(keep.is_some());
        if keep.is_none_or(|keep| kept <= keep.newest) {
            return folder.clear(files, Some(manifest.id));
        }
        remove(&folder.manifest())?;
        folder.clear(files, None)
    };
    let swept = steps(directory).map(|all| all.into_iter().map(|(_, folder)| sweep_one(folder)));
    if let Err(error) = swept.and_then(|outcomes| outcomes.fold(Ok(()), Result::and)) {
        warn(format_args!("old checkpoints are left: {error}"));
    }
}

/// Why a file could not be written: the disk's error, or the contents' own.
pub(super) type WriteError = Box<dyn std::error::Error>;

/// Writes `draft`, and renames it to `path` once it is on the disk. A failure leaves no draft.
pub(super) fn write_whole(
    path: &Path,
    draft: &Path,
    contents: impl FnOnce(&mut dyn Write) -> Result<(), WriteError>,
) -> CommResult<()> {
    let write = || -> Result<(), WriteError> {
        let mut file = BufWriter::new(File::create_new(draft)?);
        contents(&mut file)?;
        file.into_inner().map_err(|error| error.into_error())?.sync_all()?;
        fs::rename(draft, path)?;
        Ok(sync_parent(path)?)
    };
    write().map_err(|error| {
        let _ = fs::remove_file(draft);
        unusable(path, format_args!("cannot be written: {error}"))
    })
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

fn remove(path: &Path) -> CommResult<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(unusable(path, format_args!("cannot be removed: {error}")))
        }
        _ => Ok(()),
    }
}

/// The folders in `directory` that are named as checkpoints, the newest first.
fn steps(directory: &Path) -> CommResult<Vec<(u64, Folder)>> {
    let step = |name: String| {
        let updates = step_number(&name)?;
        let folder = Folder::of_step(directory, updates);
        (step_name(updates) == name && folder.0.is_dir()).then_some((updates, folder))
    };
    let mut steps: Vec<_> = names_in(directory)?.into_iter().filter_map(step).collect();
    steps.sort_by_key(|(updates, _)| std::cmp::Reverse(*updates));
    Ok(steps)
}

/// A folder that does not exist is empty.
fn names_in(folder: &Path) -> CommResult<Vec<String>> {
    let name = |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
    match folder.read_dir().and_then(|entries| entries.map(name).collect()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => names.map_err(|error| unreadable(folder, error)),
    }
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

/// The id of the save that a file belongs to, if a save gives such names.
fn save_of(name: &str) -> Option<Hex> {
    let (stem, extension) = name.rsplit_once('.')?;
    let (kind, id) = stem.rsplit_once('-')?;
    let is_shard = kind.strip_prefix("shard-").is_some_and(|index| index.parse::<u32>().is_ok());
    let is_ours = match extension {
        "safetensors" => is_shard,
        "draft" => is_shard || kind == "manifest",
        _ => false,
    };
    Hex::parse(id).filter(|_| is_ours)
}
