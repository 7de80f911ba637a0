//! Asks running jobs for dumps from outside, through a file that their ranks look for.
//!
//! Each rank looks once a second, or less often in a job of over 64 ranks, and the first to find
//! the file tells the others. No signal is involved.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use burnring_trace::directory::{Request, is_job_folder, job_folders};
use burnring_trace::dump::Dump;

use super::files::json_files;
use crate::console::say;

/// How long after one rank's dump the next may take.
const STRAY: Duration = Duration::from_secs(3);
const PAUSE: Duration = Duration::from_millis(100);

/// Returns the new dumps of the youngest job that writes to `directory`, or whose own folder it is.
pub(super) fn ask(directory: &Path, limit: Duration) -> Result<Vec<PathBuf>> {
    let directory = std::path::absolute(directory)?;
    let root = directory.parent().filter(|_| is_job_folder(&directory)).unwrap_or(&directory);
    let before = stamps(&directory);
    let _request =
        Request::new(root).with_context(|| format!("cannot leave a request in {root:?}"))?;

    let (mut fresh, mut deadline) = (Vec::new(), Instant::now() + limit);
    while Instant::now() < deadline {
        std::thread::sleep(PAUSE);
        let now: Vec<_> = stamps(&directory).difference(&before).map(|it| it.0.clone()).collect();
        if now.len() > fresh.len() {
            // Other jobs get their turn to look for the request, even when this one is complete.
            let patience = if is_complete(&now) { STRAY / 2 } else { STRAY };
            (fresh, deadline) = (now, Instant::now() + patience);
        }
    }
    let folders: BTreeSet<_> = fresh.iter().filter_map(|file| file.parent()).collect();
    // A job that has grown is a new one, beside which the old may linger.
    let newest =
        fresh.iter().max_by_key(|file| Dump::read(file).ok().map(|dump| joined_unix_us(&dump)));
    let Some(shown) = newest.and_then(|file| file.parent()) else {
        bail!(
            "no job answered within {limit:?}; is one running with {root:?} as its BURNRING_TRACE_DIR?"
        );
    };
    for other in folders.iter().filter(|folder| **folder != shown) {
        say(format_args!("an older job, or this one before it grew, answered too, in {other:?}"));
    }
    Ok(fresh.iter().filter(|file| file.parent() == Some(shown)).cloned().collect())
}

fn joined_unix_us(dump: &Dump) -> u64 {
    dump.taken_unix_us.saturating_sub(dump.taken_ns / 1000)
}

fn is_complete(files: &[PathBuf]) -> bool {
    Dump::read(&files[0]).is_ok_and(|dump| files.len() >= dump.world_size)
}

/// Each dump with the time of its writing, which is only ever compared with its own earlier one.
fn stamps(directory: &Path) -> BTreeSet<(PathBuf, Option<SystemTime>)> {
    let folders = match is_job_folder(directory) {
        true => vec![directory.to_owned()],
        false => job_folders(directory),
    };
    let stamp = |file: PathBuf| {
        let written = file.metadata().and_then(|metadata| metadata.modified()).ok();
        (file, written)
    };
    folders.iter().flat_map(|folder| json_files(folder).unwrap_or_default()).map(stamp).collect()
}
