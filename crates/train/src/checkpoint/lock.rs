//! Keeps other jobs from saving to a directory.
//!
//! Each process that writes there locks a file of its own, whose name starts with its job's id. So
//! the directory is taken for as long as any of them lives, and one that is frozen does not keep it
//! from the rest of its job.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use burnring_core::CommResult;

use crate::hex::Hex;
use crate::state_dict::folder::{SAVING, create_with_folders, names_in};
use crate::state_dict::{unreadable, unusable};

/// How often a job tries before it takes another's lock for more than an attempt like its own.
const ATTEMPTS: u32 = 5;
const MAX_PAUSE_MS: u64 = 100;

/// It ends with its process.
pub(super) struct Lock {
    /// It is open for writing, without which NFS gives no exclusive lock.
    file: Option<File>,
    pub(super) name: String,
    folder: PathBuf,
    pub(super) job: Hex,
    /// Whether the file system has locks at all.
    pub(super) is_enforced: bool,
}

impl Lock {
    /// Takes `directory` for `job`, unless another has it.
    pub(super) fn acquire(directory: &Path, job: Hex) -> CommResult<Self> {
        let mut attempts = 1..ATTEMPTS;
        loop {
            // Of two jobs that each lock before they look, at least one sees the other.
            let lock = Self::join(directory, job)?;
            let Some(rival) = lock.rival()? else { return Ok(lock) };
            drop(lock);
            if attempts.next().is_none() {
                let advice = "Wait for it to end, or save to another directory";
                let problem = format!("is being saved to by another job ({rival}). {advice}");
                return Err(unusable(directory, problem));
            }
            std::thread::sleep(Duration::from_millis(Hex::random().0 % MAX_PAUSE_MS));
        }
    }

    /// Adds this process to the holders of a `directory` that `job` has already.
    pub(super) fn join(directory: &Path, job: Hex) -> CommResult<Self> {
        let failed = |error| {
            let advice = "Save to a directory that can be written and has room";
            unusable(directory, format_args!("cannot take a checkpoint: {error}. {advice}"))
        };
        let (folder, name) = (directory.join(SAVING), format!("{job}-{}.lock", Hex::random()));
        let file = create_with_folders(&folder.join(&name)).map_err(failed)?;
        // At most this waits for another job's look at the file.
        let is_enforced = file.lock().is_ok();
        let (process, host) = (std::process::id(), gethostname::gethostname());
        let described = write!(&file, "process {process} on {}", host.display());
        let described = described.and_then(|()| file.sync_all());
        let lock = Self { file: Some(file), name, folder, job, is_enforced };
        described.map(|()| lock).map_err(failed)
    }

    /// Whether nobody has removed the file.
    pub(super) fn is_in_place(&self) -> bool {
        self.folder.join(&self.name).exists()
    }

    /// The names of the directory's lock files, as this host sees them.
    pub(super) fn holders(&self) -> CommResult<Vec<String>> {
        Ok(names_in(&self.folder)?.into_iter().filter(|name| job_of(name).is_some()).collect())
    }

    /// Describes a process of another job that holds the directory. If there is none, this removes
    /// the files of processes that have ended.
    fn rival(&self) -> CommResult<Option<String>> {
        let mut stale = Vec::new();
        for name in self.holders()?.into_iter().filter(|name| *name != self.name) {
            let path = self.folder.join(&name);
            match File::open(&path).map(|file| file.try_lock_shared()) {
                Ok(Ok(())) => stale.push(path),
                Ok(Err(TryLockError::WouldBlock)) if job_of(&name) != Some(self.job) => {
                    let holder = fs::read_to_string(&path).ok().filter(|text| !text.is_empty());
                    return Ok(Some(holder.unwrap_or_else(|| format!("it holds {name}"))));
                }
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(unreadable(&path, error));
                }
                _ => {}
            }
        }
        stale.into_iter().for_each(|path| drop(fs::remove_file(path)));
        Ok(None)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // NFS keeps a file that is removed while it is open, under another name.
        drop(self.file.take());
        let _ = fs::remove_file(self.folder.join(&self.name));
        let _ = fs::remove_dir(&self.folder);
    }
}

fn job_of(name: &str) -> Option<Hex> {
    let (job, own) = name.strip_suffix(".lock")?.split_once('-')?;
    Hex::parse(own).and(Hex::parse(job))
}
