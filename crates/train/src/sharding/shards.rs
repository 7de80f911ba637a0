//! Tells visitors which floats are shards, and of what.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use burn::Tensor;
use burn::module::{Flag, Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Bool, DType, Int};
use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;
use xxhash_rust::xxh3::xxh3_64;

use super::adapters::{adapted, is_lora};
use super::cuts::{Cut, float_ids};
use super::sequence::Fingerprint;
use crate::floats::bare;
use crate::placement::{shown_to, within_shard};
use crate::rows::{AllGather, FlatBuffer, Rows};

/// How one block is cut.
#[derive(Clone, Debug)]
pub(super) struct Layout {
    pub(super) group: ProcessGroup,
    /// This rank's rows of the float at each position, unless every rank has all of it.
    pub(super) cuts: Arc<[Option<Cut>]>,
    /// Whether a mapper did to the shards what can be done only to whole weights.
    is_spoiled: bool,
    /// The same only in copies of the block that have the same values.
    pub(super) stamp: u64,
}

impl Layout {
    pub(super) fn new(group: ProcessGroup, cuts: Arc<[Option<Cut>]>) -> Self {
        Self { group, cuts, is_spoiled: false, stamp: 0 }.restamped()
    }

    /// The layout for the block after its values have changed.
    pub(super) fn restamped(self) -> Self {
        static STAMPS: AtomicU64 = AtomicU64::new(0);
        Self { stamp: STAMPS.fetch_add(1, Ordering::Relaxed), ..self }
    }

    /// Returns the error that Burn's mappers cannot.
    pub(super) fn check(&self) -> CommResult<()> {
        let message = "a sharded block was quantized, or given another adapter than LoRA. That needs \
                       the whole weights, so do it before `Sharded::new`";
        if self.is_spoiled { Err(CommError::new(ErrorKind::InvalidCall, message)) } else { Ok(()) }
    }

    /// Wraps a visitor or a mapper, for one walk through the block.
    pub(super) fn announcing<'a, T>(&self, inner: &'a mut T) -> Announcing<'a, T> {
        Announcing { layout: self.clone(), position: 0, inner }
    }
}

/// A float that holds only this rank's rows.
#[derive(Clone)]
struct Shard {
    layout: Layout,
    cut: Cut,
    /// Whether the block has no shard before it.
    is_first: bool,
}

thread_local! {
    static CURRENT: RefCell<Option<Shard>> = const { RefCell::new(None) };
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

    pub(super) fn gather(&self, group: &ProcessGroup) -> AllGather {
        let (tensors, own) = self.parts.iter().map(|it| (it.rows.clone(), it.own.clone())).unzip();
        FlatBuffer::new(group, tensors).all_gather(own)
    }

    /// Tells unlike blocks and uses apart, in the same way on every rank.
    pub(super) fn fingerprint(&self, has_backward: bool) -> Fingerprint {
        let cuts = self.layout.cuts.iter().flatten();
        let (shapes, provenances): (Vec<_>, Vec<_>) =
            cuts.map(|cut| (cut.region.whole(), cut.provenance)).unzip();
        Fingerprint {
            call: xxh3_64(format!("{shapes:?} {has_backward}").as_bytes()),
            provenance: xxh3_64(format!("{provenances:?}").as_bytes()),
        }
    }

    pub(super) fn is_trained(&self) -> bool {
        self.parts.iter().any(|part| part.is_trained)
    }

    /// The parts that get gradients, with the type in which those are summed.
    pub(super) fn trained(&self) -> impl Iterator<Item = (u64, Rows)> {
        self.parts.iter().filter(|part| part.is_trained).map(|Part { id, rows, .. }| {
            let dtype = if rows.dtype == DType::F64 { DType::F64 } else { DType::F32 };
            (*id, rows.with_type(dtype))
        })
    }
}

struct Collector(Vec<Block>);

impl ModuleVisitor for Collector {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Some(Shard { layout, cut: Cut { region, .. }, is_first }) =
            CURRENT.with_borrow(Clone::clone)
        else {
            return;
        };
        if is_first {
            self.0.push(Block { layout, parts: Vec::new() });
        }
        let (tensor, shape) = (param.val(), region.whole());
        let (dtype, device) = (tensor.dtype(), tensor.device().without_autodiff());
        let rows = Rows::new(shape, dtype, device);
        let (id, is_trained) = (param.id.val(), tensor.is_require_grad());
        let own = (region.len() > 0).then(|| bare(tensor.into_dispatch()));
        let block = self.0.last_mut().expect("a block's first shard comes first");
        block.parts.push(Part { id, rows, is_trained, own });
    }
}

/// Passes everything on, with each shard and its region made current meanwhile.
pub(super) struct Announcing<'a, T> {
    /// It follows what a mapper does.
    pub(super) layout: Layout,
    position: usize,
    inner: &'a mut T,
}

impl<T> Announcing<'_, T> {
    fn next_float<R>(&mut self, pass_on: impl FnOnce(&mut T, Option<&Cut>) -> R) -> R {
        struct Clear;

        impl Drop for Clear {
            fn drop(&mut self) {
                CURRENT.set(None);
            }
        }

        let position = self.position;
        self.position += 1;
        let Some(Some(cut)) = self.layout.cuts.get(position) else {
            return pass_on(self.inner, None);
        };
        let is_first = self.layout.cuts[..position].iter().all(Option::is_none);
        CURRENT.set(Some(Shard { layout: self.layout.clone(), cut: cut.clone(), is_first }));
        let (_clear, mut provenance) = (Clear, cut.provenance);
        let result = provenance.follow(|| {
            within_shard(&cut.region, cut.provenance, || pass_on(self.inner, Some(cut)))
        });
        if provenance != cut.provenance {
            let cut = Cut { provenance, ..cut.clone() };
            Arc::make_mut(&mut self.layout.cuts)[position] = Some(cut);
        }
        result
    }
}

impl<V: ModuleVisitor> ModuleVisitor for Announcing<'_, V> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.next_float(|inner, cut| match cut {
            Some(_) => inner.visit_float(&shown_to::<V, D>(param)),
            None => inner.visit_float(param),
        });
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
        let (param, is_shard) = self.next_float(|inner, cut| match cut {
            Some(cut) if D == 2 && is_lora::<M>() => (adapted(param, &cut.region, inner), true),
            _ => (inner.map_float(param), cut.is_some()),
        });
        let is_quantized = is_shard && param.is_initialized() && !param.dtype().is_float();
        if is_quantized || (float_ids(&param).len() > 1 && !is_lora::<M>()) {
            // Without the change the layout still fits, so the block lives to report it.
            self.layout.is_spoiled = true;
            return param.map(Tensor::dequantize);
        }
        param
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
