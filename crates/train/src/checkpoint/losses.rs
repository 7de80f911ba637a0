//! Stores the losses so that a save writes little more than those since the last.
//!
//! All but the latest lie in *segments*, each a shard of its own. Their lengths are the powers of two
//! that add up to their number, so there are few, and most are the same as in the checkpoint before.
//! Those become hard links, which leave each checkpoint whole when another is removed.

use std::ops::Range;

use burn::tensor::TensorData;
use safetensors::Dtype;

use super::history::Checkpoint;
use crate::hex::Hex;
use crate::state_dict::folder::Folder;
use crate::state_dict::manifest::{Entry, LOSSES, Manifest, Part};
use crate::state_dict::snapshot::Shard;

const MIN_SEGMENT_LEN: usize = 1024;

/// Adds `losses` to the manifest of a save to `folder`, and the latest of them to rank 0's shard.
/// Returns the further shards that have to be written, each with its index.
pub(super) fn add(
    losses: &[f64],
    (manifest, own): (&mut Manifest, &mut Shard),
    folder: &Folder,
    previous: Option<&Checkpoint>,
) -> Vec<(usize, Shard)> {
    let (mut parts, mut shards, mut start) = (Vec::new(), Vec::new(), 0);
    while losses.len() - start >= MIN_SEGMENT_LEN {
        let (range, index) =
            (start..start + (1 << (losses.len() - start).ilog2()), manifest.shards);
        (start, manifest.shards) = (range.end, index + 1);
        let linked = previous.and_then(|previous| {
            let part = segment_of(&previous.manifest, &range)?;
            let source = previous.folder.shard(previous.manifest.id, part.shard);
            std::fs::hard_link(source, folder.shard(manifest.id, index)).ok()?;
            Some(Part { shard: index, ..part.clone() })
        });
        parts.push(linked.unwrap_or_else(|| {
            let (part, tensor) = copy(losses, range, index);
            shards.push((index, vec![tensor]));
            part
        }));
    }
    add_latest(losses, start, parts, (manifest, own));
    shards
}

/// Like [`add`], with no segments.
pub(super) fn add_whole(losses: &[f64], to: (&mut Manifest, &mut Shard)) {
    add_latest(losses, 0, Vec::new(), to);
}

/// `parts` have the losses before `start`.
fn add_latest(
    losses: &[f64],
    start: usize,
    mut parts: Vec<Part>,
    (manifest, own): (&mut Manifest, &mut Shard),
) {
    if start < losses.len() {
        let (part, tensor) = copy(losses, start..losses.len(), 0);
        parts.push(part);
        own.push(tensor);
    }
    let (dtype, shape) = (Dtype::F64, vec![losses.len()]);
    manifest.tensors.insert(LOSSES.into(), Entry { dtype, shape, export_transposed: false, parts });
}

fn copy(losses: &[f64], range: Range<usize>, shard: usize) -> (Part, (String, TensorData)) {
    let (start, shape) = (vec![range.start], vec![range.len()]);
    let data = TensorData::new(losses[range].to_vec(), shape.clone());
    (Part { shard, start, shape, xxh3: Hex::of(data.as_bytes()) }, (LOSSES.to_owned(), data))
}

fn segment_of<'a>(manifest: &'a Manifest, range: &Range<usize>) -> Option<&'a Part> {
    let parts = &manifest.tensors.get(LOSSES)?.parts;
    let part = parts.iter().find(|it| it.start == [range.start] && it.shape == [range.len()])?;
    manifest.is_segment(LOSSES, part).then_some(part)
}
