//! Sees that a save continues the checkpoints in its directory, and displaces none.

use std::fs::File;
use std::path::Path;
use std::time::SystemTime;

use burnring_core::CommResult;

use crate::lineage::Lineage;
use crate::state_dict::folder::{Folder, steps};
use crate::state_dict::manifest::Manifest;
use crate::state_dict::unusable;

/// A checkpoint in the directory.
pub(super) struct Checkpoint {
    pub(super) folder: Folder,
    pub(super) updates: u64,
    pub(super) manifest: Manifest,
}

/// Spares a save the listing of a directory that nothing else has changed since the last one.
pub(super) struct Listing {
    newest: u64,
    modified: SystemTime,
}

impl Checkpoint {
    pub(super) fn at(directory: &Path, updates: u64) -> CommResult<Option<Self>> {
        let folder = Folder::of_step(directory, updates);
        let manifest = folder.is_committed()?.then(|| Manifest::read(&folder.manifest()));
        Ok(manifest.transpose()?.map(|manifest| Self { folder, updates, manifest }))
    }

    /// The newest checkpoint in `directory`, which a save after this many `updates` is to follow.
    pub(super) fn to_follow(
        directory: &Path,
        listing: Option<&Listing>,
        lineage: &Lineage,
        updates: u64,
    ) -> CommResult<Option<Self>> {
        let listing = listing.filter(|listing| modified(directory) == Some(listing.modified));
        let newest = match listing.and_then(|it| Self::at(directory, it.newest).ok()?) {
            Some(known) => Some(known),
            None => {
                let read = |step| match Self::at(directory, step) {
                    // Damage to an earlier checkpoint is all the more reason to save.
                    Err(_) if step < updates => None,
                    read => read.transpose(),
                };
                steps(directory)?.into_iter().find_map(read).transpose()?
            }
        };
        newest.iter().try_for_each(|newest| newest.check_precedes(lineage, updates))?;
        Ok(newest)
    }

    pub(super) fn precedes(&self, lineage: &Lineage) -> bool {
        lineage.includes(&self.manifest, self.updates)
    }

    /// Refuses to follow this checkpoint with one that lacks a trainer, and may displace it.
    pub(super) fn check_has_no_more_than(&self, other_trainers: usize) -> CommResult<()> {
        let (saved, own) = (self.manifest.trainers.len() + 1, other_trainers + 1);
        let problem = format_args!(
            "holds {saved} trainers, and this save has {own}. Add the others with `with`"
        );
        if saved > own { Err(unusable(&self.folder.0, problem)) } else { Ok(()) }
    }

    /// Refuses a checkpoint that a run with this many `updates` does not descend from.
    pub(super) fn check_precedes(&self, lineage: &Lineage, updates: u64) -> CommResult<()> {
        let problem = match lineage.is_related_to(&self.manifest) {
            true if self.updates > updates => format!("is ahead of this run's {updates} updates"),
            _ if self.precedes(lineage) => return Ok(()),
            true => "is of another run, which went its own way from a common checkpoint".to_owned(),
            false => "is of another run".to_owned(),
        };
        let advice = "Resume from it, move it away, or save to another directory";
        Err(unusable(&self.folder.0, format_args!("{problem}. {advice}")))
    }
}

impl Listing {
    /// That of `directory` now, whose newest folder is that of step `newest`.
    pub(super) fn of(directory: &Path, newest: u64) -> Option<Self> {
        Some(Self { newest, modified: modified(directory)? })
    }
}

fn modified(directory: &Path) -> Option<SystemTime> {
    // Opening it makes NFS ask the server.
    File::open(directory).and_then(|it| it.metadata()?.modified()).ok()
}
