//! A rank's share of a layer's weights.

use std::ops::Range;

use burn::Tensor;
use burn::module::{Initializer, Module, ModuleVisitor, Param, ParamId};
use burn::tensor::Device;
use burnring_core::{CommResult, Rank};
use burnring_group::ProcessGroup;

use super::invalid;
use crate::autograd::ORDERED;
use crate::placement::{Piece, Region};

/// How many values of a weight are drawn at once.
const SLAB: usize = 1 << 16;

/// The part of `0..len` that `rank` gets, as in `reduce_scatter`.
pub(super) fn share(len: usize, rank: Rank, ranks: usize) -> Range<usize> {
    Region::all(&[len]).split(0, rank, ranks).ranges().remove(0)
}

/// This rank's share of `len` `things`, if there are enough for every rank.
pub(crate) fn own_share(
    group: &ProcessGroup,
    len: usize,
    things: &str,
) -> CommResult<Range<usize>> {
    let ranks = group.world_size();
    if len < ranks {
        let message = format!("cannot split {len} {things} over {ranks} ranks: each needs one");
        return Err(invalid(message));
    }
    Ok(share(len, group.rank(), ranks))
}

/// The values of `weight`, unless it has an adapter. One of the adapter's factors would be whole on
/// every rank, with only that rank's part of its gradient.
pub(super) fn unadapted(weight: &Piece<2>) -> CommResult<Tensor<2>> {
    struct FindAdapter(bool);

    impl ModuleVisitor for FindAdapter {
        fn enter_module(&mut self, name: &str, container_type: &str) {
            // The trainer's own changes no value.
            self.0 |= container_type == "Reparameterization" && name != ORDERED;
        }
    }

    let mut found = FindAdapter(false);
    weight.visit(&mut found);
    match found.0 {
        true => Err(invalid("a split layer cannot have LoRA or another reparameterization")),
        false => Ok(weight.val()),
    }
}

/// Where a share of a matrix comes from.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    Whole,
    /// The whole is what this initializer would draw, and is never made.
    Drawn(&'a Initializer),
}

impl Origin<'_> {
    pub(super) fn piece(self, whole: Param<Tensor<2>>, region: Region) -> Piece<2> {
        let initializer = match self {
            // The values of an orthogonal matrix depend on each other.
            Self::Whole | Self::Drawn(Initializer::Orthogonal { .. }) => {
                return Piece::cut(whole.materialize(), region);
            }
            Self::Drawn(initializer) => initializer.clone(),
        };
        let (shape, drawn_region) = (region.shape().to_vec(), region.clone());
        let init = move |device: &Device, requires_grad| {
            let part = drawn(&initializer, &drawn_region, device);
            if requires_grad { part.require_grad() } else { part }
        };
        let device = whole.lazy_device();
        Piece::new(Param::uninitialized(ParamId::new(), init, device, true, shape.into()), region)
    }
}

/// Draws the whole, a few rows at a time, and keeps `region`. Ranks with one seed would otherwise
/// draw equal shares, or leave their generators in different states.
fn drawn(initializer: &Initializer, region: &Region, device: &Device) -> Tensor<2> {
    let (rows, columns) = (region.whole()[0], region.whole()[1]);
    let mut part = Tensor::zeros(region.shape().to_vec(), device);
    let step = (SLAB / columns.max(1)).max(1);
    for first in (0..rows).step_by(step) {
        let slab = Region::all(region.whole()).narrow(0, first..rows.min(first + step));
        let values =
            initializer.init_with(slab.shape().to_vec(), Some(rows), Some(columns), device);
        let values: Tensor<2> = values.set_require_grad(false).into_value();
        if let Some(kept) = slab.overlap(region) {
            let within = |outer: &Region| {
                [0, 1].map(|dim| {
                    let start = kept.start()[dim] - outer.start()[dim];
                    start..start + kept.shape()[dim]
                })
            };
            part = part.slice_assign(within(region), values.slice(within(&slab)));
        }
    }
    part.detach()
}
