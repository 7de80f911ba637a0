//! Linear layers that are split by their outputs or by their inputs.

use std::ops::Range;

use burn::Tensor;
use burn::module::{Module, Param};
use burn::nn::{Linear, LinearConfig, LinearLayout};
use burn::tensor::Device;
use burn::tensor::module::linear;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use super::collectives::{shared_input, sum_of_shares};
use super::invalid;
use super::shares::{Origin, own_share, unadapted};
use crate::placement::{Piece, Region, shape_of};

/// A [`Linear`] of which each rank computes some outputs, from an input that all hold alike.
///
/// Follow it with element-wise operations and a [`RowParallelLinear`]. The pair costs one
/// all-reduce in forward and one in backward.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*, tensor::activation::gelu};
/// # use burnring_train::parallel::{ColumnParallelLinear, RowParallelLinear};
/// # let (group, device) = (burnring_group::ProcessGroup::from_env()?, Device::default());
/// let up = ColumnParallelLinear::init(&LinearConfig::new(8, 32), &group, &device)?;
/// let down = RowParallelLinear::init(&LinearConfig::new(32, 8), &group, &device)?;
/// let output = down.forward(gelu(up.forward(Tensor::<2>::ones([4, 8], &device))?))?;
/// assert_eq!(output.dims(), [4, 8]);
/// # burnring_core::CommResult::Ok(())
/// ```
#[derive(Module, Debug)]
pub struct ColumnParallelLinear {
    /// This rank's columns of the `[d_input, d_output]` matrix.
    pub weight: Piece<2>,
    /// The bias of those columns.
    pub bias: Option<Piece<1>>,
    #[module(skip)]
    pub(crate) group: ProcessGroup,
}

impl ColumnParallelLinear {
    /// Makes this rank's share of the layer that `config` describes. Like Burn, it draws the values
    /// when they are first used, and never if they are loaded before.
    ///
    /// # Errors
    ///
    /// If there are more ranks than outputs.
    pub fn init(config: &LinearConfig, group: &ProcessGroup, device: &Device) -> CommResult<Self> {
        let outputs = own_share(group, config.d_output, "outputs")?;
        Ok(Self::cut(config.init(device), outputs, origin(config), group))
    }

    /// Keeps this rank's share of `whole`, which is the same on all ranks.
    pub fn from_whole(whole: Linear, group: &ProcessGroup) -> CommResult<Self> {
        let outputs = own_share(group, shape_of(&whole.weight)[1], "outputs")?;
        Ok(Self::cut(whole, outputs, Origin::Whole, group))
    }

    /// Maps `[.., d_input]` to this rank's share of `[.., d_output]`.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> CommResult<Tensor<D>> {
        let _line = crate::user_line::here().enter();
        self.project(shared_input(&self.group, input))
    }

    /// `forward` for an input whose gradient the caller sums over the ranks.
    pub(crate) fn project<const D: usize>(&self, input: Tensor<D>) -> CommResult<Tensor<D>> {
        let (shape, width) = (input.dims(), self.weight.region().whole()[0]);
        if shape.last() != Some(&width) {
            return Err(invalid(format_args!("a layer with {width} inputs cannot take {shape:?}")));
        }
        Ok(linear(input, unadapted(&self.weight)?, self.bias.as_ref().map(Piece::val)))
    }

    pub(crate) fn cut(
        Linear { weight, bias }: Linear,
        outputs: Range<usize>,
        origin: Origin,
        group: &ProcessGroup,
    ) -> Self {
        let shape = shape_of(&weight);
        let weight = origin.piece(weight, Region::all(&shape).narrow(1, outputs.clone()));
        let bias = bias.map(|bias| Piece::cut(bias, Region::all(&shape[1..]).narrow(0, outputs)));
        Self { weight, bias, group: group.clone() }
    }
}

/// A [`Linear`] of which each rank has some inputs, and all ranks get the whole output.
///
/// See [`ColumnParallelLinear`] for an example.
#[derive(Module, Debug)]
pub struct RowParallelLinear {
    /// This rank's rows of the `[d_input, d_output]` matrix.
    pub weight: Piece<2>,
    /// The whole bias, which is the same on all ranks.
    pub bias: Option<Param<Tensor<1>>>,
    #[module(skip)]
    group: ProcessGroup,
}

impl RowParallelLinear {
    /// Like [`ColumnParallelLinear::init`].
    ///
    /// # Errors
    ///
    /// If there are more ranks than inputs.
    pub fn init(config: &LinearConfig, group: &ProcessGroup, device: &Device) -> CommResult<Self> {
        let inputs = own_share(group, config.d_input, "inputs")?;
        Ok(Self::cut(config.init(device), inputs, origin(config), group))
    }

    /// Keeps this rank's share of `whole`, which is the same on all ranks.
    pub fn from_whole(whole: Linear, group: &ProcessGroup) -> CommResult<Self> {
        let inputs = own_share(group, shape_of(&whole.weight)[0], "inputs")?;
        Ok(Self::cut(whole, inputs, Origin::Whole, group))
    }

    /// Maps this rank's share of `[.., d_input]` to `[.., d_output]`. Every rank must call it.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> CommResult<Tensor<D>> {
        let _line = crate::user_line::here().enter();
        self.finish(Ok(input))
    }

    /// `forward` for an input that this rank may have failed to compute.
    #[track_caller]
    pub(super) fn finish<const D: usize>(
        &self,
        input: CommResult<Tensor<D>>,
    ) -> CommResult<Tensor<D>> {
        let (own, all) = (self.weight.region().shape()[0], self.weight.region().whole()[0]);
        let share = input.and_then(|input| match input.dims() {
            shape if shape.last() == Some(&own) => {
                Ok(linear(input, unadapted(&self.weight)?, None))
            }
            shape => Err(invalid(format_args!(
                "a share of {own} of a layer's {all} inputs cannot take {shape:?}"
            ))),
        });
        let sum = sum_of_shares(&self.group, share)?;
        Ok(match &self.bias {
            Some(bias) => sum + bias.val().unsqueeze(),
            None => sum,
        })
    }

    pub(crate) fn cut(
        Linear { weight, bias }: Linear,
        inputs: Range<usize>,
        origin: Origin,
        group: &ProcessGroup,
    ) -> Self {
        let region = Region::all(&shape_of(&weight)).narrow(0, inputs);
        Self { weight: origin.piece(weight, region), bias, group: group.clone() }
    }
}

fn origin(config: &LinearConfig) -> Origin<'_> {
    match config.layout {
        LinearLayout::Row => Origin::Drawn(&config.initializer),
        // Only Burn's own parameter knows to transpose itself in records.
        LinearLayout::Col => Origin::Whole,
    }
}
