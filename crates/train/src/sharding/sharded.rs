use burn::Tensor;
use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    Param,
};
use burn::tensor::Device;
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;

use super::shards::{Block, Layout};
use super::{Inputs, current_shard, recompute, session};
use crate::parameters::find_statistics;
use crate::placement::{Region, cut, filled, shape_of};

/// A block of a model, of whose weights each rank keeps only its rows (FSDP).
///
/// The weights are gathered for each use and freed after it. Backward gathers them again and
/// repeats the block's forward, so its activations are not kept either. A
/// [`Trainer`](crate::Trainer) then also divides the block's gradients and optimizer state.
/// Parameters have the names that they would have without the wrapper.
///
/// ```
/// # use burn::{nn::{Linear, LinearConfig}, prelude::*};
/// # use burnring_core::CommResult;
/// # use burnring_group::ProcessGroup;
/// # use burnring_train::sharding::Sharded;
/// #[derive(Module, Debug)]
/// struct Stack {
///     layers: Vec<Sharded<Linear>>,
/// }
///
/// impl Stack {
///     fn new(group: &ProcessGroup, device: &Device) -> CommResult<Self> {
///         let layer = |_| Sharded::new(group, LinearConfig::new(8, 8).init(device));
///         Ok(Self { layers: (0..4).map(layer).collect::<CommResult<_>>()? })
///     }
///
///     fn forward(&self, mut hidden: Tensor<2>) -> CommResult<Tensor<2>> {
///         for layer in &self.layers {
///             hidden = layer.forward(hidden, |layer, hidden| layer.forward(hidden).tanh())?;
///         }
///         Ok(hidden)
///     }
/// }
/// ```
#[derive(Clone, Debug)]
#[doc(alias = "fsdp", alias = "zero3", alias = "fully_shard")]
pub struct Sharded<M> {
    /// Its floats are this rank's rows.
    module: M,
    layout: Layout,
}

impl<M: Module> Sharded<M> {
    /// Keeps this rank's rows of each weight of `block`. `group` has the ranks whose gradients are
    /// averaged. It involves no other rank.
    ///
    /// Burn initialises weights when they are first used. Such a weight is cut only then, so the
    /// whole model never exists on a rank. Each rank cuts its own values: seed all alike, or load the
    /// weights on all. Running statistics and quantized, integer and boolean parameters stay whole.
    ///
    /// # Errors
    ///
    /// If `block` contains a sharded block.
    pub fn new(group: &ProcessGroup, block: M) -> CommResult<Self> {
        let mut stand_ins = StandIns { is_nested: false };
        let is_statistic = find_statistics(&block.clone().map(&mut stand_ins));
        if stand_ins.is_nested {
            let message = "a sharded block cannot contain another. Shard them side by side";
            return Err(CommError::new(ErrorKind::InvalidCall, message));
        }
        let mut cutter = Cutter { group, is_statistic, regions: Vec::new() };
        let module = block.map(&mut cutter);
        Ok(Self { module, layout: Layout::new(group.clone(), cutter.regions.into()) })
    }

    /// Returns what `run` makes of the whole block and `inputs`.
    ///
    /// In training `run` is called again during backward, with the same random numbers, and must
    /// then compute the same, so no other thread may draw from the device's generator. Every tensor that needs a gradient must be among `inputs`. Others, such
    /// as a mask, may also be moved into `run`.
    ///
    /// In a trainer's `step` and [`evaluate`](crate::Trainer::evaluate), each rank may call the
    /// model's blocks as it likes, unless ranks share a batch or communicate between blocks. Those,
    /// and elsewhere all ranks, must make the same calls.
    ///
    /// # Errors
    ///
    /// If communication fails, if `run` uses a tracked tensor that is not among `inputs`, or if the
    /// block would get gradients outside a step: evaluate with the model's `valid()` copy.
    pub fn forward<I: Inputs, const D: usize>(
        &self,
        inputs: I,
        run: impl Fn(&M, I) -> Tensor<D> + Send + 'static,
    ) -> CommResult<Tensor<D>>
    where
        M: 'static,
    {
        self.try_forward(inputs, move |block, inputs| Ok(run(block, inputs)))
    }

    /// [`forward`](Self::forward) for a block that can fail, such as a tensor-parallel one.
    pub fn try_forward<I: Inputs, const D: usize>(
        &self,
        inputs: I,
        run: impl Fn(&M, I) -> CommResult<Tensor<D>> + Send + 'static,
    ) -> CommResult<Tensor<D>>
    where
        M: 'static,
    {
        match Block::all_in(self).pop() {
            Some(block) => recompute::forward(&self.module, &block, inputs, run),
            None => run(&self.module, inputs),
        }
    }

    /// Returns the whole block on every rank, as a plain module. Every rank must call it.
    pub fn gather(&self) -> CommResult<M> {
        let weights = Block::all_in(self).pop().map(|block| session::gather(&block)).transpose()?;
        Ok(recompute::filled(self.module.clone(), &self.layout, weights.unwrap_or_default(), true))
    }
}

impl<M: Module> Module for Sharded<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.module.visit(&mut self.layout.announcing(visitor));
    }

    fn map<T: ModuleMapper>(self, mapper: &mut T) -> Self {
        let module = self.module.map(&mut self.layout.announcing(mapper));
        Self { module, layout: self.layout.restamped() }
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.module.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self { module: self.module.fork(device), layout: self.layout.restamped() }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { module: self.module.to_device(device), layout: self.layout.restamped() }
    }

    fn train(self) -> Self {
        Self { module: self.module.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { module: self.module.valid(), layout: self.layout.clone() }
    }

    /// Does nothing, since an adapter cannot be merged row by row. Gather the block first.
    fn materialize(self) -> Self {
        self
    }
}

impl<M> ModuleDisplayDefault for Sharded<M> {
    fn content(&self, content: Content) -> Option<Content> {
        let (name, ranks) = (std::any::type_name::<M>(), self.layout.group.world_size());
        content.add_formatted(&format!("Sharded {{block: {name}, ranks: {ranks}}}")).optional()
    }
}

impl<M> ModuleDisplay for Sharded<M> {}

/// Gives lazy parameters one value each, so that looking at the block does not initialise them.
struct StandIns {
    is_nested: bool,
}

impl ModuleMapper for StandIns {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.is_nested |= current_shard().is_some();
        if param.is_initialized() {
            return param;
        }
        let value = Tensor::zeros([1; D], &param.lazy_device());
        filled(param, value)
    }
}

struct Cutter<'a> {
    group: &'a ProcessGroup,
    is_statistic: Vec<bool>,
    regions: Vec<Option<Region>>,
}

impl ModuleMapper for Cutter<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let is_quantized = param.is_initialized() && !param.dtype().is_float();
        if is_quantized || self.is_statistic[self.regions.len()] {
            self.regions.push(None);
            return param;
        }
        let whole = Region::all(&shape_of(&param));
        let region = whole.split(0, self.group.rank(), self.group.world_size());
        let shard = cut(param, &region);
        self.regions.push(Some(region));
        shard
    }
}
