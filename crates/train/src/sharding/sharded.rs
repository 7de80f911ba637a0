use std::panic::Location;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use super::adapters::is_lora;
use super::cuts::{cut_adapters, cut_block, float_ids};
use super::shards::{Block, Layout};
use super::{Inputs, gathered, recompute, session};

/// A block of a model, of whose weights each rank keeps only its rows (FSDP).
///
/// The weights are gathered for each use and freed after it. Backward gathers them again and
/// repeats the block's forward, so its activations are not kept either. A
/// [`Trainer`](crate::Trainer) then also divides the block's gradients and optimizer state.
/// Parameters have the names that they would have without the wrapper, and `num_params` counts the
/// whole block. Burn's records would hold only this rank's rows, so `save_file` panics: save
/// [checkpoints](crate::checkpoint), or what [`gather`](Self::gather) returns.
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
///
/// # Communication
///
/// A block's weights travel as one flat buffer, and so do its gradients. From the second step on,
/// the next block is gathered while the current one runs.
///
/// Ranks may differ in their branches and their numbers of batches. A rank that does not need a
/// block still sends its rows to those that do. Ranks repeat the last step's order of blocks
/// without asking each other. After a step that differed, they agree on each block again until two
/// steps are alike.
///
/// Outside [`evaluate`](crate::Trainer::evaluate), a `valid()` copy of the model works with no
/// prefetching, as long as all ranks make the same calls.
///
/// # What a block may hold
///
/// | | |
/// |---|---|
/// | Initial weights | Any seeds give valid weights, and one seed on all ranks gives those of one process |
/// | Dropout | The block seeds the device before both of its runs, so that they draw the same numbers. The block must be on one device, from whose generator no other thread, such as a loader's, may draw |
/// | BatchNorm | Running statistics stay whole, are updated once, and are averaged as always |
/// | Tied weights | Use one block twice, or put clones of a `Param` in two blocks. A tie between a block and the rest of the model is refused |
/// | Frozen weights | They are sharded too |
/// | LoRA | Call `apply_lora` before or after wrapping. The adapters are sharded too. To merge them, gather the block and then call `materialize` |
/// | Quantization, QLoRA and other adapters | They need whole weights, so apply them before wrapping |
/// | Weights that the loss does not use | They get no gradient, so weight decay and momentum leave them alone. This includes weights that feed only an unused block |
///
/// # A frozen block outside the trainer
///
/// A critic, a teacher or a reward model can be sharded without being a part of the trainer's
/// model. Call `no_grad()` or `freeze()` on it, and gradients pass through it to its inputs, in a
/// step or in a `backward` of your own. All ranks must then make the same calls. If ranks may
/// differ in their branches or their numbers of batches, make the frozen block a field of the
/// trainer's model.
///
/// # A backward pass within the loss
///
/// The loss may run a backward pass of its own, as adversarial training does to find the gradient
/// of an input. That pass adds nothing to the step, and has no gradients for sharded weights. If
/// the loss also uses collectives or a frozen block outside the trainer, run that pass and its
/// forward in [`differentiate`](crate::parallel::differentiate()). A plain `backward` there is an
/// error unless it depends on every such call made so far.
#[derive(Clone, Debug)]
#[doc(alias = "fsdp", alias = "zero3", alias = "fully_shard")]
pub struct Sharded<M> {
    /// Its floats are this rank's rows.
    module: M,
    layout: Layout,
    recomputes: bool,
}

impl<M: Module> Sharded<M> {
    /// Keeps this rank's rows of each weight of `block`. `group` has the ranks whose gradients are
    /// averaged, or a mesh's `"shard"` axis. It involves no other rank.
    ///
    /// Burn initialises weights when they are first used. Such a weight is cut only then, so the
    /// whole model never exists on a rank. Each rank cuts its own values, so weights that are loaded
    /// or drawn already must be the same on all. A trainer and the block's first use check that.
    /// Running statistics and quantized, integer and boolean parameters stay whole.
    ///
    /// # Errors
    ///
    /// If `block` contains a sharded block.
    #[track_caller]
    pub fn new(group: &ProcessGroup, block: M) -> CommResult<Self> {
        let _line = crate::user_line::here().enter();
        let (module, cuts) =
            cut_block(group, block).map_err(recompute::at("sharded", Location::caller()))?;
        Ok(Self { module, layout: Layout::new(group.clone(), cuts), recomputes: true })
    }

