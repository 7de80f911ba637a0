use std::ops::Range;

use burn::module::Param;
use burn::{Tensor, nn};
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use super::Plan;
use super::config::Axis;
use super::transparent::Either::{Left as Whole, Left as Columns, Right as Divided, Right as Rows};
use super::transparent::{Either, transparent};
use crate::parallel::{
    ColumnParallelLinear, Losses, Origin, RowParallelLinear, all_gather, invalid, own_share,
    shared_input,
};
use crate::placement::shape_of;
use crate::precision::cast_for;
use crate::unwinding::or_unwind;

/// Burn's `Linear`, which the `tensor` ranks of its [`Plan`] split.
///
/// Follow [`columns`](Plan::columns) with element-wise operations and then [`rows`](Plan::rows). Between the two
/// each rank has only its share of the features, so take their number from the tensor.
#[derive(Clone, Debug)]
pub struct Linear {
    module: Either<nn::Linear, Either<ColumnParallelLinear, RowParallelLinear>>,
    /// Whether every rank gets all outputs of its columns.
    is_gathered: bool,
}

transparent!(Linear);

impl Plan {
    /// A layer of which each rank computes some outputs.
    ///
    /// # Errors
    ///
    /// If there are more `tensor` ranks than outputs.
    pub fn columns(&self, whole: nn::Linear) -> CommResult<Linear> {
        let outputs = shape_of(&whole.weight)[1];
        self.columns_by_head(whole, outputs)
    }

    /// A layer of which each rank has some inputs, and all get the whole output.
    ///
    /// # Errors
    ///
    /// If there are more `tensor` ranks than inputs.
    pub fn rows(&self, whole: nn::Linear) -> CommResult<Linear> {
        let inputs = shape_of(&whole.weight)[0];
        self.rows_by_head(whole, inputs)
    }

    /// Like [`columns`](Self::columns), for the queries, keys or values of an attention of your own. Each rank gets
    /// whole heads, and the first `heads % ranks` get one more.
    pub fn columns_by_head(&self, whole: nn::Linear, heads: usize) -> CommResult<Linear> {
        let Some(group) = self.dividing(Axis::Tensor) else {
            return Ok(Linear::of(Whole(whole)));
        };
        let own = own_features(group, shape_of(&whole.weight)[1], heads)?;
        let columns = ColumnParallelLinear::cut(whole, own, Origin::Whole, group);
        Ok(Linear::of(Divided(Columns(columns))))
    }

    /// Like [`rows`](Self::rows), for the layer that mixes those heads.
    pub fn rows_by_head(&self, whole: nn::Linear, heads: usize) -> CommResult<Linear> {
        let Some(group) = self.dividing(Axis::Tensor) else {
            return Ok(Linear::of(Whole(whole)));
        };
        let own = own_features(group, shape_of(&whole.weight)[0], heads)?;
        let rows = RowParallelLinear::cut(whole, own, Origin::Whole, group);
        Ok(Linear::of(Divided(Rows(rows))))
    }

    /// A layer that every rank holds whole, for where the same field may be a split one.
    pub fn replicated(&self, whole: nn::Linear) -> Linear {
        Linear::of(Whole(whole))
    }

    /// Returns a weight that all `tensor` ranks hold whole, for use on their own shares, as by a norm of each head.
    /// Backward sums its gradients.
    pub fn fan_out<const D: usize>(&self, weight: Tensor<D>) -> Tensor<D> {
        self.along(Axis::Tensor)
            .into_iter()
            .fold(weight, |weight, group| shared_input(group, weight))
    }

    /// Like [`columns`](Self::columns), but all ranks then get all outputs, as a loss needs the logits.
    pub fn output_layer(&self, whole: nn::Linear) -> CommResult<Linear> {
        Ok(Linear { is_gathered: true, ..self.columns(whole)? })
    }
}

impl Linear {
    /// Maps the last dimension of `input`, which it casts to the type of its weights.
    #[track_caller]
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let [output] = Self::forward_each([self], input);
        output
    }

    /// Runs several `layers` on one `input`, such as those of the queries, keys and values. Backward then has one
    /// all-reduce for all that are split by columns.
    #[track_caller]
    pub fn forward_each<const D: usize, const N: usize>(
        layers: [&Self; N],
        input: Tensor<D>,
    ) -> [Tensor<D>; N] {
        let _line = crate::user_line::here().enter();
        let cast = |layer: &&Self| cast_for(layer.weight(), input.clone());
        let (input, mut shared) = (layers.first().map_or_else(|| input.clone(), cast), None);
        layers.map(|layer| match &layer.module {
            Whole(whole) => whole.forward(input.clone()),
            Divided(Rows(rows)) => or_unwind(rows.forward(input.clone())),
            Divided(Columns(columns)) => {
                let shared =
                    shared.get_or_insert_with(|| shared_input(&columns.group, input.clone()));
                let own = or_unwind(columns.project(shared.clone()));
                match layer.is_gathered {
                    true => or_unwind(all_gather(&columns.group, own, D - 1, Losses::Repeated)),
                    false => own,
                }
            }
        })
    }

    fn weight(&self) -> &Param<Tensor<2>> {
        match &self.module {
            Whole(whole) => &whole.weight,
            Divided(Columns(columns)) => columns.weight.param(),
            Divided(Rows(rows)) => rows.weight.param(),
        }
    }

    fn of(module: Either<nn::Linear, Either<ColumnParallelLinear, RowParallelLinear>>) -> Self {
        Self { module, is_gathered: false }
    }
}

fn own_features(group: &ProcessGroup, features: usize, heads: usize) -> CommResult<Range<usize>> {
    let own = own_share(group, heads, if heads == features { "features" } else { "heads" })?;
    match features.is_multiple_of(heads) {
        true => Ok(own.start * (features / heads)..own.end * (features / heads)),
        false => Err(invalid(format_args!("{heads} heads do not divide {features} features"))),
    }
}
