//! The files of `--log-dir`: one for each rank of this host, with all that the rank writes.
//!
//! This is torchrun's `--log-dir` with `--tee 3`. A name that is taken gives way to `rank-R.1.log`,
//! `rank-R.2.log` and so on. The two streams are read apart, so writes that are close in time may
//! swap places. Ranks write to pipes even with `--no-prefix`, and so find no terminal. As with
//! `tee`, the logs wait while nobody reads the launcher's output, so for logs alone add
//! `>/dev/null`. A full disk gives one warning, and the job goes on.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use signal_hook::consts::SIGXFSZ;

/// The logs by rank. A replacement goes on in the log of the rank that it replaces.
#[derive(Default)]
pub(super) struct Logs(HashMap<usize, Arc<Log>>);

impl Logs {
    /// Creates all files, so that a folder that cannot be used is found before any rank starts.
    pub(super) fn new(folder: &Path, ranks: Range<usize>) -> Result<Self> {
        // A write past `ulimit -f` is to fail as on a full disk, and not to kill the launcher.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        let create = |rank| Ok((rank, Arc::new(Log::create(folder, rank)?)));
        let logs = std::fs::create_dir_all(folder).and_then(|()| ranks.map(create).collect());
        logs.map(Self).with_context(|| format!("cannot create logs in the --log-dir {folder:?}"))
    }

    pub(super) fn get(&self, rank: usize) -> Option<Arc<Log>> {
        self.0.get(&rank).cloned()
    }

    /// The end of a line about a failure of `rank`. It is empty if the rank has no log.
    pub(super) fn hint(&self, rank: usize) -> String {
        let hint = |log: &Arc<Log>| format!("; rank {rank}'s log is {}", log.path.display());
        self.0.get(&rank).map(hint).unwrap_or_default()
    }
}

pub(super) struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    /// Takes the first free name. Launchers never share a file, since on NFS the appends of two
    /// hosts overwrite each other.
    fn create(folder: &Path, rank: usize) -> io::Result<Self> {
        let (mut path, mut taken) = (folder.join(format!("rank-{rank}.log")), 0);
        loop {
            match File::options().append(true).create_new(true).open(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => taken += 1,
                file => return Ok(Self { path, file: file? }),
            }
            path.set_file_name(format!("rank-{rank}.{taken}.log"));
        }
    }

    /// Holds nothing back, so that the file is up to date when a rank hangs or is killed.
    pub(super) fn append(&self, bytes: &[u8]) -> Result<()> {
        let written = (&self.file).write_all(bytes);
        written.with_context(|| format!("cannot write the log {:?}", self.path))
    }
}