    /// Says whether backward gathers the weights again and repeats forward, as it does by default.
    ///
    /// Without that a step has one forward pass and one gather less. The price is that the block's whole
    /// weights and its activations stay from forward until backward, since Burn's graph holds them. It must be
    /// the same on all ranks.
    #[must_use]
    #[doc(alias = "reshard_after_forward")]
    pub fn recompute(self, is_on: bool) -> Self {
        Self { recomputes: is_on, ..self }
    }

    /// Returns what `run` makes of the whole block and `inputs`: a tensor, or several.
    ///
    /// In training `run` is [called again](Self::recompute) during backward, with the same random numbers, and must
    /// then compute the same, so no other thread may draw from the device's generator. Every tensor
    /// that needs a gradient must be among `inputs`. Others, such as a mask, may also be moved into
    /// `run`.
    ///
    /// To check the second run, up to 1,024 values from all over each output are compared. Backward
    /// fails if they change by more than 1/1,024 of their size, or 1/64 in half floats and on a
    /// GPU. The loss need not use all outputs.
    ///
    /// In a trainer's `step` and [`evaluate`](crate::Trainer::evaluate), each rank may call the
    /// model's blocks as it likes, unless ranks share a batch or communicate between blocks. Those,
    /// and for any other block all ranks, must make the same calls.
    ///
    /// The weights get gradients only from the backward pass of their own trainer. The inputs get
    /// them from any, so a frozen block needs no trainer.
    ///
    /// # Errors
    ///
    /// If communication fails, if `run` uses a tracked tensor that is not among `inputs`, or if the
    /// block requires gradients and is not in its trainer's step.
    #[track_caller]
    pub fn forward<I: Inputs, O: Inputs>(
        &self,
        inputs: I,
        run: impl Fn(&M, I) -> O + Send + 'static,
    ) -> CommResult<O>
    where
        M: 'static,
    {
        let _line = crate::user_line::here().enter();
        self.try_forward(inputs, move |block, inputs| Ok(run(block, inputs)))
    }

    /// [`forward`](Self::forward) for a block that can fail, such as a tensor-parallel one.
    #[track_caller]
    pub fn try_forward<I: Inputs, O: Inputs>(
        &self,
        inputs: I,
        run: impl Fn(&M, I) -> CommResult<O> + Send + 'static,
    ) -> CommResult<O>
    where
        M: 'static,
    {
        let _line = crate::user_line::here().enter();
        let at_caller = recompute::at("sharded", Location::caller());
        match self.block().map_err(at_caller)? {
            Some(block) if self.recomputes => {
                recompute::forward(&self.module, block, inputs, run).map_err(at_caller)
            }
            Some(block) => gathered::forward(&self.module, &block, inputs, run).map_err(at_caller),
            None => run(&self.module, inputs),
        }
    }

    /// Returns the whole block on every rank, as a plain module. Every rank must call it.
    #[track_caller]
    pub fn gather(&self) -> CommResult<M> {
        let _line = crate::user_line::here().enter();
        let at_caller = recompute::at("sharded", Location::caller());
        let weights = match self.block().map_err(at_caller)? {
            Some(block) => session::gather(&block, false).map_err(at_caller)?,
            None => Vec::new(),
        };
        self.layout.group.synchronize().map_err(at_caller)?;
        Ok(gathered::filled(self.module.clone(), &self.layout, weights, true))
    }

    /// The shards, if there are any.
    fn block(&self) -> CommResult<Option<Block>> {
        self.layout.check().map(|()| Block::all_in(self).pop())
    }
}

impl<M: Module> Module for Sharded<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        self.module.visit(&mut self.layout.announcing(visitor));
    }

    fn map<T: ModuleMapper>(self, mapper: &mut T) -> Self {
        let earlier = is_lora::<T>().then(|| float_ids(&self.module));
        let mut announcing = self.layout.announcing(mapper);
        let mut module = self.module.map(&mut announcing);
        let mut layout = announcing.layout.restamped();
        if let Some(ids) = earlier {
            (module, layout.cuts) = cut_adapters(&layout.group, (ids, &layout.cuts), module);
        }
        Self { module, layout, recomputes: self.recomputes }
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.module.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self { module: self.module.fork(device), layout: self.layout.restamped(), ..self }
    }

    fn to_device(self, device: &Device) -> Self {
        Self { module: self.module.to_device(device), layout: self.layout.restamped(), ..self }
    }

    fn train(self) -> Self {
        Self { module: self.module.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { module: self.module.valid(), layout: self.layout.clone(), ..*self }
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
