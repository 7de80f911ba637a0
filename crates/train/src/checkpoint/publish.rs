//! Writes a checkpoint's model in the names and layouts of another framework.

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::{DType, TensorData};
use burnring_core::{CommResult, dtype_name};
use safetensors::Dtype;
use serde_json::json;

use super::Source;
use crate::hex::Hex;
use crate::placement::Region;
use crate::state_dict::folder::{Folder, names_in, remove, write_whole};
use crate::state_dict::manifest::{Entry, MODEL, Manifest};
use crate::state_dict::runs::{copy, transposed};
use crate::state_dict::shards::Shards;
use crate::state_dict::tensor_file::{burn_type, stored_type, value_size, write};
use crate::state_dict::{misfit, unusable};

/// The inverse of [`Pretrained`](super::Pretrained): writes a checkpoint's model as the safetensors files that
/// Hugging Face's libraries load. It needs no model, device or other rank, and holds one tensor at a time.
///
/// ```no_run
/// # use burn::tensor::DType;
/// # use burnring_train::checkpoint::{Export, Source};
/// Export::open("checkpoints")?.float_type(DType::BF16).write("tuned", |name| {
///     let stored = Source::named(format!("model.{name}"));
///     if name.ends_with("proj.weight") { stored.transposed() } else { stored }
/// })?;
/// # Ok::<(), burnring_core::CommError>(())
/// ```
pub struct Export {
    folder: Folder,
    manifest: Manifest,
    float_type: Option<DType>,
    max_file_bytes: usize,
    stem: String,
}

/// One tensor of the files, and the parameters that make it up.
struct Stored {
    dtype: Dtype,
    shape: Vec<usize>,
    /// The name of each, whether it is transposed, and its place.
    parts: Vec<(String, bool, Region)>,
}

impl Export {
    /// Takes one checkpoint's folder, or the newest in a directory.
    ///
    /// # Errors
    ///
    /// If there is none, or its manifest is damaged.
    pub fn open(checkpoint: impl AsRef<Path>) -> CommResult<Self> {
        let path = checkpoint.as_ref();
        let (_, folder) =
            Folder::newest(path)?.ok_or_else(|| unusable(path, "holds no checkpoint"))?;
        let manifest = Manifest::read(&folder.manifest())?;
        Ok(Self {
            folder,
            manifest,
            float_type: None,
            max_file_bytes: 5_000_000_000,
            stem: "model".to_owned(),
        })
    }

    /// Converts all floats to `dtype`. By default they keep their types.
    #[must_use]
    pub fn float_type(self, dtype: DType) -> Self {
        Self { float_type: Some(dtype), ..self }
    }

    /// Starts another file before one would exceed this size, 5 GB by default. Several files get an index.
    #[must_use]
    pub fn max_file_bytes(self, bytes: usize) -> Self {
        Self { max_file_bytes: bytes, ..self }
    }

    /// What the files' names start with. The default is `model`.
    #[must_use]
    pub fn file_stem(self, stem: impl Into<String>) -> Self {
        Self { stem: stem.into(), ..self }
    }

    /// The values of the parameter of this name, in the shape that the model has.
    ///
    /// # Errors
    ///
    /// If the checkpoint has no such parameter, or is damaged.
    pub fn read(&self, name: &str) -> CommResult<TensorData> {
        let key = format!("{MODEL}{name}");
        let entry = self
            .manifest
            .tensors
            .get(&key)
            .ok_or_else(|| misfit(format_args!("the checkpoint has no `{name}`")))?;
        let bytes =
            Shards::new(&self.folder, &self.manifest, "").read(&key, &Region::all(&entry.shape))?;
        Ok(TensorData::from_bytes_vec(bytes, entry.shape.clone(), type_in_burn(entry.dtype)))
    }

    /// Writes each parameter to where `source_of` says for its name, in `folder`, which is made if need be. Earlier
    /// files of the same stem are replaced.
    ///
    /// # Errors
    ///
    /// If the parts of a tensor do not make it up exactly, the checkpoint is damaged, or a file cannot be written.
    pub fn write(
        &self,
        folder: impl AsRef<Path>,
        source_of: impl FnMut(&str) -> Source,
    ) -> CommResult<()> {
        self.write_with(folder, source_of, |_, values| Ok(values))
    }

