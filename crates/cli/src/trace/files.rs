//! Finds the dumps of one job among what the user named.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use burnring_trace::directory::job_folders;
use burnring_trace::dump::Dump;

use super::job::Job;

/// How many files that are no use get a line each.
const MAX_COMPLAINTS: usize = 10;

/// Returns the job with the latest dump. All that is passed over, or why there is none, is in `notes`.
pub(super) fn load(paths: &[PathBuf], notes: &mut Vec<String>) -> Option<Job> {
    let files: Vec<_> = paths.iter().flat_map(|path| expand(path, notes)).collect();
    let mut complaints = Vec::new();
    let mut dumps = Vec::new();
    for file in files {
        match Dump::read(&file) {
            Ok(dump) => dumps.push((file, dump)),
            Err(why) => complaints.push(format!("{file:?} {why}")),
        }
    }
    dumps.sort_by_key(|(_, dump)| std::cmp::Reverse(dump.taken_unix_us));
    let latest = dumps.first().map(|(_, dump)| (dump.job.clone(), dump.world_size));
    let mut kept: BTreeMap<_, (PathBuf, Dump)> = BTreeMap::new();
    for (file, dump) in dumps {
        let (job, rank) = (&dump.job, dump.rank);
        if latest != Some((job.clone(), dump.world_size)) {
            complaints.push(format!("{file:?} is left out: it is of another job, {job}"));
        } else if let Some((other, _)) = kept.get(&rank) {
            complaints.push(format!(
                "{file:?} is left out: {other:?} is a dump of rank {rank} too, and no older"
            ));
        } else {
            kept.insert(rank, (file, dump));
        }
    }
    let more = complaints.len().saturating_sub(MAX_COMPLAINTS);
    notes.extend(complaints.into_iter().take(MAX_COMPLAINTS));
    notes.extend((more > 0).then(|| format!("{more} more files are left out")));
    Job::new(kept.into_values().map(|(_, dump)| dump).collect())
}

/// The files that `path` stands for: itself, its JSON files, or else those of its latest job.
fn expand(path: &Path, notes: &mut Vec<String>) -> Vec<PathBuf> {
    if !path.is_dir() && (path.exists() || path.extension().is_some()) {
        return vec![path.to_owned()];
    }
    let own = match json_files(path) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
            notes.push(format!("{path:?} cannot be read: {error}"));
            return Vec::new();
        }
        own => own.unwrap_or_default(),
    };
    let with_files = |folder: PathBuf| {
        json_files(&folder).ok().filter(|files| !files.is_empty()).map(|files| (folder, files))
    };
    let jobs: Vec<_> = job_folders(path).into_iter().filter_map(with_files).collect();
    let count = jobs.len();
    match jobs.into_iter().next() {
        Some((folder, files)) if !own.iter().any(|file| Dump::read(file).is_ok()) => {
            notes.extend(
                (count > 1).then(|| format!("showing {folder:?}, the latest of {count} jobs")),
            );
            files
        }
        _ => {
            let hint = "a job writes them when it fails, and --request asks one that is running";
            notes.extend(own.is_empty().then(|| format!("there are no dumps in {path:?}; {hint}")));
            own
        }
    }
}

/// Hidden files are passed over, since a dump is one while it is being written.
pub(super) fn json_files(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let entries = std::fs::read_dir(directory)?.flatten();
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let is_json =
        |path: &PathBuf| path.extension().is_some_and(|it| it.eq_ignore_ascii_case("json"));
    let mut files: Vec<_> =
        visible.map(|entry| entry.path()).filter(|path| is_json(path) && path.is_file()).collect();
    files.sort();
    Ok(files)
}
