//! Fills a rank's part of a model from ordinary safetensors files.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::Module;
use burn::tensor::TensorData;
use burnring_core::CommResult;

use super::fields::{Field, fill};
use super::runs::transposed;
use super::tensor_file::{TensorFile, burn_type, value_size};
use super::{misfit, unreadable, unusable};
use crate::placement::Region;

/// Weights in safetensors files, of which each rank reads only the bytes that it holds.
///
/// Load a model before anything uses it. Burn initialises parameters on first use, so a rank then
/// never holds more than its share. No other rank is involved.
///
/// ```no_run
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burnring_train::checkpoint::{Pretrained, Source};
/// # let model = LinearConfig::new(768, 768).init(&Device::default());
/// let weights = Pretrained::open("distilgpt2")?;
/// let key = weights.load_with(model, |name| {
///     let fused = Source::named(format!("transformer.h.0.attn.c_attn.{name}"));
///     fused.part(if name == "weight" { 1 } else { 0 }, 1, 3)
/// })?;
/// # Ok::<(), burnring_core::CommError>(())
/// ```
#[derive(Debug)]
pub struct Pretrained {
    files: Vec<TensorFile>,
    bytes_read: AtomicU64,
}

/// Where a parameter lies in [`Pretrained`] weights.
#[derive(Clone, Debug)]
pub struct Source {
    name: Option<String>,
    /// A dimension, an index and a count.
    parts: Vec<[usize; 3]>,
    is_transposed: bool,
}

impl Pretrained {
    /// Reads the header of a file, or of every `*.safetensors` in a folder.
    ///
    /// # Errors
    ///
    /// If there is no such file, or one is damaged or cut short.
    pub fn open(path: impl AsRef<Path>) -> CommResult<Self> {
        let path = path.as_ref();
        let mut paths = vec![path.to_owned()];
        if path.is_dir() {
            let entries = path.read_dir().and_then(|all| all.map(|one| Ok(one?.path())).collect());
            paths = entries.map_err(|error| unreadable(path, error))?;
            paths.retain(|path| path.extension().is_some_and(|it| it == "safetensors"));
            paths.sort();
        }
        if paths.is_empty() {
            return Err(unusable(path, "holds no safetensors file"));
        }
        let files = paths.iter().map(|path| TensorFile::open(path)).collect::<CommResult<_>>()?;
        Ok(Self { files, bytes_read: AtomicU64::new(0) })
    }

    /// Fills `model` from the tensors that have its parameters' names, as Burn's store and
    /// [`export`](super::export) write them.
    ///
    /// # Errors
    ///
    /// As [`load_with`](Self::load_with).
    pub fn load<M: Module>(&self, model: M) -> CommResult<M> {
        self.load_with(model, |name| Source::named(name))
    }

    /// Fills `model`, where `source_of` says for each parameter's name where it lies. Values are
    /// converted to the parameter's type. Tensors that no parameter asks for are ignored.
    ///
    /// # Errors
    ///
    /// If a parameter's tensor is missing, is in two files, or has another shape or kind.
    pub fn load_with<M: Module>(
        &self,
        model: M,
        mut source_of: impl FnMut(&str) -> Source,
    ) -> CommResult<M> {
        let mut outcome = Ok(());
        let model = fill(model, |field| {
            outcome.as_ref().ok()?;
            self.read(field, &source_of(&field.name)).unwrap_or_else(|error| {
                outcome = Err(error.context(format_args!("cannot load `{}`", field.name)));
                None
            })
        });
        outcome.map(|()| model)
    }

    /// Whether any of the files has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.files.iter().any(|file| file.info(name).is_some())
    }

    /// How many bytes of tensors have been read so far.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    fn read(&self, field: &Field, source: &Source) -> CommResult<Option<TensorData>> {
        let Some(name) = &source.name else { return Ok(None) };
        let mut found = self.files.iter().filter_map(|file| Some((file, file.info(name)?)));
        let (file, info) =
            found.next().ok_or_else(|| misfit(format_args!("no file has a tensor `{name}`")))?;
        if let Some((other, _)) = found.next() {
            let (first, second) = (file.path.display(), other.path.display());
            return Err(misfit(format_args!("both {first} and {second} have `{name}`")));
        }
        let dtype = burn_type(info.dtype).ok_or_else(|| {
            misfit(format_args!("`{name}` is {}, which Burn does not have", info.dtype))
        })?;

        let parameter = source.within(&info.shape).ok_or_else(|| {
            misfit(format_args!("`{name}` is {:?}, which {source:?} does not fit", info.shape))
        })?;
        let is_transposed = source.is_transposed != field.is_stored_transposed;
        let mut wanted = field.region.clone();
        if is_transposed {
            for dims in [&mut wanted.whole, &mut wanted.start, &mut wanted.shape] {
                dims.reverse();
            }
        }
        if wanted.whole != parameter.shape {
            let (needed, path) = (&wanted.whole, file.path.display());
            return Err(misfit(format_args!(
                "the model needs {needed:?}, but `{name}` in {path} gives {:?}",
                parameter.shape
            )));
        }

        let mut bytes = file.read(info, &wanted.inside(&parameter))?;
        self.bytes_read.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        if is_transposed {
            bytes = transposed(&bytes, wanted.shape[1], value_size(info.dtype));
        }
        field.values(bytes, dtype).map(Some)
    }
}

impl Source {
    /// The tensor of this name.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::skip() }
    }

    /// Nowhere: the parameter keeps its initial value, as a new head does in fine-tuning.
    pub fn skip() -> Self {
        Self { name: None, parts: Vec::new(), is_transposed: false }
    }

    /// Part `index` of `count` equal ones along the stored tensor's `dim`, such as the keys of a
    /// fused query, key and value.
    #[must_use]
    pub fn part(mut self, dim: usize, index: usize, count: usize) -> Self {
        self.parts.push([dim, index, count]);
        self
    }

    /// The file has the transpose of the matrix that Burn would store, as for PyTorch's `Linear`.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The whole parameter's region in a stored tensor of this `shape`.
    fn within(&self, shape: &[usize]) -> Option<Region> {
        let all = (!self.is_transposed || shape.len() == 2).then(|| Region::all(shape))?;
        self.parts.iter().try_fold(all, |region, &[dim, index, count]| {
            let fits = index < count && region.shape.get(dim)?.is_multiple_of(count);
            fits.then(|| region.split(dim, index, count))
        })
    }
}
