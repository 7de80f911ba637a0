//! Reads any region of a checkpoint's tensors, however they were cut when it was saved.

use std::collections::HashMap;
use std::collections::hash_map::Entry::{Occupied, Vacant};

use burnring_core::{CommResult, warn};

use super::folder::Folder;
use super::manifest::{Manifest, Part};
use super::runs::copy;
use super::tensor_file::{TensorFile, value_size};
use super::unusable;
use crate::hex::Hex;
use crate::placement::Region;

pub(crate) struct Shards<'a> {
    folder: &'a Folder,
    manifest: &'a Manifest,
    /// What the files have before each of the manifest's names.
    prefix: &'a str,
    opened: HashMap<usize, TensorFile>,
}

impl<'a> Shards<'a> {
    pub(crate) fn new(folder: &'a Folder, manifest: &'a Manifest, prefix: &'a str) -> Self {
        Self { folder, manifest, prefix, opened: HashMap::new() }
    }

    /// The bytes of `region` of a tensor that the manifest has. Each part that it touches is read
    /// whole, for its checksum.
    pub(crate) fn read(&mut self, name: &str, region: &Region) -> CommResult<Vec<u8>> {
        let entry = &self.manifest.tensors[name];
        let parts = entry.parts.iter().map(|part| (part, entry.region_of(part)));
        let parts: Vec<_> = parts.filter(|(_, held)| held.overlap(region).is_some()).collect();
        if let [(part, held)] = &parts[..]
            && held == region
        {
            return self.read_part(name, part);
        }
        // Nothing is allocated on the manifest's word alone.
        parts.iter().try_for_each(|(part, _)| self.open(name, part).map(drop))?;
        let size = value_size(entry.dtype);
        let mut bytes = vec![0; region.len() * size];
        for (part, held) in parts {
            copy((&held, &self.read_part(name, part)?), (region, &mut bytes), size);
        }
        Ok(bytes)
    }

    fn read_part(&mut self, name: &str, part: &Part) -> CommResult<Vec<u8>> {
        let stored = format!("{}{name}", self.prefix);
        let file = self.open(name, part)?;
        let info = file.info(&stored).expect("opening finds the tensor");
        let read = file.read(info, &Region::all(&part.shape)).and_then(|bytes| {
            let problem = format_args!("is damaged: `{stored}` does not match its checksum");
            if Hex::of(&bytes) == part.xxh3 {
                Ok(bytes)
            } else {
                Err(unusable(&file.path, problem))
            }
        });
        read.or_else(|error| {
            // One bad sector must not cost all the checkpoints that share a file of old losses.
            if !self.manifest.is_segment(name, part) {
                return Err(error);
            }
            warn(format_args!(
                "{error}. The old losses in it are NaN now; training does not use them"
            ));
            Ok(f64::NAN.to_le_bytes().repeat(part.shape.iter().product()))
        })
    }

    /// The shard of `part`, if it holds what the manifest says.
    fn open(&mut self, name: &str, part: &Part) -> CommResult<&TensorFile> {
        let file = match self.opened.entry(part.shard) {
            Occupied(known) => known.into_mut(),
            Vacant(new) => {
                new.insert(TensorFile::open(&self.folder.shard(self.manifest.id, part.shard))?)
            }
        };
        let (dtype, shape) = (self.manifest.tensors[name].dtype, &part.shape);
        let name = format!("{}{name}", self.prefix);
        if file.info(&name).is_none_or(|info| info.dtype != dtype || info.shape != *shape) {
            let problem =
                format!("does not have `{name}` as {dtype} {shape:?}, as its manifest says");
            return Err(unusable(&file.path, problem));
        }
        Ok(file)
    }
}
