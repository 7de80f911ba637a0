//! Reads IDX files of bytes: a magic number, the big-endian size of each dimension, then the values.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const UNSIGNED_BYTES: u8 = 0x08;

/// A small gzipped file can claim, and hold, far more than fits in memory.
const MAX_BYTES: u64 = 1 << 30;

/// Returns the values of `name` or `name.gz` in `folder`, which must be items of `item_shape`.
pub(crate) fn read(folder: &Path, name: &str, item_shape: &[u32]) -> Result<Vec<u8>> {
    let paths = [folder.join(name), folder.join(format!("{name}.gz"))];
    let Some(path) = paths.iter().find(|path| path.exists()) else {
        bail!(
            "there is no {name} or {name}.gz in {folder:?}. Install Debian's \
             dataset-fashion-mnist, or name a folder of IDX files with --data"
        );
    };
    let values = open(path).and_then(|file| parse(file, item_shape));
    values.with_context(|| format!("cannot read {path:?}"))
}

/// Goes by the content, since browsers unpack a download and keep its name.
fn open(path: &Path) -> Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(match file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        true => Box::new(MultiGzDecoder::new(file)),
        false => Box::new(file),
    })
}

fn parse(mut file: impl Read, item_shape: &[u32]) -> Result<Vec<u8>> {
    let mut word = || {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| bytes).context("it has no whole IDX header")
    };
    let [0, 0, UNSIGNED_BYTES, dimensions] = word()? else {
        bail!("it is not an IDX file of unsigned bytes");
    };
    let shape = (0..dimensions).map(|_| word().map(u32::from_be_bytes));
    let shape = shape.collect::<Result<Vec<_>>>()?;
    ensure!(
        shape.get(1..) == Some(item_shape),
        "its shape is {shape:?}, which is not a list of items of shape {item_shape:?}"
    );
    let len: u64 = shape.iter().copied().map(u64::from).product();
    ensure!(len > 0, "it has no items");
    ensure!(len <= MAX_BYTES, "its shape {shape:?} is beyond the limit of 1 GiB");

    let mut values = Vec::new();
    file.take(len + 1).read_to_end(&mut values).context("it is damaged")?;
    let found = values.len() as u64;
    ensure!(found >= len, "it ends after {found} of its {len} values");
    ensure!(found == len, "it goes on after its {len} values");
    Ok(values)
}
