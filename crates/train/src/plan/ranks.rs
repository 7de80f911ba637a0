//! The groups that a plan makes of a job's ranks.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use burn::module::{Module, ModuleVisitor};
use burn::tensor::Device;
use burnring_core::{CommResult, ReduceOp};
use burnring_group::{Mesh, ProcessGroup};

use super::config::{Axis, PlanConfig};
use crate::groups::along;
use crate::parallel::invalid;
use crate::pipeline::Interleaved;
use crate::sharding::Zero;

/// More leave the stages idle for less of a step, and make each pass less efficient.
const MICRO_BATCHES_PER_STAGE: usize = 4;

/// This rank's place in a [`PlanConfig`], which makes its share of the model's layers and blocks. See
/// [the module](super) for an example. Clones are cheap, and a model may keep one in a `#[module(skip)]` field.
#[derive(Clone)]
pub struct Plan(Arc<Ranks>);

struct Ranks {
    config: PlanConfig,
    sizes: [usize; 6],
    group: ProcessGroup,
    /// Data parallelism alone has none, so that it may be elastic.
    mesh: Option<Mesh>,
    data: ProcessGroup,
    averaging: ProcessGroup,
    pipeline: Option<Interleaved>,
    is_rebuilt: bool,
    /// By axis, whether the model has a part that it divides.
    is_used: [AtomicBool; 6],
    has_taken_own_tokens: AtomicBool,
    has_trainer: AtomicBool,
}

impl PlanConfig {
    /// Divides the ranks of `group`, of which this one computes on `device`. Every rank must call it.
    ///
    /// # Errors
    ///
    /// If the plan's numbers of ranks do not fit the group's. Also in an elastic job for any plan but `data`, since
    /// its groups would not last. Use [`Trainer::build`](crate::Trainer::build) there.
    #[track_caller]
    pub fn init(&self, group: &ProcessGroup, device: &Device) -> CommResult<Plan> {
        let _line = crate::user_line::here().enter();
        if group.min_ranks().is_some() && !self.fits_any_ranks() {
            return Err(invalid(format_args!(
                "the plan \"{self}\" must be made anew when ranks come or go. Use `Trainer::build`, or run \
                 without --min-ranks"
            )));
        }
        self.divide(group, device, false)
    }

    /// [`init`](Self::init) for a trainer, which says whether the model [is rebuilt](Plan::is_rebuilt).
    pub(crate) fn divide(
        &self,
        group: &ProcessGroup,
        device: &Device,
        is_rebuilt: bool,
    ) -> CommResult<Plan> {
        let sizes = self.sizes(group.world_size())?;
        let axes = Vec::from_iter(Axis::ALL.into_iter().zip(sizes).filter(|(_, size)| *size > 1));
        let named = Vec::from_iter(axes.iter().map(|(axis, size)| (axis.name_in_mesh(), *size)));
        let mesh = axes
            .iter()
            .any(|(axis, _)| *axis != Axis::Data)
            .then(|| group.mesh(&named))
            .transpose()?;
        let along = |names: &[&str]| {
            mesh.as_ref().map_or(Ok(group.clone()), |mesh| along(mesh, group, names))
        };
        let (data, averaging) =
            (along(&["data", "shard"])?, along(&["data", "shard", "sequence"])?);
        let stages = mesh.as_ref().and_then(|mesh| mesh.group("pipeline").ok());
        let pipeline =
            stages.map(|it| Interleaved::new(it, device, self.chunks.unwrap_or(1))).transpose()?;
        let (config, group) = (self.clone(), group.clone());
        let (is_used, has_taken_own_tokens, has_trainer) = Default::default();
        Ok(Plan(Arc::new(Ranks {
            config,
            sizes,
            group,
            mesh,
            data,
            averaging,
            pipeline,
            is_rebuilt,
            is_used,
            has_taken_own_tokens,
            has_trainer,
        })))
    }
}

impl Plan {
    /// The ranks that have different samples, of which this is one. Give it to a sampler's `evaluation`.
    /// In an elastic job, use the trainer's [`group`](crate::Trainer::group) instead.
    pub fn data_group(&self) -> &ProcessGroup {
        &self.0.data
    }

    /// The ranks that have different samples or tokens, of which this is one. Add up scores over it.
    pub fn averaging_group(&self) -> &ProcessGroup {
        &self.0.averaging
    }

    /// The mesh, with an axis for each entry that has several ranks, unless that is only `data`.
    pub fn mesh(&self) -> Option<&Mesh> {
        self.0.mesh.as_ref()
    }

    /// Whether every rank holds the whole model.
    pub fn is_replicated(&self) -> bool {
        [Axis::Fsdp, Axis::Tensor, Axis::Pipeline].iter().all(|&it| self.size(it) == 1)
    }

