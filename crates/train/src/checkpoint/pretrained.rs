//! Fills a rank's part of a model from ordinary safetensors files.

mod files;
mod source;
mod ties;

use std::collections::{HashMap, HashSet};
use std::panic::Location;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::{Module, Param};
use burn::tensor::{Bool, Int, Tensor, TensorData};
use burnring_core::{CommError, CommResult};
use burnring_group::ProcessGroup;

use crate::names::NamedVisitor;
use crate::outcome::agreed;
use crate::placement::{Holding, Region, note_loaded};
use crate::state_dict::fields::{Field, fill};
use crate::state_dict::misfit;
use crate::state_dict::runs::transposed;
use crate::state_dict::tensor_file::{burn_type, value_size};
use files::Files;
pub use source::Source;
use ties::Ties;

/// How many unused tensors an error lists.
const LISTED: usize = 5;

/// Weights in safetensors files, of which each rank reads only the bytes that it holds.
///
/// Load a model before anything uses it. Burn initialises parameters on first use, so a rank then
/// never holds more than its share. Every rank must load its own.
///
/// ```no_run
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burnring_train::checkpoint::{Pretrained, Source};
/// # let model = LinearConfig::new(768, 768).init(&Device::default());
/// // One layer leaves nearly all of the file unused.
/// let weights = Pretrained::open("distilgpt2")?.ignoring(|_| true);
/// let key = weights.load_with(model, |name| {
///     let fused = Source::named(format!("transformer.h.0.attn.c_attn.{name}"));
///     fused.part(if name == "weight" { 1 } else { 0 }, 1, 3)
/// })?;
/// # Ok::<(), burnring_core::CommError>(())
/// ```
///
/// If only some ranks have loaded a sharded or split weight, the trainer refuses to start. A layer
/// that you split yourself needs only to hold its weights in [`Piece`](crate::parallel::Piece)s.
#[derive(Debug)]
pub struct Pretrained {
    files: Files,
    /// The tensors that need not be used.
    ignored: HashSet<String>,
    bytes_read: AtomicU64,
}

impl Pretrained {
    /// Reads the headers of a file, of the files that an index such as
    /// `model.safetensors.index.json` names, or of a folder's. If the folder has an index, that says
    /// which files count. Otherwise every `*.safetensors` does.
    ///
    /// # Errors
    ///
    /// If there is no such file, or one is damaged or cut short.
    pub fn open(path: impl AsRef<Path>) -> CommResult<Self> {
        let files = Files::open(path.as_ref())?;
        let weights = Self { files, ignored: HashSet::new(), bytes_read: AtomicU64::new(0) };
        // PyTorch's BatchNorm counts its batches, and Burn's does not.
        Ok(weights.ignoring(|name| name.rsplit('.').next() == Some("num_batches_tracked")))
    }

    /// Lets a model leave the tensors unused for whose names `is_ignored` holds, such as the head that
    /// fine-tuning replaces. A parameter that asks for one still gets it.
    ///
    /// PyTorch's `num_batches_tracked` is always ignored.
    #[must_use]
    pub fn ignoring(mut self, mut is_ignored: impl FnMut(&str) -> bool) -> Self {
        self.ignored.extend(self.files.names().filter(|name| is_ignored(name)).map(str::to_owned));
        self
    }

    /// Fills `model` from the tensors that have its parameters' names, as Burn's store and
    /// [`export`](super::export) write them.
    ///
    /// # Errors
    ///
    /// As [`load_with`](Self::load_with).
    #[track_caller]
    pub fn load<M: Module>(&self, model: M) -> CommResult<M> {
        self.load_with(model, |name| Source::named(name))
    }

    /// Fills `model`, where `source_of` says for each parameter's name where it lies. Values are
    /// converted to the parameter's type, and a scalar fills a parameter that has one value.
    ///
    /// Fields that hold clones of one parameter stay tied, provided that all or none of them are
    /// frozen. It is enough that one of them is in the files: the others get its values, even if they
    /// are skipped.
    ///
    /// # Errors
    ///
    /// If a parameter's tensor is missing, is in two files, or has another shape or kind. If tied
    /// fields would get different values. If the model leaves a tensor or a part of one unused that
    /// is not [ignored](Self::ignoring).
    #[track_caller]
    pub fn load_with<M: Module>(
        &self,
        model: M,
        source_of: impl FnMut(&str) -> Source,
    ) -> CommResult<M> {
        let loaded = self.fill(model, source_of);
        loaded.and_then(|(model, used)| self.check_used(used).map(|()| model)).map_err(at_caller())
    }

