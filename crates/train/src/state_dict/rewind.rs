//! Takes a run whose state is lost back to its newest checkpoint.

use std::path::Path;

use burn::module::Module;
use burnring_core::{CommError, CommResult, ErrorKind, warn};
use burnring_group::ProcessGroup;

use super::load::{Found, Reading};
use super::manifest::LOSSES;
use crate::replica::Replica;

/// Fills a new `replica`, which has the progress of the lost one. Every rank must call it.
pub(crate) fn rewind<M: Module>(group: &ProcessGroup, replica: &mut Replica<M>) -> CommResult<()> {
    let (progress, mut candidates) = (&replica.progress, Vec::new());
    for (directory, is_gathered) in &progress.checkpoints {
        let Some(found) = Found::in_directory(group, Path::new(directory))? else { continue };
        let manifest = found.manifest(group)?;
        let updates =
            manifest.tensors.get(LOSSES).map_or(0, |it| it.shape.iter().product::<usize>());
        if progress.lineage.includes(&manifest, updates as u64) {
            candidates.push((updates, found, manifest, *is_gathered));
        }
    }
    let Some((_, found, manifest, is_gathered)) = candidates.into_iter().max_by_key(|it| it.0)
    else {
        let message = "no replica has what the lost ranks held, and the run has no checkpoint yet. Save \
                       with `Checkpoints`, or give the plan a `data` entry of 2 or more";
        return Err(CommError::new(ErrorKind::TooFewRanks, message));
    };
    let (reached, folder) = (progress.position, found.folder.0.display());
    let reading = Reading { group, found: &found, is_gathered, allows_reset: false };
    let loaded = reading.load(replica, &manifest, "", progress.data_order);
    let mut loaded =
        loaded.map_err(|error| error.context(format_args!("cannot go back to {folder}")))?;
    replica.user_state.restore(std::mem::take(&mut loaded.user_state));
    let position = loaded.put_into(replica);
    if group.rank() == 0 {
        warn(format_args!(
            "no replica has what the lost ranks held, so training goes back from step {reached} to step \
             {position}, in {folder}. Steps lost: {}",
            reached.saturating_sub(position)
        ));
    }
    Ok(())
}
