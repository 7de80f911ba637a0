//! The directory of dumps: a folder `job-ID` for each job, with a file `rank-N.json` for each rank,
//! and while someone asks for dumps from outside, a file that says so.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::dump::Dump;

/// How many jobs' folders are kept.
pub const JOBS_KEPT: usize = 32;

const REQUEST: &str = "burnring-request";
/// A request that its maker could not remove lapses. The hosts' clocks may differ by this much.
const REQUEST_LIFE: Duration = Duration::from_secs(600);

pub(crate) fn folder(root: &Path, job: u64) -> PathBuf {
    root.join(format!("job-{job:016x}"))
}

/// Whether `path` has the name of a job's folder.
pub fn is_job_folder(path: &Path) -> bool {
    let id = name(path).strip_prefix("job-");
    id.is_some_and(|id| id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

/// The jobs' folders in `root`, the latest first.
pub fn job_folders(root: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(root).into_iter().flatten().flatten();
    let mut folders: Vec<_> = entries
        .filter(|entry| is_job_folder(&entry.path()))
        .filter_map(|entry| Some((entry.metadata().ok().filter(|it| it.is_dir())?, entry.path())))
        .map(|(metadata, path)| (metadata.modified().ok(), path))
        .collect();
    folders.sort();
    folders.into_iter().rev().map(|(_, path)| path).collect()
}

/// Replaces the rank's dump in `folder`.
pub(crate) fn write(folder: &Path, dump: &Dump) -> io::Result<()> {
    let is_new = !folder.exists();
    replace(folder, &format!("rank-{}.json", dump.rank), &serde_json::to_vec(dump)?)?;
    if let Some(root) = folder.parent().filter(|_| is_new) {
        let others = job_folders(root).into_iter().filter(|other| other != folder);
        others.skip(JOBS_KEPT - 1).for_each(|old| remove_dumps(&old));
    }
    Ok(())
}

/// What else the user keeps in `folder` stays. Other ranks may be at it too, so errors mean nothing.
fn remove_dumps(folder: &Path) {
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        let rank = name(&path).trim_start_matches('.').strip_prefix("rank-");
        let rank = rank.and_then(|rest| rest.strip_suffix(".json"));
        if rank.is_some_and(|rank| rank.parse::<usize>().is_ok()) {
            let _ = fs::remove_file(path);
        }
    }
    let _ = fs::remove_dir(folder);
}

/// Writes a file that only its owner can read, and that is never seen in part.
fn replace(folder: &Path, name: &str, bytes: &[u8]) -> io::Result<()> {
    let (mut folders, mut file) = (DirBuilder::new(), OpenOptions::new());
    #[cfg(unix)]
    {
        use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
        folders.mode(0o700);
        file.mode(0o600);
    }
    folders.recursive(true).create(folder)?;
    let draft = folder.join(format!(".{name}"));
    let _ = fs::remove_file(&draft);
    let written = file.write(true).create_new(true).open(&draft)?.write_all(bytes);
    written.and_then(|()| fs::rename(&draft, folder.join(name))).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}

fn name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Asks every running job that writes to a directory for dumps, until it is dropped.
pub struct Request(PathBuf);

impl Request {
    /// Asks the jobs that write to `root`.
    pub fn new(root: &Path) -> io::Result<Self> {
        replace(root, REQUEST, unix_us().to_string().as_bytes())?;
        Ok(Self(root.join(REQUEST)))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The id of the request in `root`, which is the time when it was made.
pub(crate) fn open_request(root: &Path) -> Option<u64> {
    let made: u64 = fs::read_to_string(root.join(REQUEST)).ok()?.trim().parse().ok()?;
    (Duration::from_micros(made.abs_diff(unix_us())) < REQUEST_LIFE).then_some(made)
}

pub(crate) fn unix_us() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64
}
