use std::path::Path;

use burnring_core::CommResult;

use crate::hex::Hex;
use crate::placement::Region;
use crate::state_dict::folder::{Folder, write_whole};
use crate::state_dict::manifest::{EMA, MODEL, Manifest};
use crate::state_dict::runs::transposed;
use crate::state_dict::shards::Shards;
use crate::state_dict::tensor_file::{value_size, write};
use crate::state_dict::unusable;

/// Writes the model in a checkpoint to one safetensors `file`, with the names and layouts that
/// Burn's own store gives the model on one device.
///
/// `checkpoint` is one checkpoint's folder, or the directory whose newest is meant. It needs no
/// model, device or other rank, and holds one tensor in memory at a time.
///
/// ```no_run
/// # use burnring_train::checkpoint;
/// checkpoint::export("checkpoints", "model.safetensors")?;
/// # Ok::<(), burnring_core::CommError>(())
/// ```
///
/// # Errors
///
/// If there is no checkpoint, it is damaged, or `file` cannot be written. An earlier `file` then
/// stays as it was.
pub fn export(checkpoint: impl AsRef<Path>, file: impl AsRef<Path>) -> CommResult<()> {
    write_model(checkpoint.as_ref(), file.as_ref(), false)
}

/// Like [`export`], with the [moving average](crate::TrainerOptions::ema) in place of each trained weight.
///
/// # Errors
///
/// Also if the checkpoint holds no average.
pub fn export_ema(checkpoint: impl AsRef<Path>, file: impl AsRef<Path>) -> CommResult<()> {
    write_model(checkpoint.as_ref(), file.as_ref(), true)
}

fn write_model(checkpoint: &Path, path: &Path, is_averaged: bool) -> CommResult<()> {
    let (_, folder) =
        Folder::newest(checkpoint)?.ok_or_else(|| unusable(checkpoint, "holds no checkpoint"))?;
    let manifest = Manifest::read(&folder.manifest())?;
    if is_averaged && !manifest.tensors.keys().any(|name| name.starts_with(EMA)) {
        return Err(unusable(&folder.0, "holds no moving average"));
    }
    let (mut entries, mut tensors) = (Vec::new(), Vec::new());
    for (key, entry) in &manifest.tensors {
        let Some(name) = key.strip_prefix(MODEL) else { continue };
        let mut shape = entry.shape.clone();
        if entry.export_transposed {
            shape.reverse();
        }
        let average = manifest.tensors.get_key_value(&format!("{EMA}{name}"));
        let (key, values) =
            average.filter(|it| is_averaged && it.1.shape == entry.shape).unwrap_or((key, entry));
        entries.push((key, values, entry.export_transposed));
        tensors.push((name, values.dtype, shape));
    }

    let mut shards = Shards::new(&folder, &manifest, "");
    let bytes_of = |index: usize| {
        let (key, entry, is_transposed) = entries[index];
        let bytes = shards.read(key, &Region::all(&entry.shape))?;
        Ok(match is_transposed && !bytes.is_empty() {
            true => transposed(&bytes, entry.shape[1], value_size(entry.dtype)),
            false => bytes,
        })
    };
    let draft = path.with_added_extension(format!("{}.draft", Hex::random()));
    write_whole(path, &draft, |file| write(file, &tensors, None, bytes_of))
}
