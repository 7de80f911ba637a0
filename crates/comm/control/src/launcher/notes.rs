//! What a rank tells `burnring run`, which by itself sees only exits.
//!
//! Each process has a file, to which it appends its notes. A file, unlike a descriptor, is reached
//! through any wrapper script.

use std::fs::OpenOptions;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use burnring_core::{Rank, warn};
use burnring_tcp::JobId;
use serde::{Deserialize, Serialize};

use crate::environment::Environment;
use crate::frame;

/// One thing that a process tells its launcher.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// After a signal it saves, and ends itself if that takes longer than this.
    Grace(Duration),
    /// It is this rank of the job with this id. A job that grows gets a new id and new numbers.
    Joined(JobId, Rank),
    /// The `witness`, which is this process or a peer, has given up on `rank` for its silence.
    #[allow(missing_docs)]
    Silent { job: JobId, rank: Rank, witness: Rank },
    /// It has shrunk a group to `size` members, and goes on without the `dropped` ranks of the job.
    #[allow(missing_docs)]
    Shrunk { job: JobId, dropped: Vec<Rank>, size: usize },
    /// It was a spare, and the ranks that trained have ended. Its exit says nothing of how the job went.
    Unneeded,
}

/// The file of one process's notes.
#[derive(Clone, Debug)]
pub struct Notes(pub PathBuf);

impl Notes {
    /// The variable in which the launcher names the file.
    pub const VARIABLE: &str = "BURNRING_LAUNCHER_NOTES";

    /// This process's, if `burnring run` started it.
    pub fn own() -> Option<Self> {
        Self::named_in(&Environment::Process)
    }

    pub(crate) fn named_in(env: &Environment) -> Option<Self> {
        env.get(Self::VARIABLE).map(|path| Self(path.into()))
    }

    /// Appends `note`, and warns if it cannot.
    pub fn add(&self, note: Note) {
        let file = OpenOptions::new().append(true).create(true).open(&self.0);
        if let Err(error) = file.and_then(|mut file| file.write_all(&frame::encode(&note))) {
            warn(format_args!(
                "cannot write to {:?}, so the launcher may name the wrong rank after a freeze, \
                 and allows only its own --grace for a save: {error}",
                self.0
            ));
        }
    }

    /// The notes so far, oldest first.
    pub fn read(&self) -> Vec<Note> {
        let bytes = std::fs::read(&self.0).unwrap_or_default();
        frame::split(&bytes).filter_map(|body| frame::decode(&body).ok()).collect()
    }
}