    /// Like [`write`](Self::write), with what `change` makes of each parameter's name and values, such as a weight with
    /// its adapter merged in. It must keep their shape.
    pub fn write_with(
        &self,
        folder: impl AsRef<Path>,
        source_of: impl FnMut(&str) -> Source,
        mut change: impl FnMut(&str, TensorData) -> CommResult<TensorData>,
    ) -> CommResult<()> {
        let (folder, stem) = (folder.as_ref(), &self.stem);
        let (all, mut bytes) = (Vec::from_iter(self.layout(source_of)?), 0);
        let files = Vec::from_iter(all.chunk_by(|(_, last), (_, next)| {
            bytes += last.bytes();
            let fits = bytes + next.bytes() <= self.max_file_bytes;
            bytes *= usize::from(fits);
            fits
        }));
        let file_name = |index: usize| match files.len() {
            1 => format!("{stem}.safetensors"),
            count => format!("{stem}-{:05}-of-{count:05}.safetensors", index + 1),
        };
        Folder(folder.to_owned()).create()?;
        let draft = folder.join(format!("{}.draft", Hex::random()));
        let mut places = BTreeMap::new();
        for (index, stored) in files.iter().enumerate() {
            let tensors = Vec::from_iter(
                stored.iter().map(|(name, it)| (name.as_str(), it.dtype, it.shape.clone())),
            );
            // `transformers` asks which framework's layouts these are.
            let notes = Some([("format".to_owned(), "pt".to_owned())].into());
            let bytes_of = |at: usize| self.assemble(&stored[at].1, &mut change);
            write_whole(&folder.join(file_name(index)), &draft, |file| {
                write(file, &tensors, notes, bytes_of)
            })?;
            places.extend(stored.iter().map(|(name, _)| (name, file_name(index))));
        }

        let (mut written, index_name) = (
            Vec::from_iter((0..files.len()).map(file_name)),
            format!("{stem}.safetensors.index.json"),
        );
        if files.len() > 1 {
            let total: usize = all.iter().map(|(_, stored)| stored.bytes()).sum();
            let index = json!({ "metadata": { "total_size": total }, "weight_map": places });
            write_whole(&folder.join(&index_name), &draft, |file| {
                Ok(serde_json::to_writer_pretty(file, &index)?)
            })?;
            written.push(index_name.clone());
        }
        // A reader would prefer an earlier export's single file to this index.
        let is_of_stem = |name: &str| {
            let rest =
                name.strip_prefix(stem.as_str()).and_then(|it| it.strip_suffix(".safetensors"));
            name == index_name
                || rest.is_some_and(|it| {
                    it.is_empty() || (it.starts_with("-0") && it.contains("-of-"))
                })
        };
        let mut stale = names_in(folder)?
            .into_iter()
            .filter(|name| is_of_stem(name) && !written.contains(name));
        stale.try_for_each(|name| remove(&folder.join(name)))
    }

    fn layout(
        &self,
        mut source_of: impl FnMut(&str) -> Source,
    ) -> CommResult<BTreeMap<String, Stored>> {
        let mut all = BTreeMap::<String, Stored>::new();
        for (name, entry) in self
            .manifest
            .tensors
            .iter()
            .filter_map(|(key, it)| Some((key.strip_prefix(MODEL)?, it)))
        {
            let source = source_of(name);
            let Some(target) = &source.name else { continue };
            let (is_transposed, mut shape) =
                (source.is_transposed != entry.export_transposed, entry.shape.clone());
            if is_transposed {
                shape.reverse();
            }
            for &[dim, _, count] in &source.parts {
                shape.get_mut(dim).into_iter().for_each(|len| *len *= count);
            }
            let dtype = self.type_for(entry)?;
            let stored = all.entry(target.clone()).or_insert(Stored {
                dtype,
                shape: shape.clone(),
                parts: Vec::new(),
            });
            let is_free =
                |region: &Region| stored.parts.iter().all(|part| part.2.overlap(region).is_none());
            let region = source
                .within(&shape)
                .filter(|it| (stored.dtype, &stored.shape) == (dtype, &shape) && is_free(it));
            let problem = || {
                misfit(format_args!(
                    "`{name}` is {:?}, and does not fit or has no room in {source:?}",
                    entry.shape
                ))
            };
            stored.parts.push((name.to_owned(), is_transposed, region.ok_or_else(problem)?));
        }
        let has_gap = |it: &Stored| {
            it.parts.iter().map(|part| part.2.len()).sum::<usize>() < it.shape.iter().product()
        };
        match all.iter().find(|(_, stored)| has_gap(stored)) {
            Some((name, _)) => Err(misfit(format_args!("no parameter fills a part of `{name}`"))),
            None if all.is_empty() => {
                Err(misfit("every parameter is skipped, so there is nothing to export"))
            }
            None => Ok(all),
        }
    }

    fn type_for(&self, entry: &Entry) -> CommResult<Dtype> {
        let Some(dtype) = self.float_type.filter(|_| type_in_burn(entry.dtype).is_float()) else {
            return Ok(entry.dtype);
        };
        stored_type(dtype)
            .filter(|_| dtype.is_float())
            .ok_or_else(|| misfit(format_args!("{} is no type of floats", dtype_name(dtype))))
    }

    fn assemble(
        &self,
        stored: &Stored,
        mut change: impl FnMut(&str, TensorData) -> CommResult<TensorData>,
    ) -> CommResult<Vec<u8>> {
        let (size, mut whole) = (value_size(stored.dtype), vec![0; stored.bytes()]);
        for (name, is_transposed, region) in stored.parts.iter().filter(|part| part.2.len() > 0) {
            let old = self.read(name)?;
            let (shape, new) = (old.shape().clone(), change(name, old)?);
            if *new.shape() != shape {
                return Err(misfit(format_args!(
                    "`{name}` is {shape:?}, and was changed to {:?}",
                    new.shape()
                )));
            }
            let values = new.convert_dtype(type_in_burn(stored.dtype));
            let flipped = is_transposed.then(|| transposed(values.as_bytes(), shape[1], size));
            copy(
                (region, flipped.as_deref().unwrap_or(values.as_bytes())),
                (&Region::all(&stored.shape), &mut whole),
                size,
            );
        }
        Ok(whole)
    }
}

impl Stored {
    fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * value_size(self.dtype)
    }
}

fn type_in_burn(dtype: Dtype) -> DType {
    burn_type(dtype).expect("a manifest has only Burn's types")
}

impl std::fmt::Debug for Export {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Export").field("checkpoint", &self.folder.0).finish_non_exhaustive()
    }
}
