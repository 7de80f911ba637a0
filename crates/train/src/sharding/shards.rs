//! Tells visitors which floats are shards, and of what.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::Tensor;
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Bool, DType, Int};
use burnring_group::ProcessGroup;
use xxhash_rust::xxh3::xxh3_64;

use super::{Gathering, Rows};
use crate::parameters::bare;
use crate::placement::{Region, within};

/// How one block is cut.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub(super) group: ProcessGroup,
    /// This rank's rows of the float at each position, unless every rank has all of it.
    pub(super) regions: Arc<[Option<Region>]>,
    /// The same only in copies of the block that have the same values.
    pub(super) stamp: u64,
}

impl Layout {
    pub(super) fn new(group: ProcessGroup, regions: Arc<[Option<Region>]>) -> Self {
        static STAMPS: AtomicU64 = AtomicU64::new(0);
        Self { group, regions, stamp: STAMPS.fetch_add(1, Ordering::Relaxed) }
    }

    /// The layout for the block after its values have changed.
    pub(super) fn restamped(self) -> Self {
        Self::new(self.group, self.regions)
    }

    /// Wraps a visitor or a mapper, for one walk through the block.
    pub(super) fn announcing<'a, T>(&'a self, inner: &'a mut T) -> Announcing<'a, T> {
        Announcing { layout: self, position: 0, inner }
    }
}

/// A float that holds only this rank's rows.
#[derive(Clone)]
pub(crate) struct Shard {
    layout: Layout,
    region: Region,
    /// Whether the block has no shard before it.
    is_first: bool,
}

impl Shard {
    /// The shape that it has when gathered.
    pub(crate) fn shape(&self) -> &[usize] {
        self.region.whole()
    }
}

thread_local! {
    static CURRENT: RefCell<Option<Shard>> = const { RefCell::new(None) };
}

/// The shard that is being visited or mapped, if the float is one.
pub(crate) fn current_shard() -> Option<Shard> {
    CURRENT.with_borrow(Clone::clone)
}

/// The shards of one block.
#[derive(Clone)]
pub(super) struct Block {
    pub(super) layout: Layout,
    pub(super) parts: Vec<Part>,
}

#[derive(Clone)]
pub(super) struct Part {
    pub(super) id: u64,
    pub(super) rows: Rows,
    pub(super) is_trained: bool,
    /// Absent where this rank has no rows.
    own: Option<Tensor<1>>,
}

impl Block {
    /// The blocks in `model` that have any shards, in visiting order.
    pub(super) fn all_in(model: &impl Module) -> Vec<Self> {
        let mut collector = Collector(Vec::new());
        model.visit(&mut collector);
        collector.0
    }

    pub(super) fn gather(&self, group: &ProcessGroup) -> Gathering {
        Gathering::start(
            group,
            self.parts.iter().map(|it| (it.rows.clone(), it.own.clone())).collect(),
        )
    }

    /// Tells blocks of other shapes apart, in the same way on every rank.
    pub(super) fn fingerprint(&self) -> u64 {
        let shapes: Vec<_> = self.layout.regions.iter().flatten().map(Region::whole).collect();
        xxh3_64(format!("{shapes:?}").as_bytes())
    }

    /// The parts that get gradients, with the type in which those are summed.
    pub(super) fn trained(&self) -> impl Iterator<Item = (u64, Rows)> {
        self.parts.iter().filter(|part| part.is_trained).map(|Part { id, rows, .. }| {
            let dtype = if rows.dtype == DType::F64 { DType::F64 } else { DType::F32 };
            (*id, Rows { dtype, ..rows.clone() })
        })
    }
}

struct Collector(Vec<Block>);

impl ModuleVisitor for Collector {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Some(Shard { layout, region, is_first }) = current_shard() else { return };
        if is_first {
            self.0.push(Block { layout, parts: Vec::new() });
        }
        let (tensor, shape) = (param.val(), region.whole());
        let (dtype, device) = (tensor.dtype(), tensor.device().without_autodiff());
        let rows = Rows { count: shape[0], row_len: shape[1..].iter().product(), dtype, device };
        let (id, is_trained) = (param.id.val(), tensor.is_require_grad());
        let own = (region.len() > 0).then(|| bare(tensor.into_dispatch()));
        let block = self.0.last_mut().expect("a block's first shard comes first");
        block.parts.push(Part { id, rows, is_trained, own });
    }
}

/// Passes everything on, with each shard and its region made current meanwhile.
pub(super) struct Announcing<'a, T> {
    layout: &'a Layout,
    position: usize,
    inner: &'a mut T,
}

impl<T> Announcing<'_, T> {
    fn next_float<R>(&mut self, pass_on: impl FnOnce(&mut T) -> R) -> R {
        struct Clear;

        impl Drop for Clear {
            fn drop(&mut self) {
                CURRENT.set(None);
            }
        }

        let (earlier, regions) =
            self.layout.regions.split_at(self.position.min(self.layout.regions.len()));
        self.position += 1;
        let Some(Some(region)) = regions.first() else { return pass_on(self.inner) };
        let is_first = earlier.iter().all(Option::is_none);
        CURRENT.set(Some(Shard { layout: self.layout.clone(), region: region.clone(), is_first }));
        let _clear = Clear;
        within(region, || pass_on(self.inner))
    }
}

impl<V: ModuleVisitor> ModuleVisitor for Announcing<'_, V> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.next_float(|inner| inner.visit_float(param));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.inner.visit_int(param);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.inner.visit_bool(param);
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.inner.visit_flag(flag);
    }

    fn enter_module(&mut self, name: &str, container_type: &str) {
        self.inner.enter_module(name, container_type);
    }

    fn exit_module(&mut self, name: &str, container_type: &str) {
        self.inner.exit_module(name, container_type);
    }
}

impl<M: ModuleMapper> ModuleMapper for Announcing<'_, M> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.next_float(|inner| inner.map_float(param))
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.inner.map_int(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.inner.map_bool(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.inner.map_flag(flag)
    }

    fn enter_module(&mut self, name: &str, container_type: &str) {
        self.inner.enter_module(name, container_type);
    }

    fn exit_module(&mut self, name: &str, container_type: &str) {
        self.inner.exit_module(name, container_type);
    }
}