    /// Whether the [trainer](crate::Trainer::build) has made this plan for a run that is under way. It then replaces
    /// all values of the model, so there is no need to load any.
    pub fn is_rebuilt(&self) -> bool {
        self.0.is_rebuilt
    }

    /// All ranks of the plan.
    pub fn group(&self) -> &ProcessGroup {
        &self.0.group
    }

    pub(crate) fn zero(&self) -> Option<Zero> {
        (self.size(Axis::Zero) > 1).then_some(Zero::Gradients)
    }

    /// Whether weights are divided by rows.
    pub(crate) fn is_sharded(&self) -> bool {
        self.size(Axis::Fsdp) > 1
    }

    pub(crate) fn pipeline(&self) -> Option<&Interleaved> {
        self.0.pipeline.as_ref()
    }

    pub(crate) fn micro_batches(&self) -> usize {
        let default = self.pipeline().map_or(1, |it| MICRO_BATCHES_PER_STAGE * it.stages.stages());
        self.0.config.micro_batches.unwrap_or(default)
    }

    /// Refuses a strategy that would silently do nothing, or the wrong thing.
    pub(crate) fn begin_training(&self, model: &impl Module) -> CommResult<()> {
        self.0.has_trainer.store(true, Ordering::Relaxed);
        let needs = [
            (Axis::Fsdp, "`block` or `blocks`"),
            (Axis::Tensor, "`columns`, `rows`, `attention` or `embedding`"),
            (Axis::Ring, "`attention` or `attention_core`"),
            (Axis::Pipeline, "`blocks`"),
        ];
        let is_idle = |axis: Axis| {
            self.size(axis) > 1 && !self.0.is_used[axis as usize].load(Ordering::Relaxed)
        };
        // Any stage may be left with no layer, and so only the whole mesh can tell.
        let mut idle = Vec::from_iter(needs.iter().map(|(axis, _)| u8::from(is_idle(*axis))));
        idle.push(u8::from(self.size(Axis::Ring) == 1 || !has_burns_rotary(model)));
        let mut idle = self
            .mesh()
            .map_or(Ok(idle.clone()), |it| it.whole().all_reduce(idle, ReduceOp::Min))?;
        if idle.pop() == Some(0) {
            return Err(invalid(
                "under `ring` Burn's `RotaryEncoding` has the wrong positions. Pass it through `Plan::rotary`",
            ));
        }
        needs.iter().zip(idle).find(|(_, is_idle)| *is_idle > 0).map_or(
            Ok(()),
            |((axis, makers), _)| {
                Err(invalid(format_args!(
                    "the plan has `{}`, but the model has nothing from its {makers}",
                    axis.name()
                )))
            },
        )
    }

    pub(crate) fn config(&self) -> &PlanConfig {
        &self.0.config
    }

    /// The ranks along `axis`, if there are several.
    pub(super) fn along(&self, axis: Axis) -> Option<&ProcessGroup> {
        self.mesh().filter(|_| self.size(axis) > 1)?.group(axis.name_in_mesh()).ok()
    }

    /// Like [`along`](Self::along), for a part of the model that those ranks divide.
    pub(super) fn dividing(&self, axis: Axis) -> Option<&ProcessGroup> {
        self.0.is_used[axis as usize].store(true, Ordering::Relaxed);
        self.along(axis)
    }

    pub(super) fn note_own_tokens(&self) {
        self.0.has_taken_own_tokens.store(true, Ordering::Relaxed);
    }

    /// Refuses a ring whose ranks would attend to tokens that are not those of one sequence.
    pub(super) fn check_ring(&self, is_training: bool) -> CommResult<()> {
        // A later stage gets its tokens from the one before.
        let is_later_stage = self.pipeline().is_some_and(|it| !it.is_first());
        if !is_later_stage && !self.0.has_taken_own_tokens.load(Ordering::Relaxed) {
            return Err(invalid(
                "under `ring` a rank must have only its `Plan::own_tokens`, which was never called",
            ));
        } else if is_training && !self.0.has_trainer.load(Ordering::Relaxed) {
            return Err(invalid(
                "under `ring` the ranks need the same batch. Make the trainer with `Trainer::with_plan`",
            ));
        }
        Ok(())
    }

    fn size(&self, axis: Axis) -> usize {
        self.0.sizes[axis as usize]
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan({})", self.0.config)
    }
}

/// Whether `model` has Burn's own `RotaryEncoding`, which takes a rank's tokens to be those at 0, 1, 2 and so on.
fn has_burns_rotary(model: &impl Module) -> bool {
    struct Find(bool);

    impl ModuleVisitor for Find {
        fn enter_module(&mut self, _name: &str, container_type: &str) {
            self.0 |= container_type == "Struct:RotaryEncoding";
        }
    }

    let mut found = Find(false);
    model.visit(&mut found);
    found.0
}