    /// [`load_with`](Self::load_with) for a model whose layers are spread over the ranks of `stages`,
    /// as in a pipeline. A tensor is unused only if none of them uses it. All must call it, and all
    /// get the error of any.
    #[track_caller]
    pub fn load_stage<M: Module>(
        &self,
        stages: &ProcessGroup,
        stage: M,
        source_of: impl FnMut(&str) -> Source,
    ) -> CommResult<M> {
        let _line = crate::user_line::here().enter();
        let (stage, used) = agreed(stages, self.fill(stage, source_of)).map_err(at_caller())?;
        let used = stages.all_gather_object(&used)?.concat();
        agreed(stages, self.check_used(used)).map(|()| stage).map_err(at_caller())
    }

    /// Whether any of the files has a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.files.contains(name)
    }

    /// How many bytes of tensors have been read so far.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// Also returns where each whole parameter lies in the stored tensors.
    fn fill<M: Module>(
        &self,
        model: M,
        mut source_of: impl FnMut(&str) -> Source,
    ) -> CommResult<(M, Vec<Holding>)> {
        let is_stored = |it: &Source| it.name.as_ref().is_some_and(|name| self.contains(name));
        let names = Names::default().walk(&model).0.into_iter();
        let mut sources = HashMap::from_iter(names.map(|name| (name.clone(), source_of(&name))));
        let mut ties = Ties::share_sources(&model, &mut sources, is_stored)?;
        let (mut used, mut outcome) = (Vec::new(), Ok(()));
        let mut load = |field: &Field| {
            let source = sources.remove(&field.name).unwrap_or_else(|| source_of(&field.name));
            let Some(name) = &source.name else { return Ok(None) };
            let (values, region) = self.read(field, name, &source)?;
            ties.check(field, &values)?;
            used.push(Holding { name: name.clone(), region });
            note_loaded();
            CommResult::Ok(Some(values))
        };
        let model = fill(model, |field| {
            outcome.as_ref().ok()?;
            load(field).unwrap_or_else(|error| {
                outcome = Err(error.context(format_args!("cannot load `{}`", field.name)));
                None
            })
        });
        outcome.map(|()| (ties.restore(model), used))
    }

    /// A tensor that is left over means that the model lacks something, or takes it from elsewhere.
    fn check_used(&self, used: Vec<Holding>) -> CommResult<()> {
        let mut left = HashMap::new();
        for Holding { name, region } in HashSet::<_>::from_iter(used) {
            let values = left.entry(name).or_insert(region.whole.iter().product::<usize>());
            *values = values.saturating_sub(region.len());
        }
        let names = self.files.names().filter(|name| !self.ignored.contains(*name));
        let unused = names.filter_map(|name| match left.get(name) {
            None => Some(format!("`{name}`")),
            Some(0) => None,
            Some(_) => Some(format!("a part of `{name}`")),
        });
        let mut unused = Vec::from_iter(unused);
        if unused.len() > LISTED + 1 {
            let more = unused.split_off(LISTED).len();
            unused.push(format!("and {more} more"));
        }
        match unused.is_empty() {
            true => Ok(()),
            false => Err(misfit(format_args!(
                "the model does not use {}. If that is meant, name them in `Pretrained::ignoring`. \
                 For a stage of a pipeline, call `load_stage`",
                unused.join(", ")
            ))),
        }
    }

    /// Returns the values of `field`, and the region of the whole parameter in the tensor `name`.
    fn read(&self, field: &Field, name: &str, source: &Source) -> CommResult<(TensorData, Region)> {
        let (file, info) = self.files.find(name)?;
        let dtype = burn_type(info.dtype).ok_or_else(|| {
            misfit(format_args!("`{name}` is {}, which Burn does not have", info.dtype))
        })?;

        // Burn has no tensors without a dimension.
        let is_scalar = info.shape.is_empty() && field.region.whole.iter().all(|&len| len == 1);
        let shape = if is_scalar { &field.region.whole } else { &info.shape };
        let parameter = source.within(shape).ok_or_else(|| {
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
        Ok((field.values(bytes, dtype)?, parameter))
    }
}

/// Those of all fields, which stay lazy.
#[derive(Default)]
struct Names(Vec<String>);

impl NamedVisitor for Names {
    fn float<const D: usize>(&mut self, name: String, _: &Param<Tensor<D>>) {
        self.0.push(name);
    }

    fn int<const D: usize>(&mut self, name: String, _: &Param<Tensor<D, Int>>) {
        self.0.push(name);
    }

    fn bool<const D: usize>(&mut self, name: String, _: &Param<Tensor<D, Bool>>) {
        self.0.push(name);
    }
}

/// Names the program's call in an error.
#[track_caller]
fn at_caller() -> impl FnOnce(CommError) -> CommError {
    let call = Location::caller();
    move |error| error.context(format_args!("the pretrained weights at {call}"))
}
