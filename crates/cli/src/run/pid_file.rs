//! The file of `--pid-file`: a line for each running rank, with its number and its process id.

use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;

pub(super) struct PidFile<'a> {
    path: &'a Path,
    text: String,
}

impl<'a> PidFile<'a> {
    /// Writes an empty list, so that a path that cannot be used is found before any rank starts.
    pub(super) fn new(path: &'a Path) -> Result<Self> {
        // With its value forgotten, the flag takes the program for the file.
        ensure!(
            !path.is_file() || holds_only_numbers(path),
            "the pid file {path:?} would replace a file that holds something else"
        );
        write(path, "").map(|()| Self { path, text: String::new() })
    }

    pub(super) fn update(&mut self, ranks: impl Iterator<Item = (usize, Pid)>) -> Result<()> {
        let mut all: Vec<_> = ranks.map(|(rank, pid)| (rank, pid.as_raw_nonzero())).collect();
        all.sort_unstable();
        let text: String = all.iter().map(|(rank, pid)| format!("{rank} {pid}\n")).collect();
        if text == self.text {
            return Ok(());
        }
        self.text = text;
        write(self.path, &self.text)
    }
}

/// Ids that outlive their processes could come to mean others.
impl Drop for PidFile<'_> {
    fn drop(&mut self) {
        let _ = write(self.path, "");
    }
}

fn holds_only_numbers(path: &Path) -> bool {
    let fits = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_whitespace();
    File::open(path).is_ok_and(|file| BufReader::new(file).bytes().all(|it| it.is_ok_and(fits)))
}

/// By renaming, so that a reader never sees half a list.
fn write(path: &Path, text: &str) -> Result<()> {
    let replace = || -> Result<()> {
        let is_special = path.symlink_metadata().is_ok_and(|found| !found.is_file());
        ensure!(!is_special, "it is not a plain file");
        let folder = std::path::absolute(path)?.with_file_name("");
        let draft = tempfile::NamedTempFile::new_in(folder)?;
        std::fs::write(&draft, text)?;
        Ok(draft.persist(path).map(drop)?)
    };
    replace().with_context(|| format!("cannot write the pid file {path:?}"))
}
