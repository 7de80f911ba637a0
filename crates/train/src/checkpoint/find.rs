//! Looks for a checkpoint in a directory, with no trainer.

use std::path::{Path, PathBuf};

use burnring_core::CommResult;

use super::history::Checkpoint;
use crate::state_dict::folder::{Folder, steps};
use crate::state_dict::manifest::{LOSSES, Manifest};
use crate::state_dict::metric::Metric;

/// How many updates came before the checkpoint that [`resume`](super::Checkpoints::resume) would take from
/// `directory`, if there is one. It tells a program which of its [changes](crate::Trainer::change_model) to make
/// first, and involves no other rank.
///
/// # Errors
///
/// If the checkpoint's manifest cannot be read.
pub fn newest(directory: impl AsRef<Path>) -> CommResult<Option<u64>> {
    let Some((_, folder)) = Folder::newest(directory.as_ref())? else { return Ok(None) };
    let losses = Manifest::read(&folder.manifest())?.tensors.remove(LOSSES);
    Ok(losses.map(|losses| losses.shape.iter().product::<usize>() as u64))
}

/// The folder and the metric of the best checkpoint in `directory`, if any was
/// [saved with one](super::Checkpoints::save_with_metric). It involves no other rank.
///
/// [`export`](super::export()) takes the folder, and so does [`Checkpoints::new`](super::Checkpoints::new), to
/// resume from it.
///
/// # Errors
///
/// If a checkpoint's manifest cannot be read, since that one may be the best.
pub fn best(directory: impl AsRef<Path>) -> CommResult<Option<(PathBuf, Metric)>> {
    let directory = directory.as_ref();
    let all =
        steps(directory)?.into_iter().filter_map(|it| Checkpoint::at(directory, it).transpose());
    let all = all.map(|it| it.map(|it| (it.folder.0, it.manifest.metric)));
    let (folders, metrics): (Vec<_>, Vec<_>) = all.collect::<CommResult<_>>()?;
    let best = Metric::ranking(&metrics).into_iter().position(|better| better == Some(0));
    Ok(best.and_then(|at| Some((folders[at].clone(), metrics[at]?))))
}
